"""Detecting structure that a GP has absorbed as noise, from the correlation of its residuals."""

import chex
import jax.numpy as jnp
from jax import Array, lax

MIN_Z_SCORE = 3.0
NEIGHBOR_DISTANCES_PER_LENGTHSCALE = 3.0


def detect_short_lengthscale(x: Array, residuals: Array, mask: Array) -> tuple[Array, Array]:
    """Test whether nearest neighbors have correlated residuals, along each input and in all.

    Args:
        x: Standardized inputs (n, d).
        residuals: Targets minus the posterior mean (n,), in any scale, and zero where masked.
        mask: Valid rows (n,).

    Returns:
        Whether the strongest correlation is significant, and lengthscales (d,) that resolve it,
        which are infinite for the inputs that take no part in it.
    """
    chex.assert_shape([residuals, mask], x.shape[:1])

    def test_inputs(selected: Array) -> tuple[Array, Array]:
        gaps = sum((column[:, None] - column) ** 2 for column in (x * selected).T)
        gaps = jnp.where(mask & (gaps > 0), gaps, jnp.inf)
        neighbor, distance = gaps.argmin(1), jnp.sqrt(gaps.min(1))
        valid = mask & jnp.isfinite(distance)
        products = jnp.where(valid, residuals * residuals[neighbor], 0.0)
        # Mutual neighbors contribute the same product twice.
        multiplicity = 1 + (neighbor[neighbor] == jnp.arange(len(x)))
        z_score = products.sum() / jnp.sqrt(multiplicity @ products**2)
        lengthscale = NEIGHBOR_DISTANCES_PER_LENGTHSCALE * distance.mean(where=valid)
        return jnp.nan_to_num(z_score), jnp.where(selected, lengthscale, jnp.inf)

    dim = x.shape[1]
    subsets = jnp.vstack([jnp.eye(dim, dtype=bool), jnp.ones(dim, bool)])
    z_scores, lengthscales = lax.map(test_inputs, subsets)
    return z_scores.max() > MIN_Z_SCORE, lengthscales[z_scores.argmax()]
