import itertools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jaxmarl_gp.tabular import partition
from jaxmarl_gp.tabular.partition import MIN_INHERITED_WEIGHT, Partition

pytestmark = pytest.mark.usefixtures("x64")
build_partition = jax.jit(partition.build_partition, static_argnums=2)


def update_weights_iteratively(weights, errors, counts, rate, steps=20):
    """Eq. 2 as a loop of small steps."""
    weights = np.maximum(weights, MIN_INHERITED_WEIGHT)
    for _ in range(steps):
        weights = softmax(np.log(weights) - rate / steps * errors.sum(0) / max(counts.sum(), 1))
    return weights


def build_partition_by_brute_force(errors, counts, regions, rate, tolerance):
    """Every region, axis and split in turn, with eq. 4 recomputed for each."""

    def make_region(cells, parent):
        return cells, update_weights_iteratively(parent, errors[cells], counts[cells], rate)

    def sum_errors(parts):
        return sum((errors[cells] @ weights).sum() for cells, weights in parts)

    members = errors.shape[-1]
    parts = [make_region(np.ones(counts.shape, bool), np.ones(members) / members)]
    while len(parts) < regions:
        options = []
        for i, position in itertools.product(range(len(parts)), np.indices(counts.shape)):
            cells, weights = parts[i]
            for threshold in range(position.max()):
                sides = cells & (position <= threshold), cells & (position > threshold)
                if all(counts[side].any() for side in sides):
                    options.append(
                        parts[:i] + parts[i + 1 :] + [make_region(s, weights) for s in sides]
                    )
        best = min(options, key=sum_errors, default=parts)
        if sum_errors(parts) - sum_errors(best) <= tolerance * counts.sum():
            break
        parts = best
    return (
        len(parts),
        sum(cells[..., None] * weights for cells, weights in parts),
        sum_errors(parts),
    )


@pytest.mark.parametrize("grid", [(7,), (4, 5), (3, 2, 3)])
def test_greedy_splits_equal_a_brute_force_search(grid):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        counts = rng.integers(0, 4, grid)
        errors = rng.random((*grid, 3)) * counts[..., None]
        rate, tolerance = rng.choice([2.0, 30.0]), rng.choice([1e-9, 0.02])
        size, weights, error = build_partition_by_brute_force(errors, counts, 5, rate, tolerance)
        actual = build_partition(errors, counts, 5, rate, tolerance)
        assert actual.region_count == size
        np.testing.assert_allclose(partition.compute_total_error(actual, errors), error)
        # A split may fall anywhere in a gap that holds no samples.
        np.testing.assert_allclose(actual.cell_weights[counts > 0], weights[counts > 0], atol=1e-9)


def make_striped_errors(leaders):
    """Errors and counts on a line of cells, in each of which only one member has zero error."""
    return 1.0 - np.eye(3)[leaders], np.ones(len(leaders), int)


def test_splitting_stops_at_the_region_limit_or_when_it_gains_nothing():
    errors, counts = make_striped_errors([0, 0, 0, 1, 1, 2, 2])
    assert build_partition(errors, counts, 2, 100.0, 1e-4).region_count == 2
    actual = build_partition(errors, counts, 5, 100.0, 1e-4)
    assert actual.region_count == 3
    np.testing.assert_allclose(actual.cell_weights, 1 - errors, atol=1e-9)


def test_child_with_equal_errors_keeps_parent_weights():
    parent = Partition(np.zeros(2, int), np.array([[0.7, 0.2, 0.1]]))
    errors = np.array([[0.5, 0.5, 0.5], [1.0, 0.0, 1.0]])
    lower, upper = partition.find_best_split(parent, errors, np.ones(2), 50.0).weights
    np.testing.assert_allclose(lower, [0.7, 0.2, 0.1])
    np.testing.assert_allclose(upper, [0, 1, 0], atol=1e-9)


def test_merging_joins_the_regions_that_one_member_leads():
    leaders = [2, 2, 0, 0, 0, 0, 2]
    errors, counts = make_striped_errors(leaders)
    unmerged = build_partition(errors, counts, 5, 100.0, 1e-4)
    merged = partition.merge_regions(unmerged, errors, counts, 100.0)
    assert (unmerged.region_count, merged.region_count) == (3, 2)
    np.testing.assert_array_equal(merged.labels, leaders)
    np.testing.assert_allclose(merged.weights.sum(1), 1)
