"""Transition buffers of few sizes, with the valid rows first. Each works in NumPy and in JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.types import Spec, Transitions


def get_capacity(row_count: int) -> int:
    """The buffer size for `row_count` rows. Padding costs cubic work, and each size a compile."""
    if row_count > 512:
        return 1 << (int(row_count) - 1).bit_length()
    return next(size for size in (64, 128, 256, 384, 512) if size >= row_count)


def make_empty(spec: Spec, size: int, has_companions: bool = False) -> Transitions:
    """A NumPy buffer of `size` rows of padding."""
    columns: dict[str, Any] = {
        "obs": np.zeros((size, spec.state_dim)),
        "action": np.zeros((size, spec.action_dim)),
        "reward": np.zeros(size),
        "next_obs": np.zeros((size, spec.state_dim)),
        "terminated": np.zeros(size, bool),
        "trial": np.zeros(size, int),
        "valid": np.zeros(size, bool),
        "companion_action": np.zeros((size, spec.companion_dim)) if has_companions else None,
    }
    return Transitions(**columns)


def select_rows(data: Transitions, index: Any) -> Transitions:
    """`column[index]` of every column."""
    return jax.tree.map(lambda column: column[index], data)


def concatenate(*parts: Transitions | None) -> Transitions:
    """The rows of all parts that are not None, in order."""
    xp = get_namespace(parts)
    return jax.tree.map(lambda *columns: xp.concat(columns), *filter(None, parts))


def stack(episodes: Sequence[Transitions], row_count: int) -> Transitions:
    """The first rows of each episode, as NumPy columns (len(episodes), row_count, ...)."""
    return jax.tree.map(lambda *columns: np.stack(columns)[:, :row_count], *episodes)


def pack(data: Transitions, size: int | None = None) -> Transitions:
    """The valid rows in order, then zeros up to `size`: by default the capacity that they need."""
    xp = get_namespace(data)
    size = get_capacity(int(data.valid.sum())) if size is None else size
    sources = xp.searchsorted(xp.cumsum(data.valid), np.arange(1, size + 1))

    def pack_column(column: Array) -> Array:
        # Once the valid rows are exhausted, `sources` points at this appended row.
        return xp.concat([column, xp.zeros((1, *column.shape[1:]), column.dtype)])[sources]

    return jax.tree.map(pack_column, data)


def is_finite_row(data: Transitions) -> Array:
    """Which rows are padding or hold only finite numbers."""
    xp = get_namespace(data)
    columns = [data.obs, data.action, data.reward[..., None], data.next_obs, data.companion_action]
    return xp.isfinite(xp.concat(jax.tree.leaves(columns), axis=-1)).all(-1) | ~data.valid


def get_namespace(tree: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array, and otherwise NumPy, which needs no compile."""
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree)) else np
