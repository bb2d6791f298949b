"""Environments of Gymnasium and PettingZoo, which run on the host."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.envs.adapters import import_extra
from jaxmarl_gp.envs.adapters.spaces import (
    infer_spec_fields,
    read_space,
    select_leaves,
    split_action,
)
from jaxmarl_gp.envs.base import HostEnvironment, Simulator
from jaxmarl_gp.types import Spec, Transitions, validate_integer

DEFAULT_TRIAL_STEPS = 200  # if an environment declares no time limit
# Gymnasium's TimeLimit, PettingZoo, and DeepMind Control's suite
TIME_LIMIT_ATTRIBUTES = ("_max_episode_steps", "max_cycles", "_step_limit")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostAdapter(HostEnvironment):
    """The result of `from_gymnasium` and `from_pettingzoo`."""

    task: Spec
    make_simulator: Callable[[], Simulator]
    eval_episodes: int = 20
    reward_threshold: float | None = None

    def __post_init__(self) -> None:
        episode_count = validate_integer("eval_episodes", self.eval_episodes)
        object.__setattr__(self, "eval_episodes", episode_count)

    @property
    def spec(self) -> Spec:
        return self.task

    def open(self) -> Simulator:
        return self.make_simulator()

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        episode_return = jnp.sum(episode.reward, where=episode.valid)
        return self._compare_with_threshold(episode_return), jnp.array(jnp.nan)

    def compute_solved(self, returns: Array, successes: Array) -> Array:
        """Gymnasium defines its threshold on the mean return."""
        return self._compare_with_threshold(jnp.mean(returns))

    def _compare_with_threshold(self, value: Array) -> Array:
        if self.reward_threshold is None:
            return jnp.array(jnp.nan)
        # The tolerance admits a mean such as 14 / 20 for the threshold 0.7.
        return (value >= self.reward_threshold - 1e-12 * abs(self.reward_threshold)).astype(float)


def from_gymnasium(
    make_env: Callable[[], Any], *, eval_episodes: int = 20, **options: Any
) -> HostEnvironment:
    """A Gymnasium environment. It is solved if the mean return reaches its `reward_threshold`.

    Args:
        make_env: Returns a new `gymnasium.Env` at each call.
        eval_episodes: The score is the mean over resets with seeds 0 to `eval_episodes` − 1.
        **options: The `Spec` fields `angles`, `exogenous`, `state_low`, `state_high`,
            `max_action_change` and `trial_steps` (by default the time limit, or else 200).
    """
    with _open_validated(make_env, import_extra("gymnasium").Env) as env:
        spec = _infer_spec(env, [env.observation_space], [env.action_space], options)
        return HostAdapter(
            task=spec,
            make_simulator=lambda: _GymnasiumSimulator(make_env(), spec),
            eval_episodes=eval_episodes,
            reward_threshold=getattr(env.spec, "reward_threshold", None),
        )


def from_pettingzoo(
    make_env: Callable[[], Any],
    *,
    eval_episodes: int = 20,
    team_reward: Callable[[np.ndarray], float] = np.mean,
    **options: Any,
) -> HostEnvironment:
    """A PettingZoo `ParallelEnv` as a team task.

    The joint state is the agents' observations, concatenated in the order of `possible_agents`,
    and the reward is `team_reward` of theirs (agents,). The other arguments are as in
    `from_gymnasium`, with `max_cycles` as the time limit.
    """
    with _open_validated(make_env, import_extra("pettingzoo").ParallelEnv) as env:
        spec = _infer_spec(env, *_get_agent_spaces(env), options)
    return HostAdapter(
        task=spec,
        make_simulator=lambda: _PettingZooSimulator(make_env(), spec, team_reward),
        eval_episodes=eval_episodes,
    )


@contextlib.contextmanager
def _open_validated(make_env: Callable[[], Any], base_class: type) -> Iterator[Any]:
    """One instance to read the spaces from, after checking what `make_env` returns."""
    if not callable(make_env):
        raise ValueError("make_env must be a function, not the environment itself")
    with contextlib.closing(make_env()) as env, contextlib.closing(make_env()) as other:
        if hasattr(env, "num_envs"):
            raise ValueError("make_env returned a vector environment: return one, and raise seeds")
        if not isinstance(env, base_class):
            expected = f"{base_class.__module__}.{base_class.__name__}"
            raise ValueError(f"expected a {expected} from make_env, got {type(env)}")
        if env.unwrapped is other.unwrapped:  # type: ignore[attr-defined]
            raise ValueError("make_env returned one environment twice: make a new one at each call")
        for layer in _iterate_layers(env):
            if getattr(layer, "update_running_mean", False):
                raise ValueError(
                    f"{type(layer).__name__} updates its statistics at every step, so episodes "
                    "would differ in their units. Remove it, since learners standardize their "
                    "data, or load fixed statistics and set update_running_mean=False"
                )
        yield env


def _iterate_layers(env: Any) -> Iterator[Any]:
    """The wrappers, the environment, and any simulator that it delegates to, outermost first."""
    visited = set()
    while env is not None and id(env) not in visited:
        visited.add(id(env))
        yield env
        attributes = getattr(env, "__dict__", {})
        env = next((attributes[n] for n in ("env", "aec_env", "_env") if n in attributes), None)


def _infer_spec(env: Any, observations: list[Any], actions: list[Any], options: Any) -> Spec:
    if options.get("trial_steps") is None:
        limits = [
            getattr(layer, name, None)
            for layer in _iterate_layers(env)
            for name in TIME_LIMIT_ATTRIBUTES
        ]
        finite_limits = [
            math.ceil(float(n)) for n in limits if isinstance(n, Real) and 0 < float(n) < math.inf
        ]
        options = options | {"trial_steps": min(finite_limits, default=DEFAULT_TRIAL_STEPS)}
    return Spec(**infer_spec_fields(observations, actions, options), terminates=True)


def _get_agent_spaces(env: Any) -> tuple[list[Any], list[Any]]:
    agents = env.possible_agents
    return list(map(env.observation_space, agents)), list(map(env.action_space, agents))


class _LibrarySimulator(Simulator):
    def __init__(self, env: Any, spec: Spec, observations: list[Any], actions: list[Any]) -> None:
        self.env, self.spec, self.observation_spaces = env, spec, observations
        self.action_spaces = [read_space(space) for space in actions]

    def close(self) -> None:
        self.env.close()

    def _convert_action(self, joint_action: np.ndarray) -> list[Any]:
        """Each agent's action in the type of its space."""
        spaces = self.action_spaces
        parts = zip(spaces, split_action(self.spec, spaces, np.asarray(joint_action)), strict=True)
        return [int(a) if s.discrete and not s.shape else a.astype(s.dtype) for s, a in parts]

    def _flatten_observations(self, observations: Sequence[Any]) -> np.ndarray:
        """A new vector, since some environments write each observation into the same array."""
        pairs = zip(self.observation_spaces, observations, strict=True)
        leaves = [leaf for space, obs in pairs for leaf in select_leaves(space, obs)]
        return np.concatenate(leaves, axis=None, dtype=float)


class _GymnasiumSimulator(_LibrarySimulator):
    def __init__(self, env: Any, spec: Spec) -> None:
        super().__init__(env, spec, [env.observation_space], [env.action_space])

    def reset(self, seed: int) -> np.ndarray:
        return self._flatten_observations([self.env.reset(seed=int(seed))[0]])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        obs, reward, terminated, truncated, _ = self.env.step(*self._convert_action(action))
        obs, reward = self._flatten_observations([obs]), np.asarray(reward, float).item()
        return obs, reward, bool(terminated), bool(truncated)


class _PettingZooSimulator(_LibrarySimulator):
    def __init__(self, env: Any, spec: Spec, team_reward: Callable[[np.ndarray], float]) -> None:
        super().__init__(env, spec, *_get_agent_spaces(env))
        self.agents, self.team_reward = list(env.possible_agents), team_reward

    def reset(self, seed: int) -> np.ndarray:
        obs, _ = self.env.reset(seed=int(seed))
        self._reject_absent_agents([a for a in self.agents if a not in self.env.agents])
        return self._flatten_observations([obs[agent] for agent in self.agents])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        actions = dict(zip(self.agents, self._convert_action(action), strict=True))
        obs, rewards, terminations, truncations, _ = self.env.step(actions)
        finished = [a for a in self.agents if terminations.get(a, True) or truncations[a]]
        if len(finished) < len(self.agents):
            self._reject_absent_agents(finished)
        terminated = all(terminations[agent] for agent in self.agents)
        agent_rewards = np.concatenate([rewards[a] for a in self.agents], axis=None, dtype=float)
        joint_obs = self._flatten_observations([obs[agent] for agent in self.agents])
        truncated = bool(finished) and not terminated
        return joint_obs, float(self.team_reward(agent_rewards)), terminated, truncated

    def _reject_absent_agents(self, agents: Sequence[Any]) -> None:
        if agents:
            raise ValueError(
                f"{agents[0]} is absent for part of an episode: the joint state requires every "
                "agent from start to end"
            )
