"""The action set A, and GR_q: a GP over it that is maximized over continuous actions."""

import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import encode_action, enumerate_actions, get_choice_counts
from jaxmarl_gp.types import Spec

MAX_DISCRETE_ACTIONS = 256  # each one is backed up


class ActionGrid(NamedTuple):
    """Action features, and the constant parts of a GP over them."""

    features: Array  # (k, a)
    lengthscale: float  # 0 for discrete actions, which are not interpolated
    inverse: np.ndarray  # (k, k) of the kernel matrix
    search_grid: np.ndarray  # (g, a) where the search for a maximum starts

    def compute_max_q(self, q: Array) -> Array:
        """GR_q's maximum (...) on the search grid, from q (..., k)."""
        if not self.lengthscale:
            return q.max(-1)
        mean, _, profile = self._regress(q)
        return mean + profile.max(-1)

    def maximize(self, q: Array) -> tuple[Array, Array]:
        """Lines 11 to 13: the best actions (..., a) and their values (...) from q (..., k)."""
        if not self.lengthscale:
            return self.features[q.argmax(-1)], q.max(-1)
        mean, weights, profile = self._regress(q)

        def evaluate_terms(action: Array) -> tuple[Array, Array]:
            offsets = (self.features - action[..., None, :]) / self.lengthscale
            return weights * jnp.exp(-0.5 * (offsets**2).sum(-1)), offsets

        start = jnp.asarray(self.search_grid)[profile.argmax(-1)]
        terms, offsets = evaluate_terms(start)
        gradient, curvature = (jnp.sum(terms[..., None] * a, -2) for a in (offsets, 1 - offsets**2))
        step = jnp.clip(gradient / jnp.maximum(curvature, 1e-300), -0.25, 0.25) * self.lengthscale
        refined = jnp.clip(start + step, -1.0, 1.0)
        before, after = profile.max(-1), evaluate_terms(refined)[0].sum(-1)
        best = jnp.where((after > before)[..., None], refined, start)
        return best, mean + jnp.maximum(before, after)

    def _regress(self, q: Array) -> tuple[Array, Array, Array]:
        """GR_q's prior mean (...), its weights (..., k), and its values (..., g) less that mean."""
        mean = q.mean(-1)
        weights = (q - mean[..., None]) @ self.inverse
        squares = ((self.features[:, None] - self.search_grid) ** 2).sum(-1)
        return mean, weights, weights @ jnp.exp(-0.5 * squares / self.lengthscale**2)


def generate_low_discrepancy_points(count: int, dim: int) -> np.ndarray:
    """Points (count, dim) that cover the unit cube evenly, in any leading dimensions too."""
    primes = (n for n in itertools.count(2) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    increments = np.sqrt(list(itertools.islice(primes, dim)))
    return (0.5 + np.arange(count)[:, None] * increments) % 1.0


def build_action_grid(spec: Spec, size: int) -> ActionGrid:
    """`size` actions for one dimension, three times as many for more, or every discrete action."""
    if spec.discrete:
        return ActionGrid(enumerate_actions(spec), 0.0, np.eye(0), np.eye(0))
    return ActionGrid(*_build_continuous_grid(spec.action_dim, size))


def build_bounded_action_grid(spec: Spec, size: int) -> ActionGrid:
    """As `build_action_grid`, with a fixed sample in place of too many discrete actions.

    In that sample, the counts of each dimension's values differ by at most 1.
    """
    if not spec.discrete or math.prod(counts := get_choice_counts(spec)) <= MAX_DISCRETE_ACTIONS:
        return build_action_grid(spec, size)
    choices = np.arange(MAX_DISCRETE_ACTIONS)[:, None] % counts
    actions = np.random.default_rng(0).permuted(choices, axis=0) + np.array(spec.action_low)
    return ActionGrid(encode_action(spec, jnp.asarray(actions)), 0.0, np.eye(0), np.eye(0))


def _cover_box(count: int, dim: int) -> np.ndarray:
    """A grid (about count, dim) on [−1, 1], or scattered points where a grid would be too large."""
    side = round(count ** (1 / dim))
    if side >= 3:
        return np.array(list(itertools.product(np.linspace(-1, 1, side), repeat=dim)))
    return np.clip(3 * generate_low_discrepancy_points(count, dim) - 1.5, -1, 1)


@functools.cache
def _build_continuous_grid(dim: int, size: int) -> tuple:
    grid = _cover_box(size if dim == 1 else 3 * size, dim)
    squares = ((grid[:, None] - grid) ** 2).sum(-1)
    lengthscale = 1.5 * float(np.sqrt(np.median(np.sort(squares)[:, 1])))
    inverse = np.linalg.inv(np.exp(-0.5 * squares / lengthscale**2) + 1e-5 * np.eye(len(grid)))
    return grid, lengthscale, inverse, np.vstack([grid, _cover_box(3 * len(grid) - 2, dim)])
