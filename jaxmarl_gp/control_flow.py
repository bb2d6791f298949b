"""Helpers that keep compilation, and computation that is not needed, cheap."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.precision import is_traced


def jit_stage(*static_argnums: int, optimize: bool = False) -> Callable[[Callable], Any]:
    """`jax.jit` for a stage of an update or a rollout, with results of explicit dtypes.

    Without `optimize`, XLA compiles for the CPU four times as fast, and loops over elements run
    several times slower. That suits stages that take milliseconds or mostly multiply matrices.
    The user's `XLA_FLAGS` take precedence.
    """
    options: dict[str, Any] = {"xla_backend_optimization_level": int(optimize)}
    if jax.__version_info__ < (0, 11):  # these emitters compile a third faster
        options["xla_cpu_use_fusion_emitters"] = False
    options = {
        name: value for name, value in options.items() if name not in os.getenv("XLA_FLAGS", "")
    }

    def decorate(function: Callable) -> Any:
        @functools.wraps(function)
        def typed(*arguments: Any) -> Any:
            return strip_weak_types(function(*arguments))

        nested = jax.jit(typed, static_argnums=static_argnums)
        outermost = jax.jit(typed, static_argnums=static_argnums, compiler_options=options)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return (nested if is_tracing(arguments) else outermost)(*arguments)

        return call

    return decorate


def is_tracing(arguments: Any) -> bool:
    """Whether the arguments are traced, or the caller is, so that results would be."""
    return is_traced((arguments, jax.device_put(0)))


def compute_if(condition: Array, compute: Callable[[], Any], default: Any) -> Any:
    """`compute()` if `condition` holds, and otherwise `default`, of the same shapes.

    Under `vmap`, `lax.cond` always runs both branches. This loop is skipped unless some element
    of the batch needs it.
    """

    def run_once(carry: tuple) -> tuple:
        return jnp.array(False), jax.tree.map(jnp.asarray, compute())

    start = jnp.asarray(condition), jax.tree.map(jnp.asarray, default)
    return lax.while_loop(lambda carry: carry[0], run_once, start)[1]


def make_zeros(function: Callable[..., Any], *arguments: Any) -> Any:
    """Zeros with the structure and shapes of `function(*arguments)`, which is not evaluated."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def strip_weak_types(tree: Any) -> Any:
    """The same values with explicit dtypes. `jit` compiles a weakly typed argument separately."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)
