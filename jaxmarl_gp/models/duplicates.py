"""Outputs with the same targets up to their sign, which need to be fitted only once.

They are common: constants, and the positions of fixed objects relative to one moving agent.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.control_flow import compute_if

TOLERANCE = 1e-9  # of the squared difference, relative; it allows for float32 observations


def find_duplicates(y: Array, mask: Array, may_share: Array | bool = True) -> tuple[Array, Array]:
    """The first output (e,) that each of the masked targets (n, e) equals, and the sign (e,).

    `may_share` (e, e) excludes pairs of outputs for other reasons.
    """
    y, rows = y * mask, 1.0 * mask
    products, shared_rows = y.T @ y, rows.T @ rows
    squares, counts = jnp.diag(products), jnp.diag(shared_rows)
    is_equal = squares + squares[:, None] - 2 * jnp.abs(products) <= TOLERANCE * squares
    is_equal &= (counts + counts[:, None] == 2 * shared_rows) & may_share
    sources = jnp.argmax(is_equal | jnp.eye(len(squares), dtype=bool), 1)
    return sources, jnp.where(products[jnp.arange(len(sources)), sources] < 0, -1.0, 1.0)


def map_distinct(function: Callable[[Any], Any], arguments: Any, sources: Array, empty: Any) -> Any:
    """`lax.map` in which each element is a copy of its source's (e,), and only those are computed.

    `empty` has the shapes of one result.
    """
    is_source = (sources[:, None] == jnp.arange(len(sources))).any(0)
    results = lax.map(
        lambda one: compute_if(one[0], lambda: function(one[1]), empty), (is_source, arguments)
    )
    return jax.tree.map(lambda leaf: leaf[sources], results)
