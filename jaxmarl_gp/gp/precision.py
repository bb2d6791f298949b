"""Giving high-level calls float64 without changing JAX's settings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def with_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a function with float64 on, and return NumPy, which later arithmetic cannot truncate."""

    @functools.wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            result = function(*args, **kwargs)
        return result if is_traced(result) else jax.tree.map(np.asarray, result)

    return scoped
