"""Observation dimensions that are functions of others, such as a tool position or a power.

Predicting their changes would accumulate error and lose the relation. So a dimension that sparse
regression finds to be a quadratic function of other features is computed from those instead.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.gp.fitting import compute_masked_mean_std
from jaxmarl_gp.gp.linalg import add_diagonal, compute_inverse_cholesky
from jaxmarl_gp.gp.semiparametric import fit_ridge
from jaxmarl_gp.models.features import FeatureMap

MIN_FEATURES, MAX_FEATURES = 3, 12  # the basis grows with the square of their number
RELEVANCE_STEPS = 10
MIN_ROWS_PER_TERM = 6
MAX_ERROR_RATIO = 0.1  # of the relation's error to that of a linear prediction of the change


class DerivedDimensions(NamedTuple):
    is_derived: Array  # (d,) bool
    quadratic_forms: Array  # (d, f + 1, f + 1) each dimension's value, in (1, features)
    residual_variance: Array  # (d,) zero unless derived

    @classmethod
    def init(cls, state_dim: int, feature_count: int) -> Self | None:
        """None if relations are not sought among so many features."""
        if not MIN_FEATURES <= feature_count <= MAX_FEATURES:
            return None
        forms = jnp.zeros((state_dim, feature_count + 1, feature_count + 1))
        return cls(jnp.zeros(state_dim, bool), forms, jnp.zeros(state_dim))

    @classmethod
    def fit(
        cls, feature_map: FeatureMap, features: Array, inputs: Array, deltas: Array, mask: Array
    ) -> Self:
        """A dimension may depend on angles, on constants, and on earlier ones that are not derived.

        Args:
            feature_map: Of the model.
            features: Those (n, f) after each step.
            inputs: The dynamics' inputs (n, k).
            deltas: The dynamics' targets (n, d).
            mask: The valid rows (n,).
        """
        (count, f), d = features.shape, deltas.shape[1]
        mean, std = compute_masked_mean_std(columns := jnp.hstack([inputs, deltas]), mask)
        inputs, changes = jnp.split(columns - mean, [inputs.shape[1]], axis=1)
        scale = jnp.where(std > 0, std, 1.0)[:-d]
        linear_variance = fit_ridge(inputs / scale, changes, mask)[1]
        is_source = feature_map.periodic[feature_map.source_index] | jnp.pad(
            std[-d:] == 0, (0, f - d)
        )

        x = jnp.column_stack([jnp.ones(count), features]) * mask[:, None]
        first, second = np.triu_indices(f + 1)
        basis = x[:, first] * x[:, second]
        norms = jnp.linalg.norm(basis, axis=0) + 1e-150
        gram = (basis / norms).T @ (basis / norms)

        def fit_dimension(dim: Array, derived: Self) -> Self:
            is_earlier = (jnp.arange(f) < dim) & ~jnp.pad(derived.is_derived, (0, f - d))
            allowed = jnp.append(True, is_source | is_earlier)
            target, is_candidate = x[:, 1 + dim], ~is_source[dim]
            weights, variance, term_count = _fit_sparse(
                basis / norms, gram, target, allowed[first] & allowed[second], mask.sum()
            )
            is_derived = is_candidate & (MIN_ROWS_PER_TERM * term_count <= mask.sum())
            # Below the second bound, a linear prediction is exact already.
            is_derived &= variance < MAX_ERROR_RATIO**2 * linear_variance[dim]
            is_derived &= linear_variance[dim] > (MAX_ERROR_RATIO * std[-d:][dim]) ** 2
            form = jnp.zeros((f + 1, f + 1)).at[first, second].set(weights / norms)
            found = is_derived, *(jnp.where(is_derived, part, 0.0) for part in (form, variance))
            return cls(*(old.at[dim].set(new) for old, new in zip(derived, found, strict=True)))

        return lax.fori_loop(0, d, fit_dimension, cls.init(d, f))

    def evaluate(self, features: Array) -> Array:
        """The derived dimensions (d,) at features (f,), and zero for the others."""
        x = jnp.append(1.0, features)
        return jnp.sum(self.quadratic_forms @ x * x, 1)


def _fit_sparse(
    basis: Array, gram: Array, target: Array, allowed: Array, row_count: Array
) -> tuple[Array, Array, Array]:
    """Sparse Bayesian regression (Tipping, 2001) on the allowed (b,) unit-norm columns (n, b).

    Returns:
        The weights (b,), the noise variance (), and the effective number () of terms.
    """
    moment, total = target @ basis, target @ target + 1e-300

    def update(_: int, carry: tuple) -> tuple:
        _, noise, _, prior_variance = carry
        prior_std = jnp.sqrt(prior_variance)
        root = compute_inverse_cholesky(add_diagonal(gram * prior_std * prior_std[:, None], noise))
        weights = prior_std * (root @ (prior_std * moment @ root))
        usage = jnp.clip(1 - noise * jnp.sum(root**2, 1), 1e-9, 1.0)
        residual = jnp.sum((target - basis @ weights) ** 2) + 1e-12 * total
        noise = residual / jnp.maximum(row_count - usage.sum(), 1.0)
        return weights, noise, usage.sum(), weights**2 / usage

    start = moment, 1e-6 * total / row_count, jnp.zeros(()), allowed * total
    return lax.fori_loop(0, RELEVANCE_STEPS, update, start)[:3]
