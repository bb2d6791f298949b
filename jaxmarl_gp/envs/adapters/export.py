"""Our JAX environments behind the interfaces of Gymnasium and PettingZoo."""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxmarl_gp.envs.adapters import import_extra
from jaxmarl_gp.envs.base import Environment
from jaxmarl_gp.types import Spec


class _HostStepper:
    """Steps a JAX environment from the host, and truncates each episode at `eval_steps`."""

    def __init__(self, env: Environment) -> None:
        if not isinstance(env, Environment):
            raise ValueError(f"env must be a JAX environment, got {type(env).__name__}")
        self.env = env
        self._reset = jax.jit(lambda seed: env.reset(jax.random.key(seed)))
        self._step = jax.jit(
            lambda state, action, seed: env.step(state, action, jax.random.key(seed))
        )

    def reset(self, rng: np.random.Generator) -> np.ndarray:
        self.rng, self.step_count = rng, 0
        with jax.enable_x64(True):
            self.state, obs = self._reset(rng.integers(2**63))
        return np.array(obs)

    def step(self, *actions: Any) -> tuple[np.ndarray, float, bool, bool]:
        action = np.concatenate(actions, axis=None, dtype=float).reshape(self.env.spec.action_dim)
        with jax.enable_x64(True):
            self.state, obs, reward, terminated = self._step(
                self.state, action, self.rng.integers(2**63)
            )
        self.step_count += 1
        return (
            np.array(obs),
            float(reward),
            bool(terminated),
            self.step_count >= self.env.eval_steps,
        )


def _make_spaces(spec: Spec) -> tuple[Any, Any]:
    """Gymnasium's spaces for the observation and the action."""
    spaces = import_extra("gymnasium").spaces
    observations = spaces.Box(-np.inf, np.inf, (spec.state_dim,), np.float64)
    low, high = np.array(spec.action_low), np.array(spec.action_high)
    if not spec.discrete:
        return observations, spaces.Box(low, high, dtype=np.float64)
    counts, start = (high - low + 1).astype(int), low.astype(int)
    if spec.action_dim == 1:
        return observations, spaces.Discrete(counts[0], start=start[0])
    return observations, spaces.MultiDiscrete(counts, start=start)


def to_gymnasium(env: Environment) -> Any:
    """The task as a `gymnasium.Env`. A team task takes the joint action."""
    stepper = _HostStepper(env)

    class GymnasiumWrapper(import_extra("gymnasium").Env):  # type: ignore[misc]
        observation_space, action_space = _make_spaces(env.spec)

        def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
            super().reset(seed=seed)
            return stepper.reset(self.np_random), {}

        def step(self, action: Any) -> tuple[Any, ...]:
            return *stepper.step(action), {}

    return GymnasiumWrapper()


def to_pettingzoo(team: Environment) -> Any:
    """The task as a `pettingzoo.ParallelEnv`: each agent gets the joint state and team reward."""
    stepper, base = _HostStepper(team), import_extra("pettingzoo").ParallelEnv
    spaces = {
        f"agent_{i}": _make_spaces(team.spec.get_agent_spec(i))
        for i in range(len(team.spec.seats) or 1)
    }

    class PettingZooWrapper(base):  # type: ignore[misc, valid-type]
        metadata: ClassVar = {"name": type(team).__name__, "render_modes": []}
        possible_agents, max_cycles, render_mode = list(spaces), team.eval_steps, None
        rng = np.random.default_rng()

        def observation_space(self, agent: str) -> Any:
            return spaces[agent][0]

        def action_space(self, agent: str) -> Any:
            return spaces[agent][1]

        def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
            self.rng = self.rng if seed is None else np.random.default_rng(seed)
            self.agents, obs = list(spaces), stepper.reset(self.rng)
            return {agent: obs.copy() for agent in spaces}, {agent: {} for agent in spaces}

        def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
            obs, reward, terminated, truncated = stepper.step(*(actions[agent] for agent in spaces))
            self.agents = [] if terminated or truncated else self.agents
            per_agent = (dict.fromkeys(spaces, value) for value in (reward, terminated, truncated))
            return {a: obs.copy() for a in spaces}, *per_agent, {agent: {} for agent in spaces}

    return PettingZooWrapper()
