"""A logarithmic scale for rewards that saturate, as a bell-shaped reward does far from its goal.

On a linear scale such rewards are a floor with a few spikes, from which a GP learns little. Their
logarithm is smooth, and has a gradient toward the goal everywhere.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.objective import is_saturating

MIN_RESOLUTION = 1e-13  # of the rewards' range; below it the logarithm would magnify rounding


class RewardTransform(NamedTuple):
    """y = log((reward − floor) / span) if `active`, and otherwise the reward itself."""

    active: Array  # () bool
    floor: Array  # ()
    span: Array  # ()
    resolution: Array  # () fraction of the span below which a reward is censored

    @classmethod
    def from_rewards(cls, rewards: Array, mask: Array, allowed: bool) -> Self:
        floor = rewards.min(where=mask, initial=jnp.inf)
        span = rewards.max(where=mask, initial=-jnp.inf) - floor
        span = jnp.where(span > 0, span, 1.0)
        # The smallest rise bounds both the rounding and the error of the floor.
        smallest = rewards.min(where=mask & (rewards > floor), initial=floor + span) - floor
        resolution = jnp.clip(10 * smallest / span, MIN_RESOLUTION, 1e-4)
        return cls(allowed & is_saturating(rewards, mask), floor, span, resolution)

    def forward(self, rewards: Array) -> Array:
        rise = jnp.maximum((rewards - self.floor) / self.span, self.resolution)
        return jnp.where(self.active, jnp.log(rise), rewards)

    def is_censored(self, rewards: Array) -> Array:
        """Which rewards give only an upper bound of their logarithm."""
        return self.active & (rewards - self.floor < self.resolution * self.span)

    def inverse(self, y: Array) -> Array:
        """Beyond the highest observed reward it grows logarithmically, to bound extrapolation."""
        rise = jnp.where(y < 0, jnp.exp(jnp.minimum(y, 0.0)), 1 + jnp.log1p(jnp.maximum(y, 0.0)))
        return jnp.where(self.active, self.floor + self.span * rise, y)
