"""Initial guesses for iLQR, which only finds the local optimum that it starts near."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.model_protocols import Experience
from jaxmarl_gp.planning.control_problem import ControlTask
from jaxmarl_gp.planning.ilqr import Trajectory

SMALL_AMPLITUDE = 0.16  # smaller controls are held twice as long, to have an effect


def shift_trajectory(trajectory: Trajectory, first: Array | int, last: Array | int) -> Trajectory:
    """The policy from node `first` on, which then stays at node `last`."""
    nodes = jnp.minimum(first + jnp.arange(len(trajectory.states)), last)
    controls, gains = trajectory.controls[nodes[:-1]], trajectory.gains[nodes[:-1]]
    return Trajectory(trajectory.states[nodes], controls, gains, trajectory.total_reward)


def sample_controls(task: ControlTask, key: Array, amplitudes: np.ndarray) -> Array:
    """Piecewise constant controls (count, h, m), one for each standard deviation (count,)."""
    index, count = np.arange(len(amplitudes)), len(amplitudes)
    durations = 2 ** (1 + index % 3 + (amplitudes < SMALL_AMPLITUDE))
    rows = np.arange(task.horizon) // durations[:, None]
    noise = jax.random.normal(key, (count, task.horizon, len(task.query.previous_action)))
    return jnp.take_along_axis(noise, rows[..., None], 1) * amplitudes[:, None, None]


def make_open_loop_guesses(controls: Array, state_dim: int) -> Trajectory:
    """Stacked trajectories from controls (count, h, m)."""
    return jax.vmap(lambda one: Trajectory.from_controls(one, state_dim))(controls)


def make_stationary_guess(task: ControlTask) -> Trajectory:
    """A trajectory that stays at the mean state, about which iLQR's first iteration is LQR."""
    controls = jnp.zeros((task.horizon, len(task.query.previous_action)))
    state = task.augment(task.statistics.mean, controls[0])
    guess = Trajectory.from_controls(controls, len(state))
    return guess._replace(states=guess.states + state)


def roll_out_policy_gp(task: ControlTask, start: Array) -> Trajectory:
    """The controls of GR_π from a start (n,), as an open-loop guess."""
    problem, values, mode = task.build_problem(), task.values, jnp.asarray(task.query.explore, int)

    def advance(state: Array, _: None) -> tuple[Array, Array]:
        features = values.evaluate_policy(values.subspace.project(state)[None], mode)[0]
        control = jnp.clip(task.to_control(features), *problem.get_bounds(state))
        return problem.step(state, control), control

    return Trajectory.from_controls(lax.scan(advance, start, length=task.horizon)[1], len(start))


def extract_best_episode(task: ControlTask, data: Experience) -> Trajectory:
    """The states and controls that earned most within a horizon of an episode's start."""
    rows, offsets = jnp.arange(len(data.valid)), task.action_repeat * jnp.arange(task.horizon + 1)
    is_last = (jnp.roll(data.step, -1) == 0) | (rows == rows[-1])
    last_rows = lax.cummin(jnp.where(is_last, rows, rows[-1]), reverse=True)
    nodes = jnp.minimum(rows[:, None] + offsets, last_rows[:, None])
    returns = jnp.where(data.valid & (data.step == 0), data.reward[nodes].sum(1), -jnp.inf)
    nodes = nodes[returns.argmax()]
    controls = task.to_control(data.action[nodes])
    previous_controls = jnp.roll(controls, 1, 0).at[0].set(task.query.previous_action)
    states = task.augment(data.state[nodes], previous_controls)
    return Trajectory.from_controls(controls[:-1], states.shape[1])._replace(states=states)


def stack_trajectories(*trajectories: Trajectory) -> Trajectory:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trajectories)
