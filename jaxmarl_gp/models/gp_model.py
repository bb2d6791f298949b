"""Predictions of the fitted GP world model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import decode_action
from jaxmarl_gp.gp.moments import Moments, match_semiparametric_moments, match_sine_moments
from jaxmarl_gp.model_protocols import FittedModel, History, Prediction
from jaxmarl_gp.models.derived import DerivedDimensions
from jaxmarl_gp.models.dynamics import MultiOutputPosterior, OutputEstimate
from jaxmarl_gp.models.features import FeatureMap
from jaxmarl_gp.models.layout import Layout
from jaxmarl_gp.models.reward import RewardEstimate, RewardPosterior, RewardRegressor
from jaxmarl_gp.models.reward_filter import compute_individual_reward
from jaxmarl_gp.models.stops import Stops
from jaxmarl_gp.models.termination import TerminationModel
from jaxmarl_gp.protocols import static
from jaxmarl_gp.types import Spec

# prior_mean(obs, action) -> next_obs for one transition, traceable by JAX
PriorMean = Callable[[Array, Array], Array]


class Estimates(NamedTuple):
    """The results of the hyperparameter search."""

    row_count: Array  # () the rows that it had
    feature_map: FeatureMap
    history_length: Array  # ()
    midpoint_map: Array  # (d, d) from a state to that whose features are the dynamics' inputs
    derived: DerivedDimensions | None
    stops: Stops
    dynamics: OutputEstimate  # stacked (d,)
    reward: RewardEstimate | None  # None if the reward function is given
    companions: OutputEstimate | None  # stacked; None unless their actions are observed


class Posteriors(NamedTuple):
    """All that follows from the estimates and the data, and so is not stored."""

    dynamics: MultiOutputPosterior
    output_dims: Array  # (e,) the state dimension that each GP predicts
    reward: RewardPosterior | None
    companions: MultiOutputPosterior | None
    termination: TerminationModel | None  # None if episodes cannot terminate
    clearances: Array | None  # (2, d) that plans keep from the stops


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GPModel(FittedModel):
    """GPs of the dynamics, the reward, terminations and the companions' policies."""

    layout: Layout = static(None)
    reward_regressor: RewardRegressor | None = static(None)
    prior_mean: PriorMean | None = static(None)
    setpoints: tuple[int, ...] = static(())  # dimensions that the dynamics ignore
    row_count: Array  # () the rows that it is conditioned on
    change_rows: Array  # (k,) the first row after each detected change, or 0
    companion_first_rows: Array  # (companions,) the first row of each one's current policy
    estimates: Estimates
    posteriors: Any  # `Posteriors`, or None in storage

    @property
    def spec(self) -> Spec:  # type: ignore[override]
        return self.layout.spec

    @property
    def feature_map(self) -> FeatureMap:
        return self.estimates.feature_map

    @property
    def periodic(self) -> Array:
        return jnp.pad(self.feature_map.periodic, (0, self.max_history * self.layout.lag_dim))

    @property
    def max_history(self) -> int:
        return self.layout.max_history

    @property
    def history_length(self) -> Array:
        return self.estimates.history_length

    @property
    def has_new_estimates(self) -> Array:
        """Whether () the last update searched for hyperparameters."""
        return self.estimates.row_count == self.row_count

    def encode(self, history: History) -> Array:
        states = self.feature_map.to_state(history.obs)
        deltas = self.feature_map.wrap(states[:-1] - states[1:])[:, self.layout.controlled]
        return jnp.append(states[0], jnp.hstack([deltas, history.action]))

    def decode(self, state: Array) -> Array:
        return self.feature_map.to_observation(state[: self.spec.state_dim])

    def decode_moments(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        feature_map, d = self.feature_map, self.spec.state_dim
        phase = feature_map.get_sine_features()[1][:d]
        moments = match_sine_moments(
            mean, covariance, feature_map.source_index[:d], feature_map.paired, phase
        )
        return jnp.where(feature_map.paired, moments.mean, self.decode(mean)), moments.covariance

    def predict_mean(self, state: Array, action: Array) -> Array:
        x = self._build_input(state, self._build_extra(action, self._predict_companions(state)))
        return self._advance(state, action, self.posteriors.dynamics.predict_mean(x))

    def predict(self, state: Array, action: Array) -> Prediction:
        """The variance of the companions' actions passes through the linearized dynamics."""
        dynamics, companions = self.posteriors.dynamics, self._predict_companions(state)

        def build_input(companions: Array) -> Array:
            return self._build_input(state, self._build_extra(action, companions))

        delta, variance = dynamics.predict(build_input(companions))
        noise = dynamics.gps.noise_variance
        if len(companions):
            gain = jax.jacfwd(lambda c: dynamics.predict_mean(build_input(c)))(companions) ** 2
            variance += gain @ self.predict_companions(state)[1]
            noise += gain @ self.posteriors.companions.gps.noise_variance
        variance, noise = self._scatter(variance), self._scatter(noise)
        if derived := self.estimates.derived:
            noise += derived.residual_variance
        variance, noise = (jnp.pad(v, (0, len(state) - len(v))) for v in (variance, noise))
        return Prediction(self._advance(state, action, delta), variance, noise)

    def predict_companions(self, state: Array) -> tuple[Array, Array]:
        """The mean and epistemic variance (c,) of the companions' action features."""
        return self.posteriors.companions.predict(self.get_features(state))

    def predict_reward(self, state: Array, action: Array, next_state: Array) -> Array:
        """The individual reward of eq. 2.

        Companions' actions that are not observed are noise, so regression takes the expectation.
        Observed ones are inputs, and eq. 12 averages over sigma points of their learned policies.
        """
        assert self.reward_regressor and self.estimates.reward
        regressor, estimate = self.reward_regressor, self.estimates.reward
        mean = self._predict_companions(state)

        def predict_team_reward(companions: Array) -> Array:
            x = self._build_reward_input(state, action, next_state, companions)
            return regressor.predict_mean(estimate, self.posteriors.reward, x)

        if not len(mean) or self.spec.discrete:  # the mean of one-hot features is a distribution
            return predict_team_reward(mean)
        offsets = jnp.diag(jnp.sqrt(len(mean) * self.posteriors.companions.gps.noise_variance))
        team_rewards = jax.vmap(predict_team_reward)(mean + jnp.vstack([offsets, -offsets]))
        return compute_individual_reward(team_rewards)

    def predict_reward_std(self, state: Array, action: Array, next_state: Array) -> Array:
        if self.reward_regressor is None or self.estimates.reward is None:
            return jnp.zeros(())
        x = self._build_reward_input(state, action, next_state, self._predict_companions(state))
        return self.reward_regressor.predict_std(self.estimates.reward, self.posteriors.reward, x)

    def predict_termination(self, next_state: Array) -> tuple[Array, Array]:
        if self.posteriors.termination is None:
            return super().predict_termination(next_state)
        return self.posteriors.termination.predict(self.get_features(next_state))

    def compute_intrusion(self, state: Array) -> Array:
        if (clearances := self.posteriors.clearances) is None:
            return super().compute_intrusion(state)
        return self.estimates.stops.compute_intrusion(state[: self.spec.state_dim], clearances)

    def propagate(self, mean: Array, covariance: Array, action: Array) -> tuple[Array, Array]:
        """Moment matching: the sines, and then each set of GPs, get their exact moments."""
        dynamics = self.posteriors.dynamics
        if dynamics.mean_function is None or self.prior_mean is not None:
            return super().propagate(mean, covariance, action)
        x, x_covariance, slope = self._match_input_moments(mean, covariance, action)
        mask = self._input_mask
        delta = match_semiparametric_moments(
            dynamics.gps, dynamics.basis, x * mask, x_covariance * mask * mask[:, None]
        )
        cross = covariance @ (slope * mask) @ delta.slope
        noisy = delta.covariance + jnp.diag(dynamics.gps.noise_variance)
        joint = jnp.block([[covariance, cross], [cross.T, noisy]])
        jacobian = jnp.hstack(jax.jacfwd(self._advance, (0, 2))(mean, action, delta.mean))
        return self._advance(mean, action, delta.mean), jacobian @ joint @ jacobian.T

    def select_outputs(self, dims: Array) -> Self:
        dynamics = self.posteriors.dynamics.select(jnp.minimum(dims, self.spec.state_dim - 1))
        posteriors = self.posteriors._replace(dynamics=dynamics, output_dims=dims)
        return dataclasses.replace(self, posteriors=posteriors)

    def get_features(self, state: Array) -> Array:
        """The features (..., f) of the newest observation in planning states (..., z)."""
        return self.feature_map.to_features(state[..., : self.spec.state_dim])

    def predict_prior_delta(self, state: Array, action: Array) -> Array:
        """The change of state (d,) by the user's physics, to which the GPs add a correction."""
        if self.prior_mean is None:
            return jnp.zeros(self.spec.state_dim)
        next_obs = jnp.asarray(
            self.prior_mean(self.decode(state), decode_action(self.spec, action))
        )
        return self.feature_map.wrap(self.feature_map.to_state(next_obs) - state[: len(next_obs)])

    def _match_input_moments(self, mean: Array, covariance: Array, action: Array) -> Moments:
        """Those of the dynamics' input, at a Gaussian planning state."""
        source, z, d = self.feature_map.source_index, len(mean), self.spec.state_dim
        f, extra = len(source), self._build_extra(action, self._predict_companions(mean))
        # The first f values are the features before the step, which the companions act on.
        rows = (
            jnp.eye(z)[source],
            jnp.pad(self.estimates.midpoint_map, ((0, 0), (0, z - d)))[source],
        )
        matrix = jnp.vstack([*rows, jnp.eye(z)[d:], jnp.zeros((len(extra), z))])
        is_sine, phase = (
            jnp.pad(jnp.tile(a, 2), (0, len(matrix) - 2 * f))
            for a in self.feature_map.get_sine_features()
        )
        arguments = (matrix @ mean).at[-len(extra) :].set(extra), matrix @ covariance @ matrix.T
        x, joint, slope = match_sine_moments(*arguments, jnp.arange(len(matrix)), is_sine, phase)
        slope = matrix.T @ slope
        if companions := self.posteriors.companions:
            policy = match_semiparametric_moments(
                companions.gps, companions.basis, x[:f], joint[:f, :f]
            )
            columns, cross = slice(-1 - len(policy.mean), -1), joint[:, :f] @ policy.slope
            own = policy.covariance + jnp.diag(companions.gps.noise_variance)
            joint = (
                joint.at[:, columns]
                .set(cross)
                .at[columns]
                .set(cross.T)
                .at[columns, columns]
                .set(own)
            )
            x = x.at[columns].set(policy.mean)
            slope = slope.at[:, columns].set(slope[:, :f] @ policy.slope)
        return Moments(x[f:], joint[f:, f:], slope[:, f:])

    @property
    def _input_mask(self) -> Array:
        lags = self.layout.input_lags
        mask = (self.history_length >= lags) & ~np.isin(np.arange(len(lags)), self.setpoints)
        if derived := self.estimates.derived:
            mask &= ~jnp.pad(derived.is_derived, (0, len(lags) - self.spec.state_dim))
        return mask

    def _predict_companions(self, state: Array) -> Array:
        if self.posteriors.companions is None:
            return jnp.zeros(0)
        return self.posteriors.companions.predict_mean(self.get_features(state))

    @staticmethod
    def _build_extra(action: Array, companions: Array) -> Array:
        return jnp.hstack([action, companions, 0.0])

    def _build_input(self, state: Array, extra: Array) -> Array:
        current, lags = jnp.split(state, [self.spec.state_dim])
        x = jnp.hstack([self.get_features(self.estimates.midpoint_map @ current), lags, extra])
        return x * self._input_mask

    def _build_reward_input(
        self, state: Array, action: Array, next_state: Array, companions: Array
    ) -> Array:
        assert self.estimates.reward
        state = jnp.where(self.estimates.reward.uses_next_state, next_state, state)
        return jnp.append(self.get_features(state), self._build_extra(action, companions))

    def _scatter(self, values: Array) -> Array:
        """The GPs' outputs (e,) by state dimension (d,), with zero for exogenous dimensions."""
        dims = np.arange(self.spec.state_dim)
        selection = (self.posteriors.output_dims == dims[:, None]) & np.isin(
            dims, self.layout.controlled
        )[:, None]
        return selection.astype(values.dtype) @ values

    def _advance(self, state: Array, action: Array, outputs: Array) -> Array:
        """The next planning state, given the GPs' outputs (e,)."""
        d = self.spec.state_dim
        delta = self._scatter(outputs) + self.predict_prior_delta(state, action)
        delta = self.estimates.stops.clip(state[:d], delta)
        if derived := self.estimates.derived:
            computed = derived.evaluate(self.get_features(state[:d] + delta))
            delta = jnp.where(derived.is_derived, computed - state[:d], delta)
        lags = jnp.hstack([delta[self.layout.controlled], action, state[d:]])
        return jnp.append(state[:d] + delta, lags[: len(state) - d])
