"""Environments of gymnax and JaxMARL, including their wrappers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.envs.adapters import import_extra
from jaxmarl_gp.envs.adapters.auto_reset import is_wrapper, remove_auto_reset
from jaxmarl_gp.envs.adapters.functions import FunctionEnvironment, flatten_tree, from_functions
from jaxmarl_gp.envs.adapters.spaces import (
    infer_spec_fields,
    read_space,
    select_leaves,
    split_action,
)
from jaxmarl_gp.envs.base import Environment
from jaxmarl_gp.types import Spec, validate_integer


def from_gymnax(
    env: Any,
    params: Any = None,
    *,
    trial_steps: int | None = None,
    eval_episodes: int = 20,
    **options: Any,
) -> Environment:
    """A gymnax environment, or the name of one. The options are as in `from_gymnasium`."""
    if isinstance(env, str):
        env, _ = import_extra("gymnax").make(env)
    params = env.default_params if params is None else params
    steps = int(params.max_steps_in_episode) if trial_steps is None else trial_steps
    obs_space, action_space = env.observation_space(params), env.action_space(params)
    fields = infer_spec_fields([obs_space], [action_space], options | {"trial_steps": steps})
    env = remove_auto_reset(env)

    def reset(key: Array) -> Any:
        obs, state = env.reset(key, params)
        return select_leaves(obs_space, obs), state, False

    def step(state: Any, actions: list[Array], key: Array) -> tuple[Any, Array, Array]:
        obs, inner, reward, terminated, *rest = env.step(key, state[1], *actions, params)
        truncated = rest[0]
        if len(rest) == 1:  # the five-value interface, whose flag includes truncation
            truncated = rest[0]["truncated"]
            terminated &= rest[0]["terminated"] | jnp.logical_not(truncated)
        return (select_leaves(obs_space, obs), inner, truncated), reward, terminated

    adapter = _make_environment(env, reset, step, [action_space], fields, eval_episodes)
    if trial_steps is None and is_wrapper(env):  # it may repeat actions, or add a time limit
        spec = dataclasses.replace(adapter.spec, trial_steps=_find_truncation_step(adapter))
        return dataclasses.replace(adapter, task=spec)
    return adapter


def from_jaxmarl(
    env: Any,
    *,
    trial_steps: int | None = None,
    eval_episodes: int = 20,
    team_reward: Callable[[Array], Array] = jnp.mean,
    **options: Any,
) -> Environment:
    """A JaxMARL environment, or the name of one, as a team task.

    The joint state is the agents' observations, concatenated in the order of `env.agents`, and the
    reward is `team_reward` of theirs (agents,). JaxMARL has one flag for termination and
    truncation, so it counts as termination only before the time limit: `env.max_steps`, or else
    `trial_steps`. The other options are as in `from_gymnasium`.
    """
    if isinstance(env, str):
        env = import_extra("jaxmarl").make(env)
    limit = getattr(env, "max_steps", trial_steps)
    if limit is None:
        raise ValueError(f"{type(env).__name__} has no max_steps: give its limit as trial_steps")
    steps = int(limit) if trial_steps is None else validate_integer("trial_steps", trial_steps)
    if steps > limit:
        raise ValueError(f"trial_steps={steps} exceeds the environment's max_steps={limit}")
    agents = list(env.agents)
    obs_spaces = [env.observation_space(agent) for agent in agents]
    action_spaces = [env.action_space(agent) for agent in agents]
    fields = infer_spec_fields(obs_spaces, action_spaces, options | {"trial_steps": steps})
    env = remove_auto_reset(env)

    def order_observations(obs: dict[str, Any]) -> list[Any]:
        return [select_leaves(space, obs[a]) for a, space in zip(agents, obs_spaces, strict=True)]

    def reset(key: Array) -> Any:
        obs, inner = env.reset(key)
        return order_observations(obs), inner, jnp.array(0)

    def step(state: Any, actions: list[Array], key: Array) -> tuple[Any, Array, Array]:
        obs, inner, rewards, done, _ = env.step(
            key, state[1], dict(zip(agents, actions, strict=True))
        )
        reward = team_reward(flatten_tree([rewards[agent] for agent in agents]))
        step_count = state[2] + 1
        terminated = done["__all__"] & (step_count < limit)
        return (order_observations(obs), inner, step_count), reward, terminated

    return _make_environment(env, reset, step, action_spaces, fields, eval_episodes)


def _make_environment(
    env: Any,
    reset: Callable[[Array], Any],
    step: Callable[[Any, list[Array], Array], Any],
    action_spaces: list[Any],
    fields: dict[str, Any],
    eval_episodes: int,
) -> FunctionEnvironment:
    """An environment that computes in 64 bits, or in 32 if `env` mixes types under 64.

    The first item of the state is the observation. `step` takes each agent's action.
    """
    spec, spaces = Spec(**fields), [read_space(space) for space in action_spaces]

    def reset_in_precision(x64: bool, key: Array) -> Any:
        with jax.enable_x64(x64):
            return jax.tree.map(jnp.asarray, reset(key))

    def step_in_precision(x64: bool, state: Any, action: Array, key: Array) -> Any:
        action = action if x64 else action.astype(jnp.float32)
        with jax.enable_x64(x64):
            return step(state, split_action(spec, spaces, action), key)

    for x64 in (True, False):
        functions = (functools.partial(f, x64) for f in (reset_in_precision, step_in_precision))
        try:
            return from_functions(
                *functions, observe=_get_observation, eval_episodes=eval_episodes, **fields
            )
        except TypeError as error:
            cause = error
    raise ValueError(f"JAX cannot trace {type(env).__name__}: {cause}") from cause


@jax.enable_x64(True)
def _find_truncation_step(env: Environment) -> int:
    """The step at which the state's last item first reports truncation, at most `trial_steps`."""
    key, step = jax.random.key(0), jax.jit(env.step)
    state: Any = env.reset(key)[0]
    for step_count in range(1, env.spec.trial_steps):
        if (state := step(state, jnp.array(env.spec.neutral_action), key)[0])[-1]:
            return step_count
    return env.spec.trial_steps


def _get_observation(state: Any) -> Any:
    return state[0]
