"""Bellman backups over every sample-action pair (eqs. 4 and 5), through GR_v."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.linalg import solve_cholesky
from jaxmarl_gp.planning.action_grid import ActionGrid
from jaxmarl_gp.planning.subspace import StateSubspace

VALUE_NOISE = 0.01  # of the kernel's variance; without it the GP oscillates between samples


class ValueGP(NamedTuple):
    """GR_v for c reward functions at once, over m sample states."""

    weights: Array  # (c, m)
    min_value: Array  # (c,) also the prior mean, so that values far from the samples are low
    max_value: Array  # (c,)

    def compute_expectation(self, expected_kernels: Array) -> Array:
        """E[V(s')] (c, p) from expected kernels (m, p).

        A GP mean can overshoot its data, and backups would compound that. Clipping to the range of
        the samples' values keeps every value within the range that the rewards allow.
        """
        excess = self.weights @ expected_kernels  # several times faster on a CPU than its transpose
        span = self.max_value - self.min_value
        return self.min_value[:, None] + jnp.clip(excess, 0.0, span[:, None])


class ValueSupport(NamedTuple):
    """The sample states S_l, factorized for regression."""

    points: Array  # (m, r)
    mask: Array  # (m,)
    inverse: Array  # (m, m) of the kernel matrix with its noise

    @classmethod
    def from_points(cls, subspace: StateSubspace, points: Array, mask: Array) -> "ValueSupport":
        matrix = subspace.evaluate_kernel(points, points)
        root = solve_cholesky(matrix, jnp.array(VALUE_NOISE), mask * 0.0, mask).root
        return cls(points, mask, root @ root.T)

    def fit(self, values: Array) -> ValueGP:
        """Line 15: GR_v from values (c, m)."""
        min_value = values.min(1, where=self.mask, initial=jnp.inf)
        max_value = values.max(1, where=self.mask, initial=-jnp.inf)
        return ValueGP((values - min_value[:, None]) @ self.inverse, min_value, max_value)


class BackupTable(NamedTuple):
    """All that is constant between sweeps, for p = m·k pairs of a sample and an action."""

    expected_kernels: Array  # (m, p) between each sample and each successor
    reward: Array  # (c, p)
    discount: Array  # (p,) times the probability of continuing


def apply_bellman_backup(
    table: BackupTable, support: ValueSupport, actions: ActionGrid, values: Array
) -> tuple[Array, Array]:
    """Eqs. 4 and 5, lines 06 to 15: Q (c, m, k) and new values (c, m) from old values (c, m)."""
    chex.assert_shape(table.expected_kernels, (values.shape[1], len(table.discount)))
    chex.assert_shape(table.reward, (len(values), values.shape[1] * len(actions.features)))
    old, by_action = support.fit(values), (*values.shape, -1)
    q = table.reward + table.discount * old.compute_expectation(table.expected_kernels)
    # GR_q can overshoot between actions too, but no action beats reaching the best sample at once.
    upper_bound = (table.reward + table.discount * old.max_value[:, None]).reshape(by_action)
    q = q.reshape(by_action)
    return q, jnp.minimum(actions.compute_max_q(q), upper_bound.max(-1))


def iterate_values(
    table: BackupTable,
    support: ValueSupport,
    actions: ActionGrid,
    values: Array,
    max_sweeps: int,
    terminates: Array | bool,
) -> tuple[Array, Array, Array]:
    """Back up to convergence: the best actions (c, m, a), the values (c, m), and the sweep count.

    Unless episodes terminate, a change common to all values only repeats, discounted. The sweeps
    then stop as soon as the change is uniform, and its geometric series is added at once.
    """

    def get_range(a: Array) -> tuple[Array, Array]:
        low = a.min(1, where=support.mask, initial=jnp.inf)
        high = a.max(1, where=support.mask, initial=-jnp.inf)
        return jnp.where(terminates & (low > 0), 0, low), jnp.where(
            terminates & (high < 0), 0, high
        )

    def sweep(carry: tuple) -> tuple:
        _, old, _, _, count = carry
        q, new = apply_bellman_backup(table, support, actions, old)
        (low, high), (min_value, max_value) = get_range(new - old), get_range(new)
        converged = (high - low <= 1e-3 * (max_value - min_value)).all()
        return q, new, (low + high) / 2, converged, count + 1

    q = jnp.zeros((*values.shape, len(actions.features)))
    start = q, values, jnp.zeros(len(values)), jnp.array(False), jnp.array(0)
    q, values, change, converged, count = lax.while_loop(
        lambda carry: ~carry[3] & (carry[4] < max_sweeps), sweep, start
    )
    discount = table.discount.max()
    tail = jnp.where(
        converged & ~jnp.asarray(terminates) & (discount < 1), discount / (1 - discount), 0.0
    )
    return actions.maximize(q)[0], values + tail * change[:, None], count
