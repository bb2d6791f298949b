"""Episodes and probes in a JAX environment, written for one seed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.buffer import make_empty, stack
from jaxmarl_gp.control_flow import jit_stage, strip_weak_types
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.protocols import Learner, Probes
from jaxmarl_gp.training.fingerprint import StaticTask
from jaxmarl_gp.training.policy import init_carry, select_action, select_greedy_actions
from jaxmarl_gp.training.prng import PrngStream, derive_key
from jaxmarl_gp.types import StepContext, Transitions

# (carry, context) -> (action, carry)
Actor = Callable[[Any, StepContext], tuple[Array, Any]]


class Episode(NamedTuple):
    """An episode in progress. In a batch of episodes, all fields but `step` have a batch axis."""

    env_state: Any
    key: Any
    obs: Any
    previous_action: Any
    carry: Any
    running: Any
    step: Any = None


def start_trial(task: StaticTask, learner: Learner, state: Any, root_key: Any, trial: Any) -> Any:
    """The episode of a trial before its first step."""
    return _start_episode(task, learner, state, trial, _split_trial_key(root_key, trial)[0])


@jit_stage(0, optimize=True)
def advance_episode(
    task: StaticTask,
    learner: Learner,
    state: Any,
    root_key: Any,
    trial: Any,
    episode: Episode,
    stop: Any,
    explore: Any,
) -> tuple[Episode, Transitions]:
    """Act until step `stop`. Of the rows (task.max_episode_steps,), only the new ones are valid."""

    def act(carry: Any, context: StepContext) -> tuple[Array, Any]:
        return select_action(task.spec, learner, state, carry, context, root_key, trial, explore)

    return _advance(task, act, trial, episode, stop, task.max_episode_steps)


@functools.partial(jax.jit, static_argnums=0)
def replay_trial(
    task: StaticTask, root_key: Any, trial: Any, actions: Array, stop: Any
) -> Transitions:
    """The episode of a trial under given actions (trial_steps, action_dim), until step `stop`."""
    episode = _reset(task, trial, _split_trial_key(root_key, trial)[0])

    def act(carry: Any, context: StepContext) -> tuple[Array, Any]:
        return actions[context.step], carry

    return _advance(task, act, trial, episode._replace(step=0), stop, len(actions))[1]


@functools.partial(jax.jit, static_argnums=0)
def run_probes(task: StaticTask, root_key: Any, trial: Any, probes: Probes) -> Transitions:
    """One step from each state-action pair. Its key depends on its index among the valid ones."""
    env, key = task.env.at_trial(trial), _split_trial_key(root_key, trial)[1]

    def run_probe(obs: Array, action: Array, valid: Array, index: Array) -> Transitions:
        step_key = jax.random.fold_in(key, index)
        return _step(task, trial, env.make_state(obs), obs, action, valid, step_key)[1]

    return jax.vmap(run_probe)(*probes, jnp.cumsum(probes.valid))


def run_greedy_episodes(
    task: StaticTask, learner: Learner, state: Any, root_key: Any, trial: Any, indices: Any
) -> Transitions:
    """The evaluation episodes (len(indices), eval_steps) that follow a trial."""
    keys, steps = _derive_evaluation_keys(root_key, trial, indices), task.env.eval_steps
    if is_traced((learner, state, keys)) or not learner.compiles_stages:
        return _run_in_lockstep(task, learner, state, trial, keys)

    # A planner takes longer to compile again for a batch than a batch would save.
    def run_episode(key: Array) -> Transitions:
        episode = _start_episode(task, learner, state, trial, key)
        arguments = root_key, trial, episode, np.int64(steps), np.False_
        return advance_episode(task, learner, state, *arguments)[1]

    return stack([run_episode(key) for key in keys], steps)


@functools.partial(jax.jit, static_argnums=0)
def _run_in_lockstep(
    task: StaticTask, learner: Learner, state: Any, trial: Any, keys: Array
) -> Transitions:
    episodes, steps = jax.vmap(functools.partial(_reset, task, trial))(keys), task.env.eval_steps
    carry = init_carry(task.spec, learner, state, keys.shape)
    act = functools.partial(select_greedy_actions, task.spec, learner, state)
    _, rows = _advance(task, act, trial, episodes._replace(carry=carry, step=0), steps, steps)
    return jax.tree.map(lambda column: column.swapaxes(0, 1), rows)


@functools.partial(jax.jit, static_argnums=0)
def _start_episode(task: StaticTask, learner: Learner, state: Any, trial: Any, key: Array) -> Any:
    carry, step = init_carry(task.spec, learner, state), jnp.zeros((), int)
    return strip_weak_types(_reset(task, trial, key)._replace(carry=carry, step=step))


@jax.jit
def _derive_evaluation_keys(root_key: Any, trial: Any, indices: Any) -> Array:
    key = derive_key(root_key, PrngStream.EVALUATION, trial)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


@jax.jit
def _split_trial_key(root_key: Any, trial: Any) -> tuple[Array, ...]:
    """The keys of a trial's episode and of its probes."""
    return tuple(jax.random.split(derive_key(root_key, PrngStream.ENVIRONMENT, trial)))


def _reset(task: StaticTask, trial: Any, key: Array) -> Episode:
    env, action = task.env.at_trial(trial), jnp.array(task.spec.neutral_action)
    reset_key, key = jax.random.split(key)
    state, obs = env.reset(reset_key)
    # A float32 state becomes float64 when it meets an action, and a loop cannot change types.
    stepped = jax.eval_shape(env.step, state, action, key)[0]
    state = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, stepped)
    return Episode(state, key, jnp.asarray(obs, float), action, None, jnp.array(True))


def _advance(
    task: StaticTask, act: Actor, trial: Any, episode: Episode, stop: Any, row_count: int
) -> tuple[Episode, Transitions]:
    """Step one episode or a batch until `stop`. The rows are (row_count, *batch_shape)."""
    batch_shape = episode.running.shape

    def step_env(state: Any, obs: Array, action: Array, valid: Array, key: Array, step: Any) -> Any:
        return _step(task, trial, state, obs, action, valid, jax.random.fold_in(key, step))

    def take_step(loop: tuple[Episode, Transitions]) -> tuple[Episode, Transitions]:
        (state, key, obs, previous_action, carry, running, step), rows = loop
        action, carry = act(carry, StepContext(obs, step, previous_action))
        mapped = jax.vmap(step_env, (0, 0, 0, 0, 0, None)) if batch_shape else step_env
        state, row = mapped(state, obs, action, running, key, step)
        rows = jax.tree.map(lambda column, value: column.at[step].set(value), rows, row)
        running &= ~row.terminated
        return Episode(state, key, row.next_obs, action, carry, running, step + 1), rows

    def is_unfinished(loop: tuple[Episode, Transitions]) -> Array:
        return (loop[0].step < stop) & loop[0].running.any()

    rows = jax.tree.map(
        lambda column: jnp.zeros((row_count, *batch_shape, *column.shape[1:]), column.dtype),
        make_empty(task.spec, 0, task.has_companions),
    )
    episode = episode._replace(step=jnp.asarray(episode.step, int))
    return jax.lax.while_loop(is_unfinished, take_step, (episode, rows))


def _step(
    task: StaticTask, trial: Any, state: Any, obs: Array, action: Array, valid: Array, key: Array
) -> tuple[Any, Transitions]:
    env, action = task.env.at_trial(trial), jnp.asarray(action, float)
    next_state, next_obs, reward, terminated = env.step(state, action, key)
    if jnp.shape(next_obs) != (task.spec.state_dim,) or jnp.size(reward) != 1:
        raise ValueError(
            f"step must return an observation of shape ({task.spec.state_dim},) and one reward, "
            f"got shapes {jnp.shape(next_obs)} and {jnp.shape(reward)}"
        )
    row = Transitions(
        obs=jnp.asarray(obs, float),
        action=action,
        reward=jnp.asarray(reward, float).reshape(()),
        next_obs=jnp.asarray(next_obs, float),
        terminated=jnp.asarray(terminated, bool).reshape(()),
        trial=jnp.asarray(trial, int),
        valid=valid,
    )
    if task.has_companions:
        companion_action = jnp.asarray(env.get_companion_action(state, key), float)
        row = dataclasses.replace(row, companion_action=companion_action)
    return next_state, row
