"""Impacts: the few rows in which a joint hits its limit, a speed is clipped, or bodies collide.

No smooth model can represent them, and fitting them costs its accuracy everywhere else. They are
told from smooth nonlinearity by two tests: a robust linear fit misses them by far more than it
misses other rows, and so does the GP that is fitted to them.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.fitting import compute_masked_mean_std
from jaxmarl_gp.gp.linalg import add_diagonal, compute_inverse_cholesky

REWEIGHTING_STEPS = 14
L1_WEIGHT = 1e-6
MIN_RESIDUAL_RATIO = 20.0  # of an impact's residual to the geometric mean of all
MIN_RELATIVE_RESIDUAL = 0.02  # of the targets' standard deviation
MAX_EXACT_ERROR = 3e-3  # likewise
MIN_SPOILED_RATIO = 4.0  # of the GP's squared errors to the linear ones, on ordinary rows
THRESHOLD_RATIO = 0.1  # of a threshold to the largest residual that the previous one kept
MAX_FRACTION = 0.2  # of the rows; anything more frequent is behavior
MIN_UNEXPLAINED_FRACTION = 0.1  # of the impacts' squared residuals, by the GP


class ImpactFilter(NamedTuple):
    """Of one output. A row is an impact if its linear residual exceeds the threshold."""

    coefficients: Array  # (f,)
    intercept: Array  # ()
    threshold: Array  # () infinite while no row is an impact

    @classmethod
    def init(cls, input_dim: int) -> Self:
        return cls(jnp.zeros(input_dim), jnp.zeros(()), jnp.array(jnp.inf))

    @classmethod
    def fit(cls, x: Array, y: Array, mask: Array) -> Self:
        """Regress y (n,) on x (n, f) with Geman-McClure weights. The filter rejects nothing yet."""
        mean, std = compute_masked_mean_std(x, mask)
        scale = jnp.where(std > 0, std, 1.0)
        design = jnp.column_stack([(x - mean) / scale, jnp.ones(len(x))]).T

        def reweight(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            weighted = design * carry[1]
            root = compute_inverse_cholesky(add_diagonal(weighted @ design.T, 1e-11 * mask.sum()))
            solution = root @ (weighted @ y @ root)
            residuals = jnp.abs(y - solution @ design)
            weights = 1 / (1 + (residuals / (2 * _get_scale(residuals, mask))) ** 2) ** 2
            # The L1 loss keeps the rows that alone determine a weight, as of one discrete action.
            floor = jnp.minimum(L1_WEIGHT * y.std(where=mask) / (residuals + 1e-150), 1.0)
            return solution, mask * jnp.maximum(weights, floor)

        start = jnp.zeros(len(design)), 1.0 * mask
        solution = lax.fori_loop(0, REWEIGHTING_STEPS, reweight, start)[0]
        coefficients = solution[:-1] / scale
        return cls(coefficients, solution[-1] - coefficients @ mean, jnp.array(jnp.inf))

    def predict(self, x: Array) -> Array:
        return x @ self.coefficients + self.intercept

    def detect(self, x: Array, y: Array) -> Array:
        """Which rows (n,) are impacts."""
        return jnp.abs(y - self.predict(x)) > self.threshold

    def tighten(self, x: Array, y: Array, mask: Array, errors: Array) -> tuple[Self, Array]:
        """Lower the threshold if the rows just below it are impacts too.

        Args:
            x: Inputs (n, f).
            y: Targets (n,).
            mask: The valid rows (n,), impacts included.
            errors: The leave-one-out errors (n,) of a GP of the rows that this filter keeps.

        Returns:
            The filter, and whether () it rejects more rows.
        """
        residuals = jnp.abs(y - self.predict(x))
        kept = mask & (residuals <= self.threshold)
        largest = residuals.max(where=kept, initial=0.0)
        threshold = jnp.maximum(THRESHOLD_RATIO * largest, compute_min_residual(residuals, y, mask))
        suspect = kept & (residuals > threshold)
        unexplained = jnp.sum(errors**2, where=suspect)
        rejects = unexplained > MIN_UNEXPLAINED_FRACTION * jnp.sum(residuals**2, where=suspect)
        rejects &= 2 * unexplained > jnp.sum(errors**2, where=kept)
        fraction = jnp.mean(residuals > threshold, where=mask)
        rejects &= fraction <= MAX_FRACTION
        # The rows of a lasting contact predict each other, but spoil the GP for all other rows.
        own, linear = (jnp.mean(e**2, where=kept & ~suspect) for e in (errors, residuals))
        is_spoiled = own > jnp.maximum(
            MIN_SPOILED_RATIO * linear, MAX_EXACT_ERROR**2 * y.var(where=mask)
        )
        rejects |= is_spoiled & suspect.any() & (fraction <= 2 * MAX_FRACTION)
        # If no row is suspect, later ones that would be are held out until the next search.
        is_lowered = rejects | ~suspect.any()
        return self._replace(threshold=jnp.where(is_lowered, threshold, self.threshold)), rejects


def compute_min_residual(residuals: Array, y: Array, mask: Array) -> Array:
    """The size () below which absolute residuals (n,) of targets (n,) are ordinary."""
    relative = MIN_RELATIVE_RESIDUAL * y.std(where=mask)
    return jnp.maximum(MIN_RESIDUAL_RATIO * _get_scale(residuals, mask), relative)


def _get_scale(residuals: Array, mask: Array) -> Array:
    """The geometric mean () of absolute residuals (n,), which is robust and needs no sort."""
    return jnp.exp(jnp.mean(jnp.log(residuals + 1e-150), where=mask))
