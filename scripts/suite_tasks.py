"""Tasks that only the benchmark suite uses: nonlinear regulators, and a permuted observation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
from jax import Array

import jaxmarl_gp as mg
from jaxmarl_gp.envs import Environment, MultiCartPole
from jaxmarl_gp.envs.base import StepResult
from jaxmarl_gp.envs.integrators import integrate_rk4


@dataclasses.dataclass(frozen=True)
class Regulator(Environment):
    """Drive ẋ = derivative(x, u) to its equilibrium at 0, with reward −(|x'|² + 0.1 |u|²).

    The state starts uniformly within ±initial_range, and is observed with an offset of 1.
    """

    derivative: Callable[[Array, Array], list[Array]]
    initial_range: tuple[float, ...]
    action_dim: int = 1

    @property
    def spec(self) -> mg.Spec:
        bound = np.ones(self.action_dim)
        state_dim = len(self.initial_range)
        return mg.Spec(state_dim=state_dim, action_low=-bound, action_high=bound, trial_steps=40)

    def reset(self, key: Array) -> tuple[Array, Array]:
        bound = jnp.array(self.initial_range)
        state = jax.random.uniform(key, bound.shape, minval=-bound, maxval=bound)
        return state, state + 1

    def step(self, state: Array, action: Array, key: Any = None) -> StepResult:
        u = jnp.clip(action, -1, 1)
        x = integrate_rk4(lambda x: jnp.stack(self.derivative(x, u)), state, 0.1, substeps=4)
        return x, x + 1, -(x @ x + 0.1 * u @ u), jnp.array(False)

    @jax.enable_x64(True)
    def compute_optimal_return(self, initial_obs: np.ndarray) -> np.ndarray:
        """The returns (episodes,) of trajectory optimization on the true model, from LQR."""
        x, u = jnp.zeros(self.spec.state_dim), jnp.zeros(self.action_dim)
        A, B = map(np.asarray, jax.jacfwd(lambda x, u: self.step(x, u)[0], (0, 1))(x, u))
        R = 0.1 * np.eye(len(u))
        P = scipy.linalg.solve_discrete_are(A, B, np.eye(len(x)), R)
        gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)

        # Optimizing corrections to the LQR policy is well conditioned on unstable systems too.
        def compute_return(state: Array, corrections: Array) -> Array:
            def advance_state(state: Array, correction: Array) -> Any:
                return self.step(state, correction - gain @ state)[::2]

            return jax.lax.scan(advance_state, state, corrections)[1].sum()

        shape = (len(initial_obs), self.eval_steps, len(u))

        def compute_returns(corrections: Array) -> Array:
            return jax.vmap(compute_return)(jnp.array(initial_obs) - 1, corrections.reshape(shape))

        loss = jax.jit(jax.value_and_grad(lambda corrections: -compute_returns(corrections).sum()))
        start = np.zeros(shape).ravel()
        best = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x
        return np.asarray(compute_returns(best))


def compute_van_der_pol_derivative(x: Array, u: Array) -> list[Array]:
    return [x[1], (1 - x[0] ** 2) * x[1] - x[0] + 3 * u[0]]


def compute_duffing_derivative(x: Array, u: Array) -> list[Array]:
    return [x[1], x[0] - x[0] ** 3 - 0.3 * x[1] + 3 * u[0]]


def compute_coupled_pendulums_derivative(x: Array, u: Array) -> list[Array]:
    spring = 2 * (x[2] - x[0])
    first, second = -4 * jnp.sin(x[::2]) - 0.2 * x[1::2] + 4 * u
    return [x[1], first + spring, x[3], second - spring]


REGULATORS = {
    "van-der-pol": Regulator(compute_van_der_pol_derivative, (1.0, 1.0)),
    "duffing": Regulator(compute_duffing_derivative, (1.5, 1.0)),
    "coupled-pendulums": Regulator(compute_coupled_pendulums_derivative, (1.2, 1.0) * 2, 2),
}

PERMUTATION = np.array([5, 3, 7, 1, 6, 0, 2, 4])
UNITS = np.array([1e3, 0.01, 3.6, 57.3, 1e-4, 1.0, 39.4, 1e5])  # the angle stays in radians


@dataclasses.dataclass(frozen=True, kw_only=True)
class PermutedMultiCartPole(MultiCartPole):
    """The multi-cart-pole, observed in another order and in other units."""

    @property
    def spec(self) -> mg.Spec:
        angle_index = PERMUTATION.argmin()
        return dataclasses.replace(super().spec, angles=angle_index, supports_set_state=False)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state, obs = super().reset(key)
        return state, obs[PERMUTATION] * UNITS

    def step(self, state: Array, action: Array, key: Array) -> StepResult:
        state, obs, reward, terminated = super().step(state, action, key)
        return state, obs[PERMUTATION] * UNITS, reward, terminated

    def judge(self, episode: mg.Transitions) -> tuple[Array, Array]:
        next_state = (episode.next_obs / UNITS)[:, PERMUTATION.argsort()]
        return super().judge(dataclasses.replace(episode, next_obs=next_state))
