"""The model of the team reward: quadratic and distance terms, plus a GP for the remainder."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jax import Array, lax

from jaxmarl_gp.control_flow import make_zeros
from jaxmarl_gp.gp.fitting import FitSettings, compute_masked_mean_std
from jaxmarl_gp.gp.mean_function import MeanFunction
from jaxmarl_gp.gp.semiparametric import (
    BLOCK_ROWS,
    MAX_RESTART_ROWS,
    Dataset,
    Estimate,
    Regressor,
    SemiparametricPosterior,
)
from jaxmarl_gp.models.features import get_feature_count
from jaxmarl_gp.models.reward_transform import RewardTransform
from jaxmarl_gp.types import Spec

KERNEL_TERMS = 2  # rewards are often sums of parts that each depend on few dimensions
MAX_CROSS_TERM_INPUTS = 20  # beyond it the basis has no products of different inputs
MAX_ANGLE_TERM_FEATURES = 6
NORM_WIDTHS = (2, 3)  # adjacent columns that may be a vector
SOFT_MIN_WIDTH = 0.3  # of a column's standard deviation
DISTANCE_SMOOTHING = 0.02  # of a column's standard deviation; keeps a norm differentiable at zero


class RewardData(NamedTuple):
    features: Array  # (n, f) of the state before the step
    next_features: Array  # (n, f) after it
    extra: Array  # (n, k) the other inputs: actions and the regime
    reward: Array  # (n,)
    mask: Array  # (n,) bool


class RewardEstimate(NamedTuple):
    uses_next_state: Array  # () bool
    transform: RewardTransform
    is_sine: Array  # (f,) bool: which features are sines or cosines
    input_mean: Array  # (f + k,)
    input_std: Array  # (f + k,)
    gp: Estimate


class RewardPosterior(NamedTuple):
    gp: SemiparametricPosterior
    mean_function: MeanFunction


@dataclasses.dataclass(frozen=True)
class RewardRegressor:
    """From state features (f,) and extra inputs (k,) to the reward.

    The basis has each input, its square, the products of inputs, and the Euclidean norms of
    adjacent observation columns. Where the observation concatenates one block per agent, it also
    has each norm's minimum over the agents, which is invariant to their order. With few
    features, it has each angle's squared distance from every multiple of a right angle.
    """

    spec: Spec
    input_dim: int  # f + k
    inducing_count: int
    settings: FitSettings
    allows_transform: bool

    def init(self) -> RewardEstimate:
        no, one, ones = jnp.array(False), jnp.ones(()), jnp.ones(self.input_dim)
        transform, is_sine = (
            RewardTransform(no, one, one, one),
            jnp.zeros(get_feature_count(self.spec), bool),
        )
        return RewardEstimate(no, transform, is_sine, ones, ones, self._gp.init())

    def search(self, data: RewardData, previous: RewardEstimate, is_sine: Array) -> RewardEstimate:
        """Fit to the state before and after the step, and keep the higher marginal likelihood.

        With a logarithmic transform, a third fit adds the censored rows. The logarithm suits no
        sum of terms, so a fourth fit on the linear scale replaces it if it validates better.
        """
        transform = RewardTransform.from_rewards(data.reward, data.mask, self.allows_transform)

        def fit_candidate(carry: tuple) -> tuple:
            index, best, predictions, best_error = carry
            estimate = best._replace(
                uses_next_state=jnp.where(index < 2, index == 1, best.uses_next_state),
                transform=transform._replace(active=transform.active & (index < 3)),
            )
            mean, std = compute_masked_mean_std(self._get_inputs(estimate, data), data.mask)
            estimate = estimate._replace(input_mean=mean, input_std=jnp.where(std > 0, std, 1.0))
            rows = self._impute(self._build_dataset(estimate, data), data, predictions, index == 2)
            is_comparable = previous.transform.active == estimate.transform.active
            start = optax.tree.where(is_comparable, previous.gp, self._gp.init())
            gp, predictions = self._gp.search(
                rows, start if len(rows.y) > MAX_RESTART_ROWS else None, index == 3
            )
            # The slope of the inverse transform converts the error to the units of the reward.
            slope = jnp.where(estimate.transform.active, data.reward - transform.floor, 1.0)
            error = gp.error * jnp.sqrt(jnp.mean(slope**2, where=data.mask))
            more_likely = gp.log_likelihood > best.gp.log_likelihood
            is_better = jnp.array([True, more_likely, True, 2 * error < best_error])[index]
            candidate = estimate._replace(gp=gp), predictions, error
            return index + 1, *optax.tree.where(is_better, candidate, carry[1:])

        def has_candidates(carry: tuple) -> Array:
            is_inexact = carry[3] > 0.01 * data.reward.std(where=data.mask)
            return carry[0] < 2 + transform.active * (1 + is_inexact)

        start = jnp.array(0), self.init()._replace(is_sine=is_sine), data.reward, jnp.zeros(())
        return lax.while_loop(has_candidates, fit_candidate, start)[1]

    def condition(self, estimate: RewardEstimate, data: RewardData) -> RewardPosterior:
        """Condition on the uncensored rows, and then on all, with the censored ones imputed."""
        rows = self._build_dataset(estimate, data)

        def condition_once(index: Array, gp: SemiparametricPosterior) -> SemiparametricPosterior:
            mean = _get_mean_function(gp)
            predictions = lax.map(lambda row: mean(*row)[0], rows[:2], batch_size=BLOCK_ROWS)
            imputed = self._impute(rows, data, predictions, index == 1)
            return self._gp.condition(estimate.gp, imputed)

        start = make_zeros(self._gp.condition, estimate.gp, rows)
        gp = lax.fori_loop(0, 1 + estimate.transform.active, condition_once, start)
        return RewardPosterior(gp, _get_mean_function(gp))

    def predict_mean(self, estimate: RewardEstimate, posterior: RewardPosterior, x: Array) -> Array:
        """The reward () at an input (f + k,)."""
        return estimate.transform.inverse(posterior.mean_function(x, self._expand(estimate, x))[0])

    def predict_std(self, estimate: RewardEstimate, posterior: RewardPosterior, x: Array) -> Array:
        """The increase () of that reward by one posterior standard deviation."""
        (mean,), (variance,) = posterior.gp.predict(x[None], self._expand(estimate, x)[None])
        inverse = estimate.transform.inverse
        return inverse(mean + jnp.sqrt(variance)) - inverse(mean)

    @staticmethod
    def _get_inputs(estimate: RewardEstimate, data: RewardData) -> Array:
        features = jnp.where(estimate.uses_next_state, data.next_features, data.features)
        return jnp.hstack([features, data.extra])

    def _build_dataset(self, estimate: RewardEstimate, data: RewardData) -> Dataset:
        """The rows, with the censored ones masked."""
        x, transform = self._get_inputs(estimate, data), estimate.transform
        basis = jax.vmap(self._expand, (None, 0))(estimate, x)
        mask = data.mask & ~transform.is_censored(data.reward)
        return Dataset(x, basis, transform.forward(data.reward), mask)

    @staticmethod
    def _impute(rows: Dataset, data: RewardData, predictions: Array, enabled: Array) -> Dataset:
        """Unmask the censored rows, with the lower of their bound and prediction as targets."""
        imputed = enabled & data.mask & ~rows.mask
        y = jnp.where(imputed, jnp.minimum(rows.y, predictions), rows.y)
        return rows._replace(y=y, mask=rows.mask | imputed)

    def _expand(self, estimate: RewardEstimate, x: Array) -> Array:
        """The basis values (b,) at an input (f + k,)."""
        z, d = (x - estimate.input_mean) / estimate.input_std, self.spec.state_dim
        # Products with constant matrices compile and differentiate faster than slices do.
        first, second = self._product_factors
        squares = x[:d] ** 2 + (DISTANCE_SMOOTHING * estimate.input_std[:d]) ** 2
        basis = [z, (first @ z) * (second @ z), _compute_norms(self._norm_columns @ squares)]
        if self._block_size:
            blocks = squares.reshape(-1, self._block_size)
            widths = SOFT_MIN_WIDTH * estimate.input_std[1 : self._block_size]
            basis.append(_select_nearest(_compute_norms(blocks[:, 1:] + blocks[:, :-1]), widths))
        if count := self._angle_term_count // 2:
            # Just inside ±1, the derivatives of the arc cosine are finite.
            sines = (1 - 1e-9) * jnp.where(estimate.is_sine, x[:count], 0.0)
            basis.append(jnp.arccos(jnp.append(sines, -sines)) ** 2 * jnp.tile(estimate.is_sine, 2))
        return jnp.concatenate(basis)

    @property
    def _angle_term_count(self) -> int:
        count = get_feature_count(self.spec)
        return 2 * count if 1 < count <= MAX_ANGLE_TERM_FEATURES else 0

    @property
    def _product_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """One-hot rows (p, f + k) of each product's two inputs. The squares come first."""
        eye = np.eye(self.input_dim)
        pairs = np.triu_indices(self.input_dim * (self.input_dim <= MAX_CROSS_TERM_INPUTS), 1)
        return np.vstack([eye, eye[pairs[0]]]), np.vstack([eye, eye[pairs[1]]])

    @property
    def _norm_columns(self) -> np.ndarray:
        """Each norm's observation columns, as indicator rows (norms, state_dim)."""
        d = self.spec.state_dim
        return np.vstack(
            [
                np.tri(d, k=w - 1)[: max(d - w + 1, 0)] * np.tri(d).T[: max(d - w + 1, 0)]
                for w in NORM_WIDTHS
            ]
        )

    @property
    def _block_size(self) -> int:
        """The length of each agent's part of the observation, or 0 if it has no such parts."""
        size, remainder = divmod(self.spec.state_dim, self.spec.agent_count)
        return size if self.spec.agent_count > 1 and size > 1 and not remainder else 0

    @functools.cached_property
    def _gp(self) -> Regressor:
        """Each product's prior variance is the product of one factor for each of its inputs."""
        f, (first, second) = self.input_dim, self._product_factors
        others = np.eye(
            len(self._norm_columns) + max(self._block_size - 1, 0) + self._angle_term_count
        )
        tying = scipy.linalg.block_diag(np.eye(2 * f), (first + second)[f:], others)
        tying = tying[:, tying.any(0)]
        settings = dataclasses.replace(self.settings, terms=KERNEL_TERMS)
        return Regressor(self.input_dim, tying, self.inducing_count, settings)


def _compute_norms(squares: Array) -> Array:
    """Square roots, with the curvature of the quadratic that touches each norm from above.

    A norm has no curvature toward its origin, so Newton steps on it would overshoot.
    """
    norms = jnp.sqrt(lax.stop_gradient(squares))
    return (squares / norms + norms) / 2


def _select_nearest(distances: Array, widths: Array) -> Array:
    """The minimum (k,) over the agents (agents, k), with the derivatives of a soft minimum.

    Otherwise an agent that is nearest to nothing would give a planner no direction to search in.
    """
    soft = jnp.sum(lax.stop_gradient(jax.nn.softmax(-distances / widths, axis=0)) * distances, 0)
    return soft + lax.stop_gradient(distances.min(0) - soft)


def _get_mean_function(gp: SemiparametricPosterior) -> MeanFunction:
    return MeanFunction.from_posteriors(jax.tree.map(lambda leaf: leaf[None], gp))
