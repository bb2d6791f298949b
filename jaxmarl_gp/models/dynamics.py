"""GR_f (eqs. 10 and 11): for each state dimension, a linear function plus a GP for its change."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.control_flow import compute_if, make_zeros
from jaxmarl_gp.gp.fitting import compute_masked_mean_std
from jaxmarl_gp.gp.kernel import SquaredExponential
from jaxmarl_gp.gp.mean_function import MeanFunction
from jaxmarl_gp.gp.semiparametric import (
    Dataset,
    Estimate,
    ProductBasis,
    Regressor,
    SemiparametricPosterior,
    fit_ridge,
)
from jaxmarl_gp.models.duplicates import find_duplicates, map_distinct
from jaxmarl_gp.models.impacts import ImpactFilter
from jaxmarl_gp.types import wrap_angle

MAX_ANGLE_INCREMENT = 2.2  # radians per step; nearer to π, the sampling cannot follow the motion
# History is used only where it halves a relative error of at least 10%.
MIN_MARKOV_ERROR, MAX_LAGGED_ERROR_RATIO = 0.1, 0.5
IGNORED_INPUT_STD = 1e30  # standardizes any input to zero


class MultiOutputData(NamedTuple):
    x: Array  # (n, f)
    y: Array  # (n, e)
    mask: Array  # (n, e) bool


class MultiOutputPosterior(NamedTuple):
    """Independent GPs with one basis."""

    gps: SemiparametricPosterior  # stacked (e,)
    basis: ProductBasis
    mean_function: MeanFunction | None  # None for a user's kernel

    @classmethod
    def from_gps(cls, gps: SemiparametricPosterior, basis: ProductBasis) -> "MultiOutputPosterior":
        is_default = isinstance(gps.kernel, SquaredExponential)
        return cls(gps, basis, MeanFunction.from_posteriors(gps) if is_default else None)

    def predict_mean(self, x: Array) -> Array:
        """Eq. 10 (e,) at an input (f,)."""
        return (
            self.predict(x)[0]
            if self.mean_function is None
            else self.mean_function(x, self.basis(x))
        )

    def predict(self, x: Array) -> tuple[Array, Array]:
        """Eqs. 10 and 11 (e,) at an input (f,), without noise."""
        mean, variance = jax.vmap(lambda gp: gp.predict(x[None], self.basis(x)[None]))(self.gps)
        return mean[:, 0], variance[:, 0]

    def select(self, outputs: Array) -> "MultiOutputPosterior":
        gps = jax.tree.map(lambda leaf: leaf[outputs], self.gps)
        return MultiOutputPosterior(
            gps, self.basis, self.mean_function and self.mean_function.select(outputs)
        )


class OutputEstimate(NamedTuple):
    gp: Estimate
    impacts: ImpactFilter


@dataclasses.dataclass(frozen=True)
class MultiOutputRegressor:
    gp: Regressor
    basis: ProductBasis
    rejects_impacts: bool

    def init(self, output_count: int) -> OutputEstimate:
        estimate = OutputEstimate(self.gp.init(), ImpactFilter.init(self.gp.input_dim))
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * output_count), estimate)

    def search(self, data: MultiOutputData, previous: OutputEstimate) -> OutputEstimate:
        sources, signs = find_duplicates(data.y, data.mask)
        arguments, empty = (data.y.T, data.mask.T, previous), _select_first(previous)
        gp, impacts = map_distinct(
            lambda one: self._search(data.x, *one), arguments, sources, empty
        )
        coefficients, intercept = signs[:, None] * impacts.coefficients, signs * impacts.intercept
        return OutputEstimate(
            gp._replace(mean=gp.mean.at[:, -1].multiply(signs)),
            impacts._replace(coefficients=coefficients, intercept=intercept),
        )

    def condition(self, estimate: OutputEstimate, data: MultiOutputData) -> MultiOutputPosterior:
        @jax.jit  # so that it is traced once
        def condition_output(one: tuple) -> SemiparametricPosterior:
            y, mask, (gp, impacts) = one
            rows = Dataset(data.x, self.basis(data.x), y, mask & ~impacts.detect(data.x, y))
            return self.gp.condition(gp, rows)

        settings = jnp.column_stack(
            [estimate.gp.vector, estimate.gp.std, estimate.impacts.threshold]
        )
        sources, signs = find_duplicates(data.y, data.mask, (settings[:, None] == settings).all(2))
        arguments = data.y.T, data.mask.T, estimate
        empty = make_zeros(condition_output, _select_first(arguments))
        gps = map_distinct(condition_output, arguments, sources, empty)
        gps = gps._replace(prior_mean=signs * gps.prior_mean, weights=signs[:, None] * gps.weights)
        return MultiOutputPosterior.from_gps(gps, self.basis)

    def restrict_inputs(
        self, estimate: OutputEstimate, data: MultiOutputData, inputs: Array, outputs: Array
    ) -> OutputEstimate:
        """Search again for the noisy ones of some outputs (e,), with only some inputs (f,)."""

        def search_output(one: tuple) -> OutputEstimate:
            y, mask, (old, impacts), is_selected = one

            def search() -> Estimate:
                x = data.x * inputs
                new = self.gp.search(
                    Dataset(x, self.basis(x), y, mask & ~impacts.detect(data.x, y)), old
                )[0]
                is_kept = jnp.hstack([inputs, self.basis(1.0 * inputs) > 0, True])
                return new._replace(std=jnp.where(is_kept, new.std, IGNORED_INPUT_STD))

            is_noisy = old.error > MIN_MARKOV_ERROR * old.std[-1]
            return OutputEstimate(compute_if(is_selected & is_noisy, search, old), impacts)

        return lax.map(search_output, (data.y.T, data.mask.T, estimate, outputs))

    def _search(self, x: Array, y: Array, mask: Array, previous: OutputEstimate) -> OutputEstimate:
        """Search on all rows, and again for as long as more of them prove to be impacts."""
        if not self.rejects_impacts:
            return previous._replace(
                gp=self.gp.search(Dataset(x, self.basis(x), y, mask), previous.gp)[0]
            )

        def search_once(carry: tuple) -> tuple:
            impacts = carry[0].impacts
            rows = Dataset(x, self.basis(x), y, mask & ~impacts.detect(x, y))
            gp, predictions = self.gp.search(rows, previous.gp)
            impacts, repeats = impacts.tighten(x, y, mask, y - predictions)
            return OutputEstimate(gp, impacts), repeats

        start = previous._replace(impacts=ImpactFilter.fit(x, y, mask)), jnp.array(True)
        return lax.while_loop(lambda carry: carry[1], search_once, start)[0]


def _select_first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def restrict_history(
    data: MultiOutputData, step: Array, lags: Array, length: Array
) -> MultiOutputData:
    """Zero the columns whose lag (f,) exceeds `length`, and mask the rows (n,) that lack it."""
    return MultiOutputData(data.x * (lags <= length), data.y, data.mask & (step >= length)[:, None])


def search_with_history(
    regressor: MultiOutputRegressor,
    data: MultiOutputData,
    step: Array,
    lags: np.ndarray,
    previous: OutputEstimate,
) -> tuple[OutputEstimate, Array]:
    """The hyperparameters, and the number of past steps () that the data requires.

    The GPs are first fitted without history. If a linear regression on lagged inputs validates far
    better, the state is partly hidden or the action is delayed, and they are fitted again with it.

    Args:
        regressor: Of the dynamics.
        data: Rows with every lagged column.
        step: Each row's index (n,) in its episode.
        lags: Each column's lag (f,).
        previous: A warm start.
    """
    if not lags.any():
        return regressor.search(data, previous), jnp.array(0)

    def compute_linear_error(length: Array) -> Array:
        x, y, mask = restrict_history(data, step, jnp.asarray(lags), length)
        mean, std = compute_masked_mean_std(jnp.hstack([x, y]), mask[:, 0])
        x, y = jnp.split(jnp.hstack([x, y]) - mean, [len(lags)], axis=1)
        error = fit_ridge(x / jnp.where(std > 0, std, 1.0)[: len(lags)], y, mask[:, 0])[1]
        has_enough_rows = mask[:, 0].sum() >= 2 * jnp.sum(std[: len(lags)] > 0) + 4
        return jnp.where(has_enough_rows, jnp.sqrt(error) + 1e-300, jnp.inf)

    errors = lax.map(compute_linear_error, jnp.arange(1, lags.max() + 1))
    scores = jnp.log(errors).sum(1)
    shortest = jnp.argmax(scores <= scores.min() + 0.1)

    def search_once(carry: tuple) -> tuple:
        _, length, _ = carry
        estimate = regressor.search(
            restrict_history(data, step, jnp.asarray(lags), length), previous
        )
        error, std = estimate.gp.error, estimate.gp.std[:, -1]
        improves = errors[shortest] < MAX_LAGGED_ERROR_RATIO * error
        repeats = (length == 0) & ((error > MIN_MARKOV_ERROR * std) & improves & (std > 0)).any()
        return estimate, jnp.where(repeats, shortest + 1, length), repeats

    return lax.while_loop(lambda c: c[2], search_once, (previous, jnp.array(0), jnp.array(True)))[
        :2
    ]


def unwrap_angle_deltas(
    deltas: Array, x: Array, valid: Array, periodic: Array
) -> tuple[Array, Array]:
    """Restore changes (n, d) of more than half a revolution, by a linear fit to the small ones.

    Returns:
        The changes, and the rows (n,) whose angles move slowly enough to learn from.
    """
    mean, std = compute_masked_mean_std(x, valid)
    x = jnp.column_stack([(x - mean) / jnp.where(std > 0, std, 1.0), valid])
    small = valid & ~(periodic & (jnp.abs(deltas) > 2.0)).any(1)
    # Whole revolutions can pass for small changes too, so use only rows near the first state.
    distance = jnp.linalg.norm((x - x[valid.argmax()])[:, : len(periodic)] * ~periodic, axis=1)
    reliable = small & (distance <= distance.mean(where=small))
    estimate = x @ fit_ridge(x, deltas, reliable, ridge=1e-3)[0]
    ambiguous = periodic & ~reliable[:, None] & (small != valid).any()
    deltas = jnp.where(ambiguous, estimate + wrap_angle(deltas - estimate), deltas)
    slow = valid & (jnp.abs(deltas * periodic).max(1) <= MAX_ANGLE_INCREMENT)
    return deltas, jnp.where(4 * slow.sum() >= valid.sum(), slow, valid)
