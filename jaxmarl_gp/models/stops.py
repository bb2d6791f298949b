"""Hard stops: bounds that the system cannot pass, such as a joint limit or a clipped speed.

The smooth model is fitted to the rows that touch no stop, and its predictions are clipped.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.gp.fitting import standardize_columns
from jaxmarl_gp.gp.semiparametric import fit_ridge
from jaxmarl_gp.models.impacts import ImpactFilter, compute_min_residual
from jaxmarl_gp.models.midpoint import find_velocities

SIGNS = np.array([[-1], [1]])  # of the outward direction at the low and the high stop
EDGE_FRACTION = 0.05  # of a dimension's range: how far a compliant stop may be penetrated
APPROACH_FRACTION = 0.25  # likewise: where steps show how the edge is approached
MAX_ERROR_RATIO = 0.2  # of those steps to the blocked ones
MIN_BLOCKED_FRACTION = 0.3  # of a step's predicted outward change
MIN_BLOCKED_ROWS = 2
MIN_BRAKING_RATIO = 3.0  # of the strongest deceleration at a compliant stop to any before it
MIN_DEPTH_FRACTION = 0.01  # of a dimension's range: a stop that yields less is rigid


class Stops(NamedTuple):
    low: Array  # (d,) infinite where none has been found
    high: Array  # (d,)

    @classmethod
    def init(cls, state_dim: int) -> Self:
        return cls(jnp.full(state_dim, -jnp.inf), jnp.full(state_dim, jnp.inf))

    @classmethod
    def fit(cls, x: Array, states: Array, deltas: Array, mask: Array, periodic: Array) -> Self:
        """A stop is an edge of the data, at which steps fall far short of a linear prediction.

        Args:
            x: The dynamics' inputs (n, f).
            states: Those (n, d) before each step.
            deltas: Their changes (n, d).
            mask: The valid rows (n,).
            periodic: Which dimensions (d,) are angles.
        """

        def fit_dimension(columns: tuple[Array, Array]) -> Array:
            state, delta = columns
            predicted = ImpactFilter.fit(x, delta, mask).predict(x)
            reached, shortfall = SIGNS * (state + delta), SIGNS * (predicted - delta)
            edges = reached.max(1, where=mask, initial=-jnp.inf, keepdims=True)
            blocked = mask & (reached > edges - EDGE_FRACTION * edges.sum())
            blocked &= shortfall > compute_min_residual(jnp.abs(delta - predicted), delta, mask)
            blocked &= (SIGNS * predicted > 0) & (shortfall > MIN_BLOCKED_FRACTION * abs(predicted))
            stop = reached.min(1, where=blocked, initial=jnp.inf, keepdims=True)
            # Smooth saturation shows before the edge too, whereas a stop is abrupt.
            approaches = mask & (reached < stop) & (SIGNS * state < stop)
            approaches &= reached > edges - APPROACH_FRACTION * edges.sum()
            before, at_stop = (abs(shortfall).mean(1, where=rows) for rows in (approaches, blocked))
            is_stop = (blocked.sum(1) >= MIN_BLOCKED_ROWS) & (before < MAX_ERROR_RATIO * at_stop)
            return SIGNS[:, 0] * jnp.where(is_stop, stop[:, 0], jnp.inf)

        low, high = lax.map(fit_dimension, (states.T, deltas.T)).T
        # An angle with one stop meets it again within a revolution the other way.
        return cls(
            jnp.where(periodic & jnp.isinf(low) & jnp.isfinite(high), high - 2 * jnp.pi, low),
            jnp.where(periodic & jnp.isinf(high) & jnp.isfinite(low), low + 2 * jnp.pi, high),
        )

    @classmethod
    def fit_compliant(
        cls, x: Array, states: Array, deltas: Array, mask: Array, periodic: Array
    ) -> Self:
        """Stops whose contact lasts several steps, so that it shows only in the velocity.

        Near such an edge of the data, the velocity is braked far harder than anywhere else, and
        not by the action. The arguments are those of `fit`.
        """
        signs, velocities = SIGNS[..., None], jnp.sign(find_velocities(states, deltas, mask))
        braking = -signs * (velocities @ deltas.T) * mask  # (2, d, n)
        before, after = signs * (states - deltas).T, signs * (states + deltas).T
        edges = after.max(2, where=mask, initial=-jnp.inf)
        is_near = after > (edges - APPROACH_FRACTION * edges.sum(0))[..., None]
        strongest = braking.max(2, where=is_near, initial=0.0)
        is_strong = is_near & (2 * braking > strongest[..., None])
        stop = before.min(2, where=is_strong, initial=jnp.inf)
        is_free = mask & (after < stop[..., None])
        ordinary = braking.max(2, where=is_free, initial=0.0)
        is_stop = (strongest > MIN_BRAKING_RATIO * ordinary) & (ordinary > 0) & ~periodic
        is_stop &= edges - stop < APPROACH_FRACTION * edges.sum(0)
        inputs = standardize_columns(x, mask)[0]
        explained = -signs * (velocities @ (inputs @ fit_ridge(inputs, deltas, mask)[0]).T)
        is_stop &= jnp.sum(is_strong & (2 * explained < braking), 2) >= MIN_BLOCKED_ROWS
        return cls(*(SIGNS * jnp.where(is_stop, stop, jnp.inf)))

    def merge(self, other: Self) -> Self:
        """These stops, and those of `other` on the remaining sides."""
        return type(self)(*jnp.where(jnp.isfinite(jnp.stack(self)), *map(jnp.stack, (self, other))))

    def compute_clearances(self, states: Array, rewards: Array, mask: Array) -> Array:
        """The distances (2, d) that plans keep from the stops, by states (n, d) and rewards (n,).

        The forces of a compliant stop are not modelled, so plans stay as far from it as it has
        been penetrated. A stop that is rigid, or at which the reward is highest, has no clearance.
        """
        depths = SIGNS[..., None] * (states.T - jnp.stack(self)[..., None])  # (2, d, n)
        depth = depths.max(2, where=mask, initial=0.0)
        extent = jnp.ptp(jnp.where(mask[:, None], states, states[mask.argmax()]), axis=0)
        is_goal = depths[..., jnp.where(mask, rewards, -jnp.inf).argmax()] > -depth
        return jnp.where((depth > MIN_DEPTH_FRACTION * extent) & ~is_goal, depth, 0.0)

    def compute_intrusion(self, state: Array, clearances: Array) -> Array:
        """The squared fraction () of the clearances (2, d) that a state (d,) has used up."""
        gaps = SIGNS * (jnp.where(clearances > 0, jnp.stack(self), 0.0) - state)
        fractions = 1 - gaps / jnp.where(clearances > 0, clearances, 1.0)
        return jnp.sum((clearances > 0) * jnp.maximum(fractions, 0.0) ** 2)

    def detect_contact(self, states: Array, deltas: Array) -> Array:
        """Which steps (n,) start or end at a stop, given states and changes (n, d)."""
        ends = jnp.stack([states, states + deltas])
        return ((ends <= self.low) | (ends >= self.high)).any((0, 2))

    def clip(self, state: Array, delta: Array) -> Array:
        """The change (d,), less any part that would go further into a stop."""
        return jnp.clip(delta, jnp.minimum(self.low - state, 0), jnp.maximum(self.high - state, 0))
