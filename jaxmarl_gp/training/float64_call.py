"""A float64 computation inside a caller's `jit` or `vmap` that runs without `jax_enable_x64`.

`jax.enable_x64` covers tracing, but the caller's transformations batch and lower the program after
that scope has ended, and then truncate it. This primitive enters the scope again for each of them.

On a CPU it also turns `vmap` into a loop. A vectorized batch runs every branch and the longest
loop of any seed for all of them, which only an accelerator's parallelism makes up for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from jaxmarl_gp.gp.precision import is_traced

_primitive = jax.extend.core.Primitive("float64_call")
_primitive.multiple_results = True


def call_in_float64(function: Callable[[], Any]) -> Any:
    """`function()`, computed in float64. It may close over tracers, but is not differentiable."""
    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()

    # Only tracers are operands. Concrete constants stay inside, where nothing rounds them.
    tracers = {index: value for index, value in enumerate(closed.consts) if is_traced(value)}

    def evaluate(is_cpu: bool, *operands: Any) -> list[Any]:
        constants = list(closed.consts)
        for index, operand in zip(tracers, operands, strict=True):
            # A vmap over 64-bit NumPy arrays is traced as 32-bit, but passes them unconverted.
            constants[index] = jax.lax.convert_element_type(operand, tracers[index].dtype)
        return jax.core.eval_jaxpr(closed.jaxpr, constants)

    outputs = _bind(evaluate, list(tracers.values()))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _bind(function: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    with jax.enable_x64(True):
        return _primitive.bind(*operands, function=function)


@_primitive.def_impl
def _evaluate(*operands: Any, function: Callable[..., list[Any]]) -> list[Any]:
    with jax.enable_x64(True):
        return function(jax.default_backend() == "cpu", *operands)


@_primitive.def_effectful_abstract_eval
def _infer_outputs(*avals: Any, function: Callable[..., list[Any]]) -> tuple[list[Any], Any]:
    with jax.enable_x64(True):
        closed = jax.make_jaxpr(functools.partial(function, True))(*avals)
    return closed.out_avals, closed.effects


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, function: Any) -> tuple[Any, list[int]]:
    def evaluate(is_cpu: bool, *operands: Any) -> list[Any]:
        if not is_cpu:
            return jax.vmap(functools.partial(function, is_cpu), tuple(axes))(*operands)
        batched = {
            i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
        }
        return jax.lax.map(
            lambda one: function(
                is_cpu, *(one.get(i, shared) for i, shared in enumerate(operands))
            ),
            batched,
        )

    outputs = _bind(evaluate, operands)
    return outputs, [0] * len(outputs)


def _lower(context: Any, *operands: Any, function: Callable[..., list[Any]]) -> Any:
    with jax.enable_x64(True):
        is_cpu = tuple(context.module_context.platforms) == ("cpu",)
        return mlir.lower_fun(functools.partial(function, is_cpu))(context, *operands)


batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
