"""A seeded family of linear systems with quadratic rewards, whose optimum is known."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult
from jaxmarl_gp.types import Spec, validate_integer

TRIAL_STEPS = 40
MAX_LQR_ACTION_STD = 0.4  # over initial states, at any step: the bounds are 2.5 of these


class LinearParameters(NamedTuple):
    """z' = A z + B u, with reward −(z'ᵀ Q z' + uᵀ R u) and observation goal + units · z."""

    A: np.ndarray  # (state_dim, state_dim)
    B: np.ndarray  # (state_dim, action_dim)
    Q: np.ndarray  # (state_dim, state_dim)
    R: np.ndarray  # (action_dim, action_dim)
    goal: np.ndarray  # (state_dim,)
    units: np.ndarray  # (state_dim,)
    lqr_gain: np.ndarray  # (action_dim, state_dim): u = −lqr_gain z
    initial_std: float  # of each dimension of z


@dataclasses.dataclass(frozen=True)
class LinearSystem(Environment):
    """A random linear system with a spectral radius from 0.9 to 1.05, and inputs within ±1.

    Attributes:
        seed: Selects the system. It is independent of the seeds of training.
        state_dim: The number of states; by default drawn from 2 to 8.
        action_dim: The number of inputs; by default drawn from 1 to 3.
    """

    seed: int = 0
    state_dim: int | None = None
    action_dim: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", validate_integer("seed", self.seed, minimum=0))
        for name in ("state_dim", "action_dim"):
            if (size := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(name, size))

    @functools.cached_property
    def parameters(self) -> LinearParameters:
        rng = np.random.default_rng(self.seed)
        n, m = rng.integers([2, 1], [8, 3], endpoint=True)
        n, m = self.state_dim or n, self.action_dim or m
        A, B, cost_root = rng.normal(size=(n, n)), rng.normal(size=(n, m)), rng.normal(size=(n, n))
        A *= rng.uniform(0.9, 1.05) / np.abs(np.linalg.eigvals(A)).max()
        B *= rng.uniform(0.1, 0.5)
        Q, R = cost_root @ cost_root.T / n + 0.1 * np.eye(n), np.diag(10 ** rng.uniform(-2, 0, m))
        units = 10 ** rng.uniform(-2, 2, n)
        goal = units * rng.choice([-1, 1], n) * rng.uniform(1, 5, n)
        P = scipy.linalg.solve_discrete_are(A, B, Q, R)
        gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
        responses = [gain @ np.linalg.matrix_power(A - B @ gain, t) for t in range(TRIAL_STEPS)]
        initial_std = MAX_LQR_ACTION_STD / np.linalg.norm(responses, axis=-1).max()
        return LinearParameters(A, B, Q, R, goal, units, gain, initial_std)

    @property
    def spec(self) -> Spec:
        state_dim, action_dim = self.parameters.B.shape
        return Spec(
            state_dim=state_dim,
            action_low=(-1,) * action_dim,
            action_high=(1,) * action_dim,
            trial_steps=TRIAL_STEPS,
            supports_set_state=True,
        )

    def reset(self, key: Array) -> tuple[Array, Array]:
        p = self.parameters
        obs = p.goal + p.units * p.initial_std * jax.random.normal(key, p.goal.shape)
        return obs, obs

    def step(self, state: Array, action: Array, key: Array) -> StepResult:
        action = jnp.clip(action, -1, 1)
        obs = self.successor(state, action)
        return obs, obs, self.reward(state, action, obs), jnp.array(False)

    def successor(self, obs: Array, action: Array) -> Array:
        p = self.parameters
        return p.goal + p.units * (self._normalize_obs(obs) @ p.A.T + action @ p.B.T)

    def reward(self, obs: Array, action: Array, next_obs: Array) -> Array:
        p, z = self.parameters, self._normalize_obs(next_obs)
        return -(z @ p.Q * z).sum(-1) - (action @ p.R * action).sum(-1)

    def compute_lqr_return(self, initial_obs: Array) -> np.ndarray:
        """The returns (...,) of clipped LQR on the true model, from starts (..., state_dim)."""
        obs: Any = np.asarray(initial_obs, float)
        returns: Any = np.zeros(obs.shape[:-1])
        for _ in range(TRIAL_STEPS):
            action: Any = np.clip(-self._normalize_obs(obs) @ self.parameters.lqr_gain.T, -1, 1)
            next_obs = self.successor(obs, action)
            returns, obs = returns + self.reward(obs, action, next_obs), next_obs
        return returns

    def _normalize_obs(self, obs: Array) -> Array:
        return (obs - self.parameters.goal) / self.parameters.units
