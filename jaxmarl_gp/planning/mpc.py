"""Model predictive control: at each step, optimize from the best of several initial guesses."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxmarl_gp.action_encoding import enumerate_actions
from jaxmarl_gp.control_flow import compute_if
from jaxmarl_gp.planning.control_problem import ControlTask
from jaxmarl_gp.planning.ilqr import (
    BATCH_SIZE,
    OptimalControlProblem,
    Solution,
    Trajectory,
    evaluate_trajectory,
    rollout,
    select_guess,
    solve_ilqr,
)
from jaxmarl_gp.planning.initial_guesses import (
    make_open_loop_guesses,
    make_stationary_guess,
    roll_out_policy_gp,
    sample_controls,
    shift_trajectory,
    stack_trajectories,
)
from jaxmarl_gp.planning.sequence_search import requires_search, search_sequence
from jaxmarl_gp.planning.trajectory_library import LIBRARY_SIZE

COLD_ITERATIONS, WARM_ITERATIONS = 12, 2
# A converged plan is followed by its gains while the state is this near, in the state's scales.
MAX_FOLLOWED_DEVIATION, MAX_FOLLOWED_STEPS = 0.01, 4
COLD_ROUNDS, WARM_ROUNDS = 10, 3  # of the search over discrete actions
# Per node, in squared scales. Without it, a trajectory that waits first would never be started.
PROGRESS_BONUS = 0.01
# Of random guesses. With the other guesses, their number is a multiple of BATCH_SIZE.
GUESS_AMPLITUDES = np.append(0, np.geomspace(0.03, 1.5, 14))
MIN_SURVIVAL = 0.5  # of the reward of a plan that never terminates
TAIL_FRACTION = 0.2  # of a trajectory, whose gains are weak because the horizon ends
NOISE_FRACTIONS = (1.0, 0.5, 0.25, 0.0)


class WarmStart(NamedTuple):
    trajectory: Trajectory  # from the state at which it was solved
    action: Array  # (a,) the features that are being held
    is_valid: Array  # () bool: false before the first solution of an episode
    spare_steps: Array  # () for how many more steps the trajectory may be followed unchanged


def select_action(
    task: ControlTask, library: Trajectory, warm: WarmStart
) -> tuple[Array, WarmStart]:
    """The action features (a,) with exploration noise, and the next warm start."""
    query, repeat = task.query, task.action_repeat
    # Greedy episodes depend on the step alone, so a batch of them takes the same branches.
    is_first = (query.step == 0) if query.explore is False else ~warm.is_valid

    def solve() -> WarmStart:
        if requires_search(task.model.spec):
            return _search(task, warm.trajectory, is_first)
        return _solve(task, library, warm.trajectory, is_first)

    # Holding an action would weaken the feedback that an unstable system needs to survive.
    is_due = is_first | (query.step % repeat == 0) | task.statistics.must_survive
    followed, is_on_track = _follow(task, warm)
    unsolved = optax.tree.where(is_due, followed, warm)
    solved = compute_if(is_first | (is_due & ~is_on_track), solve, unsolved)
    return solved.action + query.noise, solved


def _follow(task: ControlTask, warm: WarmStart) -> tuple[WarmStart, Array]:
    """One more step of the previous solution's feedback policy, and whether () that suffices."""
    spec, problem = task.model.spec, task.build_problem()
    if spec.discrete or spec.has_state_limits or spec.exogenous:
        return warm, jnp.array(False)
    trajectory = shift_trajectory(warm.trajectory, _count_elapsed_nodes(task), _get_last_node(task))
    state = task.augment(task.query.state, task.query.previous_action)
    offset = problem.subtract(state, trajectory.states[0])
    action = jnp.clip(
        trajectory.controls[0] + trajectory.gains[0] @ offset, *problem.get_bounds(state)
    )
    deviation = task.statistics.compute_deviation(offset[: len(task.query.state)] ** 2)
    is_on_track = (warm.spare_steps > 0) & (deviation < MAX_FOLLOWED_DEVIATION)
    return WarmStart(trajectory, action, warm.is_valid, warm.spare_steps - 1), is_on_track


def _search(task: ControlTask, previous: Trajectory, is_first: Array) -> WarmStart:
    query = task.query
    nominal = shift_trajectory(previous, _count_elapsed_nodes(task), task.horizon - 1)
    nominal = nominal._replace(
        states=jnp.broadcast_to(query.state, nominal.states.shape),
        controls=jnp.where(is_first, query.previous_action, nominal.controls),
    )
    controls = search_sequence(
        task.build_problem(nominal),
        task.model.spec,
        nominal.controls,
        query.state,
        jax.random.fold_in(jax.random.key(0), query.step),
        jnp.where(is_first, COLD_ROUNDS, WARM_ROUNDS),
    )
    return WarmStart(
        nominal._replace(controls=controls), controls[0], jnp.array(True), jnp.array(0)
    )


def _solve(
    task: ControlTask, library: Trajectory, previous: Trajectory, is_first: Array
) -> WarmStart:
    query, spec, last = task.query, task.model.spec, _get_last_node(task)
    start = task.augment(query.state, query.previous_action)
    nominal = shift_trajectory(previous, _count_elapsed_nodes(task), last)
    steady_control = previous.controls[task.horizon // 2 : last + 1].mean(0)
    task = dataclasses.replace(task, steady_control=jnp.where(is_first, 0.0, steady_control))
    problem = task.build_problem(
        nominal._replace(states=jnp.where(is_first, start, nominal.states))
    )

    guesses = _build_guesses(task, library, previous, start, is_first)
    has_library = library.states.any()
    count = jnp.where(has_library, 2 + LIBRARY_SIZE, BATCH_SIZE)
    count = jnp.where(is_first, len(guesses.controls), count)
    ranking = dataclasses.replace(task, is_guess=True).build_problem().assess_risk
    guess = select_guess(problem._replace(assess_risk=ranking), guesses, start, count)
    guess = guess._replace(total_reward=evaluate_trajectory(problem, guess.states, guess.controls))

    # Every open-loop guess of an unstable system fails. LQR about its usual state does not.
    full_reward = 2 * task.horizon * task.action_repeat * task.statistics.reward_mean
    is_failing = task.statistics.must_survive & (guess.total_reward < MIN_SURVIVAL * full_reward)
    guess = optax.tree.where(is_failing & (full_reward > 0), make_stationary_guess(task), guess)

    iterations = jnp.where(is_first & ~has_library, COLD_ITERATIONS, WARM_ITERATIONS)
    solution = solve_ilqr(
        problem, guess, start, COLD_ITERATIONS if spec.has_state_limits else iterations
    )
    action = _get_first_action(task, solution)
    if spec.has_state_limits and not spec.discrete and query.explore is not False:
        action += _limit_noise(task, problem, solution.trajectory) - query.noise
    return WarmStart(
        solution.trajectory, action, jnp.array(True), MAX_FOLLOWED_STEPS * solution.converged
    )


def _count_elapsed_nodes(task: ControlTask) -> Array:
    """1 if a node of the previous solution has ended since, and otherwise 0."""
    return 1 * (task.query.step % task.action_repeat == 0)


def _get_last_node(task: ControlTask) -> int:
    return int(task.horizon * (1 - TAIL_FRACTION))


def _build_guesses(
    task: ControlTask, library: Trajectory, previous: Trajectory, start: Array, is_first: Array
) -> Trajectory:
    """In order: the previous solution with two tails, the library, GR_π, and random controls."""
    query, problem, last = task.query, task.build_problem(), _get_last_node(task)
    nominal = shift_trajectory(previous, _count_elapsed_nodes(task), last)
    resting = shift_trajectory(
        previous, _count_elapsed_nodes(task), jnp.clip(task.find_resting_node(previous), 1, last)
    )

    def join_nearest_node(trajectory: Trajectory) -> Trajectory:
        offsets = problem.subtract(start, trajectory.states[: last + 1]) / problem.state_scale
        relevant = task.augment(task.statistics.relevance > 0, 0 * query.previous_action)
        distances = jnp.sum(relevant * offsets**2, 1) - PROGRESS_BONUS * np.arange(last + 1)
        return shift_trajectory(trajectory, distances.argmin(), last)

    controls = sample_controls(task, jax.random.key(0), GUESS_AMPLITUDES)
    # Without a library, perturbations of the warm start are the way out of a local optimum.
    rows = 1 + (4 * query.step + 5 * np.arange(LIBRARY_SIZE)) % (len(controls) - 1)
    perturbed = make_open_loop_guesses(nominal.controls + controls[rows] / 2, len(start))
    policy = Trajectory.from_controls(controls[0], len(start))
    policy = compute_if(is_first & task.has_values, lambda: roll_out_policy_gp(task, start), policy)
    return jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves),
        stack_trajectories(nominal, resting),
        optax.tree.where(library.states.any(), jax.vmap(join_nearest_node)(library), perturbed),
        stack_trajectories(policy),
        make_open_loop_guesses(controls, len(start)),
    )


def _get_first_action(task: ControlTask, solution: Solution) -> Array:
    """For discrete actions this is one Bellman backup, with iLQR's quadratic value."""
    if not task.model.spec.discrete:
        return solution.trajectory.controls[0]
    features = enumerate_actions(task.model.spec)
    offsets = 2 * (features - task.to_features(solution.center))
    q = offsets @ solution.gradient - 0.5 * jnp.sum(offsets @ solution.curvature * offsets, 1)
    return features[q.argmax()]


def _limit_noise(
    task: ControlTask, problem: OptimalControlProblem, trajectory: Trajectory
) -> Array:
    """The largest fraction of the exploration noise that brings the limits no nearer."""

    def compute_violation(fraction: Array) -> Array:
        controls = trajectory.controls.at[0].add(fraction * task.query.noise)
        states = rollout(
            problem, trajectory._replace(controls=controls), trajectory.states[0]
        ).states
        return jax.vmap(task.compute_violation)(states[1:], problem.stage_parameters.margin).sum()

    fractions = jnp.array(NOISE_FRACTIONS)
    violations = jax.vmap(compute_violation)(fractions)
    return fractions[jnp.argmax(violations <= violations[-1] + 1e-6)] * task.query.noise
