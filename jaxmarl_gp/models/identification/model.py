"""The identified model as users see it: observations and actions in, NumPy float64 out."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxmarl_gp.models.identification.ensemble import interpolate_factors, run_ensemble
from jaxmarl_gp.models.identification.preprocessing import (
    Scaling,
    get_angle_mask,
    get_output_columns,
    join_transitions,
    wrap_angles,
)
from jaxmarl_gp.models.identification.state_space import StateSpace
from jaxmarl_gp.types import Spec, Transitions

MAX_EXTRAPOLATION_STD = 3.0  # in standard deviations of the logged outputs
BATCH_SIZE = 2048


@dataclasses.dataclass(frozen=True)
class IdentifiedModel:
    """An ensemble of state-space models. Variances include noise.

    Attributes:
        spec: The task's specification.
        history_length: The number of past steps that predictions depend on.
        members: The models, in standardized units. The first is the best.
        scaling: The maps to those units.
        is_input_used: Which inputs (action_dim + len(exogenous),) affect the outputs.
        variance_factors: The calibration (knots, outputs) of the propagated variance.
    """

    spec: Spec
    history_length: int
    members: Sequence[StateSpace]
    scaling: Scaling
    is_input_used: np.ndarray
    variance_factors: np.ndarray

    def simulate(
        self, initial_obs: ArrayLike, actions: ArrayLike, exogenous: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A free run: means and variances (n, state_dim), of which the first k rows are given.

        Args:
            initial_obs: The first observations (k, state_dim), with k > `history_length`.
            actions: Row i of (n, action_dim) is applied at observation i.
            exogenous: The exogenous columns (n, len(spec.exogenous)). By default they keep their
                values in the last row of `initial_obs`.
        """
        obs = _validate_rows("initial_obs", initial_obs, self.spec.state_dim)
        actions = _validate_rows("actions", actions, self.spec.action_dim)
        if not self.history_length < len(obs) <= len(actions):
            raise ValueError(
                f"initial_obs must have from history_length + 1 = {self.history_length + 1} to "
                f"len(actions)={len(actions)} rows, got {len(obs)}"
            )
        known = obs[np.minimum(np.arange(len(actions)), len(obs) - 1)]
        if exogenous is not None:
            values = _validate_rows("exogenous", exogenous, len(self.spec.exogenous))
            if len(values) != len(actions):
                raise ValueError(f"exogenous must have {len(actions)} rows, got {len(values)}")
            known[len(obs) :, list(self.spec.exogenous)] = values[len(obs) :]
        mean, covariance = self._forecast(known[:, None], actions[:, None], len(obs))
        variance = covariance[:, 0].diagonal(axis1=1, axis2=2)
        return np.vstack([obs, mean[:, 0]]), np.vstack([np.zeros_like(obs), variance])

    def predict(self, obs: ArrayLike, action: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The next observation's mean and variance (..., state_dim), if there is no history."""
        self._validate_markov("predict")
        obs, action = np.atleast_1d(obs), np.asarray(action)
        if self.spec.action_dim == 1 and (action.ndim < obs.ndim or action.shape[-1] != 1):
            action = action[..., None]
        batch_shape = np.broadcast_shapes(obs.shape[:-1], action.shape[:-1])
        obs, action = (
            np.broadcast_to(a, batch_shape + a.shape[-1:]).reshape(-1, a.shape[-1])
            for a in (obs, action)
        )
        obs = _validate_rows("obs", obs, self.spec.state_dim)
        action = _validate_rows("action", action, self.spec.action_dim)
        mean, covariance = self._forecast(np.stack([obs, obs]), np.stack([action, action]), 1)
        variance = covariance.diagonal(axis1=-2, axis2=-1)
        return mean.reshape(*batch_shape, -1), variance.reshape(*batch_shape, -1)

    def predict_transitions(self, data: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """As `predict` for each valid row, with the preceding rows of its episode as history."""
        obs, actions, spans = join_transitions(data)
        rows = np.delete(np.arange(len(obs)), spans[:, 1] - 1)
        starts = np.repeat(spans[:, 0], spans[:, 1] - spans[:, 0] - 1)
        lags = np.append(np.arange(self.history_length, -1, -1), 0)[:, None]
        batches = np.array_split(np.maximum(rows - lags, starts), -(-len(rows) // BATCH_SIZE), 1)
        moments = [self._forecast(obs[batch], actions[batch], len(lags) - 1) for batch in batches]
        return (
            np.concatenate([mean[0] for mean, _ in moments]),
            np.concatenate([covariance[0].diagonal(0, 1, 2) for _, covariance in moments]),
        )

    def rollout(self, obs: ArrayLike, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The means (steps, state_dim) and covariances after `actions`, without history."""
        self._validate_markov("rollout")
        obs = _validate_rows("obs", np.reshape(obs, (1, -1)), self.spec.state_dim)
        actions = _validate_rows("actions", actions, self.spec.action_dim)
        actions = np.vstack([actions, actions[-1]])[:, None]
        mean, covariance = self._forecast(np.tile(obs, (len(actions), 1, 1)), actions, 1)
        return mean[:, 0], covariance[:, 0]

    def linearize(self, obs: ArrayLike, action: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobians A and B of the best member's next state, in the user's units.

        The state is the observation, followed by the latent states if the model has a history.
        Those are estimated as if the system had been at `obs` (state_dim,) under `action`.
        """
        spec, model, scaling = self.spec, self.members[0], self.scaling
        obs = _validate_rows("obs", np.reshape(obs, (1, -1)), spec.state_dim)
        action = _validate_rows("action", np.reshape(action, (1, -1)), spec.action_dim)
        history = (np.tile(row, (self.history_length + 1, 1, 1)) for row in (obs, action))
        outputs, inputs = self._standardize(*history)
        by_state, by_input = model.linearize(model.filter(outputs, inputs)[0][0], inputs[0, 0])
        latent = spec.state_dim + np.arange(model.order - model.output_dim)
        states = np.append(get_output_columns(spec), latent)
        size = spec.state_dim + len(latent)
        std = np.append(scaling.output_std, np.ones(len(latent)))
        jacobian = np.eye(size, size + spec.action_dim)
        columns = np.array([*states, *(size + np.arange(spec.action_dim)), *spec.exogenous])
        block = np.hstack([by_state / std, by_input * self.is_input_used / scaling.input_std])
        jacobian[np.ix_(states, columns)] = std[:, None] * block
        return jacobian[:, :size], jacobian[:, size:]

    def _validate_markov(self, method: str) -> None:
        if self.history_length:
            raise ValueError(
                f"{method} takes one observation, but this model needs "
                f"{self.history_length + 1} consecutive ones: call simulate(initial_obs, actions)"
            )

    def _standardize(self, obs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs (t, b, p) and inputs (t, b, m) of observations and actions."""
        scaling, is_angle = self.scaling, get_angle_mask(self.spec)
        outputs = obs[..., get_output_columns(self.spec)] - scaling.output_mean
        outputs = wrap_angles(outputs, is_angle)
        outputs[..., is_angle] = np.unwrap(outputs[..., is_angle], axis=0)
        inputs = np.concatenate([actions, obs[..., list(self.spec.exogenous)]], axis=-1)
        inputs = (inputs - scaling.input_mean) / scaling.input_std * self.is_input_used
        return outputs / scaling.output_std, inputs

    def _forecast(
        self, obs: np.ndarray, actions: np.ndarray, given_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The moments of obs[given_count:], of which only the exogenous columns are read."""
        scaling, columns = self.scaling, get_output_columns(self.spec)
        outputs, inputs = self._standardize(obs, actions)
        mean, covariance, variance = run_ensemble(self.members, outputs[:given_count], inputs)
        factors = np.sqrt(interpolate_factors(self.variance_factors, len(mean)))[:, None]
        variance += self._compute_extrapolation_variance(inputs)[given_count - 1 : -1, :, None]
        covariance = covariance * factors[..., None] * factors[..., None, :]
        covariance += variance[..., None] * np.eye(len(columns))

        full_mean = obs[given_count:].copy()
        mean = mean * scaling.output_std + scaling.output_mean
        full_mean[..., columns] = wrap_angles(mean, get_angle_mask(self.spec))
        embedding = np.eye(self.spec.state_dim)[:, columns] * scaling.output_std
        return full_mean, embedding @ covariance @ embedding.T

    def _compute_extrapolation_variance(self, inputs: np.ndarray) -> np.ndarray:
        """(t, b): one logged variance once an input has left the logged range by its width."""
        low, high = self.scaling.input_low, self.scaling.input_high
        excess = np.abs(inputs - np.clip(inputs, low, high)) / (high - low + 1e-9)
        return np.minimum(np.maximum.accumulate(excess.max(-1)), MAX_EXTRAPOLATION_STD) ** 2


def _validate_rows(name: str, values: ArrayLike, width: int) -> np.ndarray:
    """`values` as finite floats (rows, width). A vector is a column if `width` is 1, else a row."""
    rows = np.array(values, float, ndmin=1)
    if rows.ndim == 1:
        rows = rows[:, None] if width == 1 else rows[None]
    if rows.shape[1:] != (width,) or not len(rows):
        raise ValueError(f"{name} must have shape (rows, {width}), got {np.shape(values)}")
    if not (is_finite := np.isfinite(rows).all(1)).all():
        raise ValueError(
            f"{name} must be finite, got {rows[~is_finite][0]} in row {is_finite.argmin()}"
        )
    return rows
