"""`fit`: GP regression on a user's arrays, with input validation."""

import contextlib
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tinygp
from jax.typing import ArrayLike

from jaxmarl_gp.gp.fitting import FitSettings, InitialValues, fit_posterior
from jaxmarl_gp.gp.likelihood import reshape_dataset
from jaxmarl_gp.gp.parameterization import with_euclidean_materns
from jaxmarl_gp.gp.posterior import Posterior
from jaxmarl_gp.gp.precision import is_traced, with_float64
from jaxmarl_gp.gp.threads import limit_blas_threads

MAX_SINGLE_THREAD_ROWS = 1024  # threads slow smaller factorizations tenfold on a busy machine


@with_float64
def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    kernel: tinygp.kernels.Kernel | None = None,
    mean: ArrayLike | None = None,
    lengthscales: ArrayLike | None = None,
    signal_variance: ArrayLike | None = None,
    noise_variance: ArrayLike | None = None,
    fixed: bool | str | Collection[str] = False,
    **settings: Any,
) -> Posterior:
    """Fit a GP to inputs (n, d) and targets (n,), in any units.

    Under `jit` or `vmap`, non-finite data gives the status FAILED instead of an error.

    Args:
        x: Inputs (n, d).
        y: Targets (n,).
        mask: Valid rows (n,). The others may hold anything, even NaN.
        kernel: A tinygp kernel that replaces the squared-exponential ARD kernel. The search starts
            at its parameters, which keep their signs. See `FitSettings.standardize` for its units.
        mean: The constant prior mean; by default the mean of `y`.
        lengthscales: Initial lengthscales () or (d,), in the units of `x`.
        signal_variance: Initial signal variance, in the squared units of `y`.
        noise_variance: Initial noise variance, in the squared units of `y`.
        fixed: Which of `kernel`, `lengthscales`, `signal_variance` and `noise_variance` keep the
            given value, by name. True fixes all that are given.
        **settings: Fields of `FitSettings`.

    Example:
        >>> mean, variance = fit(x, y).predict(x_new)
    """
    x, y, mask = _validate_dataset(x, y, mask)
    options = FitSettings(**settings)
    initial = InitialValues(mean, lengthscales, signal_variance, noise_variance)
    initial = _validate_initial_values(initial, (options.terms, x.shape[1]))
    given = {name for name, value in initial._asdict().items() if value is not None} - {"mean"}
    if kernel is not None:
        if unused := given - {"noise_variance"}:
            raise ValueError(f"{min(unused)} applies to the default kernel only, not with kernel=")
        given.add("kernel")
    names = given if fixed is True else {fixed} if isinstance(fixed, str) else set(fixed or ())
    if fixed and not (names and names <= given):
        raise ValueError(f"fixed={fixed!r} needs the values to fix, but got only {sorted(given)}")
    template = with_euclidean_materns(kernel)
    with limit_blas_threads() if len(y) <= MAX_SINGLE_THREAD_ROWS else contextlib.nullcontext():
        gp = fit_posterior(x, y, mask, options, template, initial, frozenset(names))
        return gp if is_traced(gp) else jax.block_until_ready(gp)


def _validate_dataset(x: Any, y: Any, mask: Any) -> tuple[Any, Any, Any]:
    xp = jnp if is_traced((x, y, mask)) else np
    x, y = reshape_dataset(xp.asarray(x, float), xp.asarray(y, float))
    mask = xp.ones(len(y), bool) if mask is None else xp.asarray(mask, bool)
    if mask.shape != y.shape:
        raise ValueError(f"mask must have shape {y.shape}, got {mask.shape}")
    if xp is np:
        if not mask.any():
            raise ValueError("mask must select at least one row, got none")
        for row, column in np.argwhere(~np.isfinite(np.c_[x, y]) & mask[:, None])[:1]:
            name = "the target" if column == x.shape[1] else f"input column {column}"
            raise ValueError(f"{name} is not finite in row {row} (counting from 0)")
    return x, y, mask


def _validate_initial_values(initial: InitialValues, shape: tuple[int, int]) -> InitialValues:
    """Convert the given values to float arrays, for lengthscales of `shape` (terms, d)."""
    shapes = {"lengthscales": [(), shape[1:], shape], "signal_variance": [(), shape[:1]]}
    arrays = {}
    for name, value in initial._asdict().items():
        if value is None:
            continue
        array = arrays[name] = (jnp if is_traced(value) else np).asarray(value, float)
        if array.shape not in (allowed := shapes.get(name, [()])):
            expected = " or ".join(map(str, allowed))
            raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
        if not is_traced(value):
            condition, holds = {
                "mean": ("finite", True),
                "noise_variance": ("finite and non-negative", array >= 0),
            }.get(name, ("finite and positive", array > 0))
            if not np.all(np.isfinite(array) & holds):
                raise ValueError(f"{name} must be {condition}, got {array}")
    return InitialValues(**arrays)
