"""Local search over sequences of discrete actions, which need no derivatives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.action_encoding import encode_action, get_choice_counts
from jaxmarl_gp.planning.ilqr import OptimalControlProblem, evaluate_trajectory
from jaxmarl_gp.types import Spec

MAX_RELAXED_CHOICES = 3  # such as reverse, off and forward
MUTATION_COUNT = 32  # per round


def requires_search(spec: Spec) -> bool:
    """Whether a discrete action has too many values to be relaxed to a continuous input."""
    return spec.discrete and math.prod(get_choice_counts(spec)) > MAX_RELAXED_CHOICES


def search_sequence(
    problem: OptimalControlProblem,
    spec: Spec,
    controls: Array,
    start: Array,
    key: Array,
    rounds: Array,
) -> Array:
    """A sequence (h, a) of one-hot features that is no worse than `controls` from a start (n,).

    Each mutation changes one dimension of the action, so that the agents of a team improve
    independently. The next round also tries the best mutations of all dimensions together.
    """
    dims = np.repeat(np.arange(spec.action_dim), get_choice_counts(spec))  # of each feature
    mutated = np.arange(MUTATION_COUNT) % spec.action_dim == dims[:, None]  # (a, mutations)

    def evaluate(controls: Array) -> Array:
        states = lax.scan(lambda x, u: (problem.step(x, u),) * 2, start, controls)[1]
        return evaluate_trajectory(problem, jnp.vstack([start, states]), controls)

    def run_round(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        best, combined = carry
        keys = jax.random.split(jax.random.fold_in(key, index), MUTATION_COUNT)
        mutations = jax.vmap(lambda key: _mutate(spec, best, key))(keys)
        mutations = jnp.where(mutated.T[:, None], mutations, best)
        candidates = jnp.vstack([jnp.stack([best, combined]), mutations])
        rewards = jax.vmap(evaluate)(candidates)
        is_eligible = np.pad(mutated, ((0, 0), (2, 0))) | (np.arange(len(rewards)) == 0)
        winners = jnp.where(is_eligible, rewards, -jnp.inf).argmax(1)
        return candidates[rewards.argmax()], candidates[winners, :, np.arange(len(dims))].T

    return lax.fori_loop(0, rounds, run_round, (controls, controls))[0]


def _mutate(spec: Spec, controls: Array, key: Array) -> Array:
    """Replace a segment by a mixture of two actions, and hold, delay or keep what follows."""
    horizon, choices = len(controls), np.array(get_choice_counts(spec))
    draws = jax.random.uniform(key, (4 + horizon + 2 * spec.action_dim,))
    (onset, length, share, ending), mixing, picks = jnp.split(draws, [4, 4 + horizon])
    picks = np.array(spec.action_low) + jnp.floor(picks.reshape(2, -1) * choices)
    actions = encode_action(spec, picks)[1 * (mixing < share - 0.3)]
    first, count = (horizon * onset**3).astype(int), ((horizon + 1) ** length).astype(int)
    steps = jnp.arange(horizon)
    offset = jnp.array([0, 0, -count, count, horizon])[(5 * ending).astype(int)]
    shifted = controls[jnp.clip(steps + offset * (steps >= first), 0, horizon - 1)]
    return jnp.where(((steps >= first) & (steps < first + count))[:, None], actions, shifted)
