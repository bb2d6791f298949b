"""The two kinds of environment: pure JAX ones, and those that run on the host."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

from jaxmarl_gp.types import Spec, Transitions

SOLVED_SUCCESS_RATE = 0.9

# The next state, its observation (state_dim,), the reward, and whether the episode terminated
StepResult = tuple[Any, Array, Array, Array]


class Task(abc.ABC):
    """What is to be learned and how it is scored. A team task takes the joint action."""

    @property
    @abc.abstractmethod
    def spec(self) -> Spec: ...

    @property
    def eval_steps(self) -> int:
        """Steps in an evaluation episode."""
        return self.spec.trial_steps

    @property
    def eval_episodes(self) -> int:
        return 20

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        """Success (1 or 0) and steps to the goal of one episode; NaN if the task has no rule."""
        return jnp.array(jnp.nan), jnp.array(jnp.nan)

    def compute_solved(self, returns: Array, successes: Array) -> Array:
        """1, 0 or NaN, from the returns and `judge`'s successes of all episodes (episodes,)."""
        # A sum of integers is exact, so 18 of 20 never rounds to below 90%.
        solved = successes.sum() >= SOLVED_SUCCESS_RATE * len(successes) - 1e-9
        return jnp.where(jnp.isnan(successes).any(), jnp.nan, solved)


class Environment(Task):
    """A hashable environment of pure functions, written for one episode. It never resets itself."""

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[ArrayTree, Array]:
        """The simulator's initial state, and its observation (state_dim,)."""

    @abc.abstractmethod
    def step(self, state: Any, action: Array, key: Array) -> StepResult:
        """The next state, its observation, the reward, and whether the episode terminated."""

    def get_companion_action(self, state: Any, key: Array) -> Array:
        """The companions' actions (companion_dim,) in the `step` with this `state` and `key`."""
        return jnp.zeros(0)

    def make_state(self, obs: Array) -> ArrayTree:
        """The simulator's state whose observation is `obs`, if `spec.supports_set_state`."""
        return obs

    def at_trial(self, trial: Array) -> "Environment":
        """The environment in a trial (from 1, traced), if it is nonstationary."""
        return self


class HostEnvironment(Task):
    """An environment that JAX cannot trace, such as one from Gymnasium."""

    @abc.abstractmethod
    def open(self) -> "Simulator":
        """A new simulator that shares no state with any other."""


class Simulator(abc.ABC):
    """One instance of a host environment. The caller owns the arrays that it returns."""

    @abc.abstractmethod
    def reset(self, seed: int) -> np.ndarray:
        """The initial observation (state_dim,)."""

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        """The next observation, the reward, whether it terminated, and whether it was truncated."""

    def get_companion_action(self) -> np.ndarray:
        """The companions' actions (companion_dim,) in the last `step`."""
        return np.zeros(0)

    @abc.abstractmethod
    def close(self) -> None: ...


def validate_constants(
    owner: Any, positive: str = "", nonnegative: str = "", real: str = ""
) -> None:
    """Check the named (space-separated) fields of a frozen dataclass, and store them as floats.

    Tracers are skipped, so that a task can be constructed under `vmap`.
    """
    for requirement, names, is_valid in (
        ("a positive number", positive, lambda value: value > 0),
        ("a number, at least 0", nonnegative, lambda value: value >= 0),
        ("a finite number", real, lambda value: True),
    ):
        for name in names.split():
            if isinstance(value := getattr(owner, name), jax.core.Tracer):
                continue
            is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
            if not (is_number and np.isfinite(value) and is_valid(value)):
                raise ValueError(f"{name} must be {requirement}, got {value!r}")
            object.__setattr__(owner, name, float(value))
