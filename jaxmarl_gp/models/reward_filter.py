"""The individual reward of eq. 2, tracked by eq. 12."""

import chex
import jax.numpy as jnp
from jax import Array


def track_reward(averages: Array, team_reward: Array, rate: Array | float) -> Array:
    """One update of eq. 12, as N − 1 exponential averages in series.

    At a constant rate this is the printed recurrence. Unlike that, it converges at rate 1 / t.

    Args:
        averages: The filter state (N − 1, ...) for N agents. Its last row is the individual reward.
        team_reward: A sample (...) of the team reward.
        rate: μ, in (0, 1].
    """
    chex.assert_shape(averages, (None, *jnp.shape(team_reward)))
    updated = []
    for average in averages:
        team_reward = average + rate * (team_reward - average)
        updated.append(team_reward)
    return jnp.stack(updated)


def compute_individual_reward(team_rewards: Array, companion_count: int = 1) -> Array:
    """Eq. 2 from team rewards (t, ...) under t samples of the companions: eq. 12 at μ = 1 / t."""
    averages = jnp.zeros((companion_count, *team_rewards.shape[1:]))
    for t, team_reward in enumerate(team_rewards, start=1):
        averages = track_reward(averages, team_reward, 1 / t)
    return averages[-1]
