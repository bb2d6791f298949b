"""The few state dimensions over which values are represented, and the metric on them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.gp.moments import expected_kernel
from jaxmarl_gp.planning.task_statistics import TaskStatistics

MAX_ANGLE_LENGTHSCALE = 0.7  # a longer kernel would reach around the circle


class StateSubspace(NamedTuple):
    """A *point* (r,) holds the most relevant dimensions of a planning state (z,)."""

    dims: Array  # (r,) most relevant first
    periodic: Array  # (r,)
    low: Array  # (r,) a box around the visited points
    high: Array  # (r,)
    lengthscales: Array  # (r,) infinite for a dimension that is not in use
    mean_state: Array  # (z,) stands in for the other dimensions

    def project(self, state: Array) -> Array:
        return state[..., self.dims]

    def embed(self, points: Array) -> Array:
        """States (..., z) from points (..., r)."""
        selection = self.dims == jnp.arange(len(self.mean_state))[:, None]
        selection &= jnp.isfinite(self.lengthscales)
        return jnp.where(
            selection.any(1), (points[..., None, :] * selection).sum(-1), self.mean_state
        )

    def evaluate_kernel(
        self, points: Array, centers: Array, variance: Array | float = 0.0
    ) -> Array:
        """The expected kernel (p, m) between Gaussian points (p, r) and centers (m, r)."""
        variance = jnp.broadcast_to(variance, points.shape)
        return expected_kernel(points, variance, centers, self.lengthscales, self.periodic)


def build_subspace(
    statistics: TaskStatistics,
    periodic: Array,
    max_dims: int,
    sample_count: int,
    margin: Array | float,
    smoothness: Array | float,
) -> StateSubspace:
    """At most `max_dims` dimensions, with length scales tied to the spacing of the samples.

    The box extends beyond the visited states by `margin` times their range.
    """
    dims = jnp.argsort(-statistics.relevance)[:max_dims]
    used, periodic = statistics.relevance[dims] > 0, periodic[dims]
    low, high = statistics.low[dims], statistics.high[dims]
    # An angle can turn either way. Only a sparse reward needs all samples where the data is.
    is_mirrored = (used & periodic).any() & ~statistics.is_sparse & (low * high <= 0)
    low, high = jnp.where(
        is_mirrored, jnp.maximum(-low, high) * jnp.array([[-1], [1]]), jnp.stack([low, high])
    )
    extension = jnp.where(high > low, margin * (high - low), 1.0)
    low = jnp.where(periodic, -jnp.pi, low - extension)
    high = jnp.where(periodic, jnp.pi, high + extension)
    scales = smoothness * (high - low) / sample_count ** (1 / jnp.maximum(used.sum(), 1))
    scales = jnp.where(periodic, jnp.minimum(scales, MAX_ANGLE_LENGTHSCALE), scales)
    return StateSubspace(
        dims, periodic, low, high, jnp.where(used, scales, jnp.inf), statistics.mean
    )
