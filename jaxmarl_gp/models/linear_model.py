"""The model of an `LQR` run, for predictions in the units of the task."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxmarl_gp.models.least_squares import AffineDynamics, RegressorLayout, Standardization
from jaxmarl_gp.types import wrap_angle


@dataclasses.dataclass(frozen=True)
class LinearModel:
    """The dynamics that `LQR` fitted. Variances are those of the residuals."""

    layout: RegressorLayout
    standardization: Standardization
    markov: AffineDynamics  # without lags, for the calls that take a single observation
    lagged: AffineDynamics

    @jax.enable_x64(True)
    def predict(self, obs: ArrayLike, action: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The next observation's mean and variance (..., state_dim)."""
        layout, std = self.layout, np.asarray(self.standardization.std)
        obs, weights = self._validate_obs(obs), np.asarray(self.markov.weights)
        action = layout.standardize_action(self._validate_action(action, obs.ndim))
        delta = self.standardization.standardize_obs(obs) @ weights[:, layout.obs[0]].T
        delta = delta + action @ weights[:, layout.action].T + weights[:, layout.constant]
        mean = self._wrap_angles(obs + std * delta)
        return mean, np.broadcast_to(std**2 * self.markov.variance, mean.shape)

    @jax.enable_x64(True)
    def rollout(
        self, obs: ArrayLike, actions: ArrayLike, covariance: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The means (steps, state_dim) and covariances after each of `actions`, from `obs`."""
        obs, actions = self._validate_obs(obs), self._validate_action(actions, 2)
        return self._propagate_moments(self.markov, obs[None], actions, covariance)

    @jax.enable_x64(True)
    def simulate(self, initial_obs: ArrayLike, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """A free run: means and variances (n, state_dim), of which the first k rows are given.

        Args:
            initial_obs: The first observations (k, state_dim).
            actions: Row i of (n, action_dim) is applied at observation i.
        """
        obs = np.atleast_2d(self._validate_obs(initial_obs))
        actions = self._validate_action(actions, 2)
        if not 1 <= len(obs) <= len(actions):
            raise ValueError(f"initial_obs must have 1 to {len(actions)} rows, got {len(obs)}")
        means, covariances = self._propagate_moments(self.lagged, obs, actions)
        variances = covariances[:-1].diagonal(axis1=1, axis2=2)
        return np.vstack([obs, means[:-1]]), np.vstack([np.zeros_like(obs), variances])

    def _propagate_moments(
        self, dynamics: AffineDynamics, obs: np.ndarray, actions: np.ndarray, covariance: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        layout, (count, size), std = self.layout, obs.shape, np.asarray(self.standardization.std)
        obs, actions = self.standardization.standardize_obs(obs), layout.standardize_action(actions)
        regressor = layout.make_regressors(jnp.array(obs), actions[:count], jnp.arange(count))[-1]
        history = np.asarray(regressor)[: layout.constant + 1]
        transition = np.asarray(layout.make_transition_matrix(dynamics.weights))
        A, joint_covariance = transition[:, : len(history)], np.zeros((len(history),) * 2)
        if covariance is not None:
            joint_covariance[:size, :size] = covariance / np.outer(std, std)
        means, covariances = [], []
        for action in actions[count - 1 :]:
            history = transition @ np.append(history, action)
            joint_covariance = A @ joint_covariance @ A.T
            joint_covariance[:size, :size] += np.diag(dynamics.variance)
            means.append(self.standardization.mean + std * history[:size])
            covariances.append(np.outer(std, std) * joint_covariance[:size, :size])
        return self._wrap_angles(np.array(means)), np.array(covariances)

    def _wrap_angles(self, obs: Any) -> np.ndarray:
        is_angle = np.isin(np.arange(obs.shape[-1]), self.layout.spec.angles)
        return np.where(is_angle, wrap_angle(obs), obs)

    def _validate_obs(self, obs: ArrayLike) -> np.ndarray:
        return _validate_rows("obs", np.asarray(obs, float), self.layout.spec.state_dim)

    def _validate_action(self, action: ArrayLike, ndim: int) -> np.ndarray:
        action, size = np.asarray(action, float), self.layout.spec.action_dim
        if size == 1 and (action.ndim < ndim or action.shape[-1] != 1):
            action = action[..., None]
        return _validate_rows("action", action, size)


def _validate_rows(name: str, values: np.ndarray, size: int) -> np.ndarray:
    if values.shape[-1:] != (size,) or not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite with shape (..., {size}), got {values.shape}")
    return values
