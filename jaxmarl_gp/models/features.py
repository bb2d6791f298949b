"""The coordinates in which the GP models see observations.

In a *state* each cosine-sine pair of the observation is one angle, at the index of whichever comes
first, with zero at the other's. In *features* each angle is a cosine and a sine.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.types import Spec, wrap_angle


class FeatureMap(NamedTuple):
    periodic: Array  # (d,) bool: the state's angles
    pair_index: Array  # (d,) the other half of a cosine-sine pair, or the dimension itself
    source_index: Array  # (f,) the state dimension behind each feature

    @property
    def paired(self) -> Array:
        return self.pair_index != jnp.arange(len(self.pair_index))

    def to_state(self, obs: Array) -> Array:
        """States (..., d) from observations (..., d)."""
        angle = jnp.where(self.periodic, jnp.arctan2(obs[..., self.pair_index], obs), 0.0)
        return jnp.where(self.paired, angle, obs)

    def to_observation(self, state: Array) -> Array:
        """Observations (..., d) from states (..., d)."""
        return jnp.where(
            self.paired, self.to_features(state)[..., : len(self.paired)], self.wrap(state)
        )

    def to_features(self, state: Array) -> Array:
        """Features (..., f) from states (..., d)."""
        # A product with a selection matrix is faster than a gather, and so is its derivative.
        selection = self.source_index[:, None] == jnp.arange(state.shape[-1])
        value = state @ selection.T.astype(state.dtype)
        is_sine, phase = self.get_sine_features()
        return jnp.where(is_sine, jnp.sin(value + phase), value)

    def wrap(self, state: Array) -> Array:
        return jnp.where(self.periodic, wrap_angle(state), state)

    def get_sine_features(self) -> tuple[Array, Array]:
        """Which features (f,) are sines, and their phases (f,)."""
        is_cosine = self.source_index == jnp.arange(len(self.source_index))
        return self.periodic[self.source_index], jnp.where(is_cosine, jnp.pi / 2, 0.0)


def get_feature_count(spec: Spec) -> int:
    return spec.state_dim + len(spec.angles)


def infer_feature_map(spec: Spec, obs: Array, valid: Array) -> FeatureMap:
    """The declared angles, and the pairs of columns of obs (n, d) that lie on a unit circle."""
    index, declared = jnp.arange(spec.state_dim), jnp.array(spec.angles, int)
    is_declared = jnp.isin(index, declared)
    squares, count = jnp.where(valid[:, None], obs, 0.0) ** 2, jnp.maximum(valid.sum(), 1)
    error = jnp.sum(jnp.abs(squares[:, :, None] + squares[:, None] - 1) * valid[:, None, None], 0)
    # Relative to the variation of the squares, so that noise passes and constants do not pair.
    variation = jnp.where(is_declared, 0.0, squares.std(0, where=valid[:, None]))
    tolerance = 0.1 * jnp.minimum(variation[:, None], variation) * (index[:, None] != index)
    error = jnp.where(error / count < tolerance, error, jnp.inf)
    nearest = jnp.where(jnp.isfinite(error.min(1)), error.argmin(1), index)
    pair_index = jnp.where(nearest[nearest] == index, nearest, index)
    source_index = jnp.concatenate([jnp.minimum(index, pair_index), declared])
    return FeatureMap(is_declared | (index < pair_index), pair_index, source_index)
