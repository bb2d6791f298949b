"""Partition a grid of states into regions that each weight the members (Wang and Han 2008).

Throughout, `errors` (*grid, members) holds each member's squared errors summed over a cell's
samples, and `counts` (*grid,) holds the number of those samples.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

# A member with no weight in the parent region can still get the largest weight in a child.
MIN_INHERITED_WEIGHT = 1e-3


class Partition(NamedTuple):
    """Regions and their weights. Rows of `weights` that no cell is labeled with are unused."""

    labels: Array  # (*grid,) int: each cell's region
    weights: Array  # (regions, members), each row summing to 1

    @property
    def cell_weights(self) -> Array:
        """The members' weights (*grid, members) at each cell."""
        return self.weights[self.labels]

    @property
    def region_count(self) -> Array:
        """The number of regions in use."""
        return jnp.zeros(len(self.weights), int).at[self.labels].set(1).sum()


class Split(NamedTuple):
    """A split of one region into the cells up to `threshold` along an axis, and those above."""

    gain: Array  # () the decrease of eq. 4; −inf if no region can be split
    region: Array  # () int
    axis: Array  # () int
    threshold: Array  # () int
    weights: Array  # (2, members) of the lower and the upper side


def init_partition(grid: tuple[int, ...], max_regions: int, members: int) -> Partition:
    """One region with equal weights."""
    return Partition(jnp.zeros(grid, int), jnp.ones((max_regions, members)) / members)


def compute_total_error(partition: Partition, errors: Array) -> Array:
    """Eq. 4: the sum () of the members' errors, weighted region by region."""
    chex.assert_equal_shape([partition.cell_weights, errors])
    return jnp.sum(partition.cell_weights * errors)


def update_weights(weights: Array, errors: Array, counts: Array, rate: float) -> Array:
    """Eq. 2 on the simplex: gradient descent on the mean error, from the weights (..., members).

    Steps are taken on the log weights. The error is linear in the weights, so its gradient is
    constant, and any number of steps equals one step of their total size `rate`.
    """
    chex.assert_shape(errors, (*counts.shape, weights.shape[-1]))
    gradient = errors / jnp.maximum(counts, 1)[..., None]
    return jax.nn.softmax(jnp.log(jnp.maximum(weights, MIN_INHERITED_WEIGHT)) - rate * gradient)


def refit_weights(partition: Partition, errors: Array, counts: Array, rate: float) -> Partition:
    """The same regions, each with its weights updated on its own samples."""
    errors, counts = (_sum_by_region(partition, cells) for cells in (errors, counts))
    return partition._replace(weights=update_weights(partition.weights, errors, counts, rate))


def find_best_split(partition: Partition, errors: Array, counts: Array, rate: float) -> Split:
    """Steps ① and ② of Table 1: of all splits with samples on both sides, the best by eq. 4."""
    labels, weights = partition
    chex.assert_equal_shape_prefix([labels, errors, counts], labels.ndim)
    cells = jnp.append(errors, counts[..., None], axis=-1)
    slices = jnp.zeros((len(weights), labels.ndim, max(labels.shape), cells.shape[-1]))
    for axis, position in enumerate(jnp.indices(labels.shape)):
        slices = slices.at[labels, axis, position].add(cells)
    lower = slices.cumsum(axis=2)
    sides = jnp.stack([lower, lower[:, :, -1:] - lower], 3)  # (regions, axes, thresholds, 2, ...)
    side_errors, side_counts = sides[..., :-1], sides[..., -1]

    parent = weights[:, None, None, None]
    children = update_weights(parent, side_errors, side_counts, rate)
    gains = jnp.sum((parent - children) * side_errors, axis=(-2, -1))
    gains = jnp.where(side_counts.min(-1) > 0, gains, -jnp.inf)
    best = jnp.unravel_index(gains.argmax(), gains.shape)
    return Split(gains[best], best[0], best[1], best[2], children[best])


def build_partition(
    errors: Array, counts: Array, max_regions: int, rate: float, tolerance: float
) -> Partition:
    """Table 1: split up to `max_regions`, while a split gains more than `tolerance` per sample."""
    positions = jnp.indices(counts.shape)

    def apply_best_split(new_label: Array, partition: Partition) -> Partition:
        split = find_best_split(partition, errors, counts, rate)
        is_upper = (partition.labels == split.region) & (positions[split.axis] > split.threshold)
        weights = partition.weights.at[jnp.stack([split.region, new_label])].set(split.weights)
        refined = Partition(jnp.where(is_upper, new_label, partition.labels), weights)
        return optax.tree.where(split.gain > tolerance * counts.sum(), refined, partition)

    root = init_partition(counts.shape, max_regions, errors.shape[-1])
    root = refit_weights(root, errors, counts, rate)
    return jax.lax.fori_loop(1, max_regions, apply_best_split, root)


def merge_regions(partition: Partition, errors: Array, counts: Array, rate: float) -> Partition:
    """Section 3: merge the regions whose largest weight is the same member's, under its index."""
    members = partition.weights.shape[1]
    leaders = partition.weights.argmax(-1)
    pooled = jax.ops.segment_sum(
        partition.weights * (1 + _sum_by_region(partition, counts))[:, None], leaders, members
    )
    inherited = pooled / jnp.maximum(pooled.sum(-1, keepdims=True), 1)
    return refit_weights(Partition(leaders[partition.labels], inherited), errors, counts, rate)


def _sum_by_region(partition: Partition, cells: Array) -> Array:
    """Sums (regions, ...) of values (*grid, ...)."""
    sums = jnp.zeros((len(partition.weights), *cells.shape[partition.labels.ndim :]), cells.dtype)
    return sums.at[partition.labels].add(cells)
