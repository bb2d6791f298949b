"""Least-squares models for `LQR`: affine dynamics with lags, and a quadratic cost.

They act on standardized vectors. A *history* holds the observations (depth + 1, state_dim) and the
previous actions (depth, action_dim), newest first, then a 1. A *regressor* appends the action.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.gp.linalg import call_lapack
from jaxmarl_gp.types import Spec, Transitions

RIDGE = 1e-11  # per row: enough to resolve constant columns, too little to bias a fit
FREE_RUN_STEPS = 10
MIN_EIGENVALUE = 1e-6  # of the cost's Hessian, relative to the largest


class Standardization(NamedTuple):
    mean: Array  # (state_dim,)
    std: Array  # (state_dim,)

    @classmethod
    def from_data(cls, data: Transitions) -> "Standardization":
        valid = data.valid[:, None]
        mean, std = data.obs.mean(0, where=valid), data.obs.std(0, where=valid)
        return cls(mean, jnp.where(std > 1e-12 * jnp.abs(mean), std, 1.0))

    def standardize_obs(self, obs: Any) -> Any:
        return (obs - self.mean) / self.std


class AffineDynamics(NamedTuple):
    """The standardized change of the observation is N(weights · regressor, diag(variance))."""

    weights: Array  # (state_dim, regressor size)
    variance: Array  # (state_dim,)


@dataclasses.dataclass(frozen=True)
class RegressorLayout:
    """The indices of a regressor's parts."""

    spec: Spec
    depth: int

    @property
    def obs(self) -> np.ndarray:
        return np.arange((self.depth + 1) * self.spec.state_dim).reshape(self.depth + 1, -1)

    @property
    def previous_actions(self) -> np.ndarray:
        indices = np.arange(self.depth * self.spec.action_dim)
        return self.obs.size + indices.reshape(self.depth, -1)

    @property
    def constant(self) -> int:
        return self.obs.size + self.previous_actions.size

    @property
    def action(self) -> np.ndarray:
        return self.constant + 1 + np.arange(self.spec.action_dim)

    @property
    def identity(self) -> np.ndarray:
        """Its rows select entries of a regressor."""
        return np.eye(self.action[-1] + 1)

    @property
    def action_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The center and radius of the action bounds."""
        low, high = np.array(self.spec.action_low), np.array(self.spec.action_high)
        return (low + high) / 2, np.where(high > low, (high - low) / 2, 1.0)

    def standardize_action(self, action: Any) -> Any:
        center, radius = self.action_scaling
        return (action - center) / radius

    def make_transition_matrix(self, weights: Array) -> Array:
        """The map from a regressor to the next history."""
        obs, actions = self.obs.ravel(), np.append(self.action, self.previous_actions)
        sources = np.hstack(
            [self.obs[0], obs[: -len(weights)], actions[: -len(self.action)], self.constant]
        )
        return jnp.asarray(self.identity[sources]).at[: len(weights)].add(weights)

    def make_regressors(self, obs: Array, action: Array, steps: Array) -> Array:
        """Regressors (n, size) of standardized rows, given their indices in their episodes (n,).

        An episode is preceded by its first observation and by the neutral action.
        """
        rows, lags = jnp.arange(len(obs))[:, None], jnp.arange(self.depth + 1)
        past_obs = obs[rows - jnp.minimum(lags, steps[:, None])]
        neutral = self.standardize_action(self.spec.neutral_action)
        exists = (lags[1:] <= steps[:, None])[..., None]
        past_actions = jnp.where(exists, jnp.asarray(action)[rows - lags[1:]], neutral)
        parts = past_obs, past_actions, jnp.ones(len(obs)), action
        return jnp.hstack([part.reshape(len(obs), -1) for part in parts])


def solve_least_squares(inputs: Array, targets: Array, mask: Array) -> tuple[Array, Array]:
    """The weights (q, p) and residual sums of squares (q,) for the rows in `mask` (n,)."""
    chex.assert_equal_shape_prefix([inputs, targets, mask], 1)
    inputs, targets = (jnp.where(mask[:, None], values, 0) for values in (inputs, targets))
    gram = inputs.T @ inputs + RIDGE * (mask.sum() + 1) * jnp.eye(inputs.shape[1])
    weights = call_lapack(jnp.linalg.solve, gram, inputs.T @ targets)
    return weights.T, ((inputs @ weights - targets) ** 2).sum(0)


def fit_dynamics(
    layout: RegressorLayout,
    regressors: Array,
    deltas: Array,
    steps: Array,
    ignored: tuple[int, ...],
) -> tuple[AffineDynamics, Array]:
    """The fits (depth + 1, ...) with each number of lags, and their free-run errors.

    Args:
        layout: The layout of `regressors` (n, size).
        regressors: The inputs.
        deltas: The standardized changes (n, state_dim) of the observation.
        steps: The index of each row in its episode (n,); −1 for padding.
        ignored: Observation dimensions that do not affect the dynamics.
    """
    column_lags = np.zeros(regressors.shape[1])
    column_lags[layout.obs] = np.arange(layout.depth + 1)[:, None]
    column_lags[layout.previous_actions] = np.arange(1, layout.depth + 1)[:, None]
    column_lags[layout.obs[:, list(ignored)]] = np.inf

    def fit_order(lags: Array) -> tuple[AffineDynamics, Array]:
        columns, rows = column_lags <= lags, steps >= lags
        weights, squares = solve_least_squares(regressors * columns, deltas, rows)
        row_count, weight_count = rows.sum(), columns.sum()
        variance = squares / jnp.maximum(row_count - weight_count, 1)
        error = _compute_free_run_error(layout, weights, regressors, deltas, steps)
        is_determined = (lags == 0) | (row_count >= 2 * weight_count)
        return AffineDynamics(weights, variance), jnp.where(is_determined, error, jnp.inf)

    return jax.lax.map(fit_order, jnp.arange(layout.depth + 1))


def _compute_free_run_error(
    layout: RegressorLayout, weights: Array, regressors: Array, deltas: Array, steps: Array
) -> Array:
    """The squared error of predictions 1 to FREE_RUN_STEPS ahead, summed over all rows."""
    transition, size = layout.make_transition_matrix(weights), len(weights)

    # The model is linear, so the error of its history obeys the same dynamics, driven by residuals.
    def propagate_errors(errors: Array, ahead: Array) -> tuple[Array, Array]:
        errors = (jnp.roll(errors, 1, 0) @ A.T).at[:, :size].add(residuals)
        return errors, (errors[:, :size] ** 2).sum(where=(steps >= layout.depth + ahead)[:, None])

    A = transition[:, : len(transition)]
    residuals = jnp.where((steps >= 0)[:, None], deltas - regressors @ weights.T, 0)
    errors = jnp.zeros((len(steps), len(A)))
    return jax.lax.scan(propagate_errors, errors, jnp.arange(FREE_RUN_STEPS))[1].sum()


def fit_convex_quadratic(inputs: Array, costs: Array, mask: Array) -> tuple[Array, Array]:
    """A matrix M with costs (n,) ≈ [x, 1] M [x, 1] + const for inputs (n, p), and the residual.

    The Hessian is projected to be positive definite, so constant costs give the identity.
    """
    size = inputs.shape[1]
    rows, columns = np.triu_indices(size + 1)
    augmented = jnp.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
    centered = costs - costs.mean(where=mask)
    features = augmented[:, rows] * augmented[:, columns]
    (weights,), (squares,) = solve_least_squares(features, centered[:, None], mask)
    upper = jnp.zeros((size + 1, size + 1)).at[rows, columns].set(weights)
    matrix = (upper + upper.T) / 2
    values, vectors = call_lapack(lambda a: tuple(jnp.linalg.eigh(a)), matrix[:-1, :-1])
    scale = jnp.maximum(jnp.abs(matrix[:-1]).max(), jnp.abs(values).max())
    values = jnp.maximum(values, MIN_EIGENVALUE * scale)
    matrix = matrix.at[:-1, :-1].set(vectors * values @ vectors.T).at[-1, -1].set(0)
    is_constant = scale <= 1e-9 * jnp.abs(costs).mean(where=mask)
    return jnp.where(is_constant, jnp.eye(size + 1), matrix), squares
