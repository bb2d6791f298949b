"""One agent of a team among fixed companions: the paper's reduction to a single-agent task."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

from jaxmarl_gp.envs.base import Environment, HostEnvironment, Simulator, StepResult, Task
from jaxmarl_gp.envs.companions import Companion, get_trial_companions, sample_companion_actions
from jaxmarl_gp.types import Spec, Transitions


@dataclasses.dataclass(frozen=True)
class _SingleAgentTask(Task):
    team: Any
    companions: Sequence[Companion]
    agent: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "companions", tuple(self.companions))
        expected_count = len(self.spec.companion_seats)
        if len(self.companions) != expected_count:
            raise ValueError(
                f"this team requires {expected_count} companions, got {len(self.companions)}"
            )

    @property
    def spec(self) -> Spec:
        return self.team.spec.get_agent_spec(self.agent)

    @property
    def eval_steps(self) -> int:
        return self.team.eval_steps

    @property
    def eval_episodes(self) -> int:
        return self.team.eval_episodes

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        return self.team.judge(episode)

    def compute_solved(self, returns: Array, successes: Array) -> Array:
        return self.team.compute_solved(returns, successes)

    def constrain_companion_action(self, action: Any) -> Any:
        """The companions' concatenated action (NumPy or JAX) as the team task applies it."""
        spec = self.spec
        if len(action) != spec.companion_dim:
            raise ValueError(
                f"the companions must return {spec.companion_dim} values in all, got {len(action)}"
            )
        action = action.clip(np.array(spec.companion_low), np.array(spec.companion_high))
        return action.round() if spec.discrete else action

    def order_actions(self, action: Any, companion_action: Any) -> list[Any]:
        """The parts of the joint action, in agent order."""
        start = self.team.spec.get_action_slice(self.agent).start
        return [companion_action[:start], action, companion_action[start:]]


class Seat(_SingleAgentTask, Environment):
    """A single-agent view of a team task: the joint state, one agent's action, the team reward.

    Args:
        team: An environment that takes the joint action. If it runs on the host, so does this one.
        companions: A policy `(joint state, key) -> action` for each other agent, in order. In a JAX
            environment it must be a JAX function.
        agent: The index of the learning agent, from 0.
    """

    def __new__(cls, team: Task | None = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(team, HostEnvironment):
            return HostSeat(team, *args, **kwargs)
        return super().__new__(cls)

    def reset(self, key: Array) -> tuple[ArrayTree, Array]:
        team_state, obs = self.team.reset(key)
        return (team_state, obs), obs

    def step(self, state: Any, action: Array, key: Array) -> StepResult:
        parts = self.order_actions(action, self.get_companion_action(state, key))
        team_state, obs, reward, terminated = self.team.step(
            state[0], jnp.concatenate(parts), jax.random.split(key)[1]
        )
        return (team_state, obs), obs, reward, terminated

    def get_companion_action(self, state: Any, key: Array) -> Array:
        action = sample_companion_actions(self.companions, state[1], jax.random.split(key)[0])
        return self.constrain_companion_action(action)

    def make_state(self, obs: Array) -> ArrayTree:
        return self.team.make_state(obs), obs

    def at_trial(self, trial: Array) -> Self:
        team, companions = self.team.at_trial(trial), get_trial_companions(self.companions, trial)
        return dataclasses.replace(self, team=team, companions=companions)


class HostSeat(_SingleAgentTask, HostEnvironment):
    """A `Seat` in a host environment. Its companions may be any Python functions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(hasattr(companion, "at_trial") for companion in self.companions):
            raise ValueError("companions that change between trials require a JAX environment")

    def open(self) -> Simulator:
        return _SingleAgentSimulator(self)


class _SingleAgentSimulator(Simulator):
    def __init__(self, task: HostSeat) -> None:
        self.task, self.team = task, task.team.open()

    def reset(self, seed: int) -> np.ndarray:
        self.key, self.obs = jax.random.key(seed), self.team.reset(seed)
        return self.obs.copy()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        companions = self.task.companions
        self.key, *keys = jax.random.split(self.key, 1 + len(companions))
        actions = (act(self.obs.copy(), key) for act, key in zip(companions, keys, strict=True))
        concatenated = np.concatenate([[], *actions], axis=None)
        self.companion_action = self.task.constrain_companion_action(concatenated)
        joint_action = np.concatenate(self.task.order_actions(action, self.companion_action))
        self.obs, reward, terminated, truncated = self.team.step(joint_action)
        return self.obs.copy(), reward, terminated, truncated

    def get_companion_action(self) -> np.ndarray:
        return self.companion_action.copy()

    def close(self) -> None:
        self.team.close()
