"""GP regression as pure functions: standardize, maximize eq. 7, condition."""

import dataclasses
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tinygp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarl_gp.gp.blocked_cholesky import factorize, solve_weights
from jaxmarl_gp.gp.linalg import require_float64
from jaxmarl_gp.gp.newton import QuadraticModel, minimize
from jaxmarl_gp.gp.parameterization import (
    JITTER,
    STARTS,
    AnyKernel,
    SquaredExponentials,
    compute_quadratic_model,
)
from jaxmarl_gp.gp.posterior import FitStatus, Posterior
from jaxmarl_gp.gp.residuals import detect_short_lengthscale
from jaxmarl_gp.gp.sparse import condition_on_inducing_points, subsample_indices

MAX_EXACT_LIMIT = 16_384  # a fit holds about six matrices of this side: 13 GB
MAX_RESIDUAL_RESTARTS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitSettings:
    """Settings of the hyperparameter search.

    Attributes:
        priors: Whether weak log priors are added to the log likelihood.
        sparsity: Weight of the prior that switches off inputs that explain little.
        noise_floor: Minimum noise variance, as a fraction of the targets' variance; 0 for none.
        restarts: Additional searches from other lengthscales: 0 to 3. Unless it is 0, correlated
            residuals trigger further searches from short lengthscales.
        max_steps: Maximum number of likelihood evaluations in one search.
        tolerance: A search stops when the predicted decrease of its loss is below this, in nats.
        terms: Number of squared-exponential terms in the kernel.
        standardize: Whether a tinygp kernel is in units of the standard deviations of the inputs
            and targets. If false, it is in the units of the data.
        search_limit: Maximum number of rows in the search; they are subsampled evenly.
        exact_limit: With more rows than this, the posterior uses this many inducing points.
    """

    priors: bool = True
    sparsity: float = 0.5
    noise_floor: float = 1e-6
    restarts: int = 1
    max_steps: int = 60
    tolerance: float = 0.01
    terms: int = 1
    standardize: bool = True
    search_limit: int = 2048
    exact_limit: int = 2048

    def __post_init__(self) -> None:
        ranges = {
            "sparsity": (0, np.inf),
            "noise_floor": (0, 1),
            "restarts": (0, len(STARTS) - 1),
            "max_steps": (1, np.inf),
            "terms": (1, np.inf),
            "search_limit": (1, MAX_EXACT_LIMIT),
            "exact_limit": (1, MAX_EXACT_LIMIT),
        }
        for name, (low, high) in ranges.items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be from {low} to {high}, got {getattr(self, name)}")


class InitialValues(NamedTuple):
    """The prior mean and the start of the search, in the units of the data. None is automatic."""

    mean: Any = None  # ()
    lengthscales: Any = None  # (), (d,) or (terms, d)
    signal_variance: Any = None  # () or (terms,)
    noise_variance: Any = None  # ()


def compute_masked_mean_std(values: Array, mask: Array) -> tuple[Array, Array]:
    """The mean and standard deviation over the valid rows; exactly 0 for a constant column."""
    rows = mask.reshape(-1, *[1] * (values.ndim - 1))
    first = values[jnp.argmax(mask)]
    offsets = jnp.where(rows, values - first, 0.0)
    std = offsets.std(0, where=rows)
    return first + offsets.mean(0, where=rows), std * (std > 1e-15 * jnp.abs(first))


def standardize_columns(values: Array, mask: Array) -> tuple[Array, Array]:
    """Columns (n, k) of mean 0 and variance 1, zero outside the mask (n,), and their scales."""
    mean, std = compute_masked_mean_std(values, mask)
    scale = jnp.where(std > 0, std, 1.0)
    return (values - mean) / scale * mask[:, None], scale


@jax.jit(static_argnames=("settings", "fixed"))
def fit_posterior(
    x: Array,
    y: Array,
    mask: Array,
    settings: FitSettings,
    template: tinygp.kernels.Kernel | None = None,
    initial: InitialValues = InitialValues(),  # noqa: B008
    fixed: frozenset[str] = frozenset(),
) -> Posterior:
    """`fit` as a pure function of inputs (n, d), targets (n,) and valid rows (n,)."""
    require_float64(x, y)
    chex.assert_shape([y, mask], x.shape[:1])
    x_mean, x_std = compute_masked_mean_std(x, mask)
    y_mean, y_std = compute_masked_mean_std(y, mask)
    if initial.mean is not None:
        y_mean, y_std = initial.mean, jnp.hypot(y_std, y_mean - initial.mean)
    x_std, y_std = jnp.where(x_std > 0, x_std, 1.0), jnp.where(y_std > 0, y_std, 1.0)
    x = jnp.where(mask[:, None], x, x_mean)

    family: Any = SquaredExponentials(settings.terms, x.shape[1])
    if template is not None and settings.standardize:
        family = AnyKernel(template)
    elif template is not None:
        family = AnyKernel(template, amplitude=y_std**-2)
        x_mean, x_std = jnp.zeros_like(x_mean), jnp.ones_like(x_std)
    starts = jnp.stack([family.get_start(*start) for start in STARTS[: settings.restarts + 1]])
    low, high = family.get_bounds(max(settings.noise_floor, 1e-16))
    units = {"lengthscales": x_std, "signal_variance": y_std**2, "noise_variance": y_std**2}
    for name, unit in units.items():
        if (value := getattr(initial, name)) is not None:
            starts = starts.at[0].set(family.replace(starts[0], name, value / unit))
    is_fixed = np.zeros(len(low), bool)
    for name in fixed:
        is_fixed[family.get_slice(name)] = True
    bounds = jnp.where(is_fixed, starts[0], low), jnp.where(is_fixed, starts[0], high)

    def subsample(count: int) -> tuple[Array, Array, Array]:
        rows = subsample_indices(mask, count) if len(x) > count else slice(None)
        return x[rows], y[rows], mask[rows]

    inputs, targets, valid = subsample(min(settings.search_limit, settings.exact_limit))
    standardized = (inputs - x_mean) / x_std, (targets - y_mean) / y_std, valid

    def fit_from(start: Array) -> tuple[Array, Posterior]:
        vector, converged = search_hyperparameters(
            family, start[None], *standardized, settings, bounds
        )
        kernel = family.build_kernel(vector, x_mean, x_std, y_std)
        status = jnp.where(converged, FitStatus.CONVERGED, FitStatus.OUT_OF_STEPS)
        noise = jnp.exp(vector[-1]) * y_std**2
        return vector, condition(kernel, y_mean, noise, inputs, targets, valid, status)

    if settings.restarts == 0 or is_fixed.all():
        gp = fit_from(starts[0])[1]
    else:
        gp = _fit_with_restarts(jax.jit(fit_from), family, starts, standardized[0])
    if min(len(x), settings.exact_limit) > len(inputs):
        rows = subsample(settings.exact_limit)
        gp = condition(gp.kernel, y_mean, gp.noise_variance, *rows, gp.status)
    return condition_on_inducing_points(gp, x, y, mask) if len(x) > settings.exact_limit else gp


def _fit_with_restarts(fit_from: Any, family: Any, starts: Array, x: Array) -> Posterior:
    """The most likely fit from `starts` (s, p), and then from starts that its residuals suggest.

    Optima are compared without the priors, which would favor switching off every input.
    """

    def restart(carry: tuple) -> tuple:
        index, start, best, _ = carry
        candidate = fit_from(start)
        gain = candidate[1].log_likelihood - best[1].log_likelihood
        improved = (index == 0) | (gain > 0) | (best[1].status == FitStatus.FAILED)
        vector, gp = best = optax.tree.where(improved, candidate, best)
        correlated, lengthscales = detect_short_lengthscale(x, gp.weights, gp.mask)
        index += 1
        retry = correlated & ((index == len(starts)) | (gain > 1))
        scheduled = index < len(starts)
        start = jnp.where(scheduled, starts[index], family.shorten(vector, lengthscales))
        return index, start, best, scheduled | (retry & (index < max_searches))

    max_searches = len(starts) + MAX_RESIDUAL_RESTARTS
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit_from, starts[0]))
    return lax.while_loop(lambda carry: carry[3], restart, (0, starts[0], empty, True))[2][1]


def condition(
    kernel: Any,
    prior_mean: Array,
    noise: Array,
    x: Array,
    y: Array,
    mask: Array,
    status: ArrayLike = 0,
) -> Posterior:
    """The exact posterior (eqs. 8 and 9) for a given kernel, prior mean and noise variance."""
    jitter = JITTER * kernel(x).max()
    log_density, steps = factorize(
        lambda columns: kernel(x[columns.start :], x[columns]),
        noise + jitter,
        jnp.where(mask, y - prior_mean, 0.0),
        mask,
    )
    status = jnp.where(jnp.isfinite(log_density), status, FitStatus.FAILED)
    weights, panels = solve_weights(steps), tuple(step.panel for step in steps)
    return Posterior(
        kernel, prior_mean, noise, jitter, x, mask, weights, None, log_density, status, panels
    )


def search_hyperparameters(
    family: Any,
    starts: Array,
    x: Array,
    y: Array,
    mask: Array,
    settings: FitSettings,
    bounds: tuple[Array, Array] | None = None,
    is_solved: Array | bool = False,
) -> tuple[Array, Array]:
    """Maximize eq. 7 plus the log priors from each of `starts` (s, p), within `bounds` (p,).

    If `is_solved`, the starts are only compared.

    Returns:
        The best log hyperparameters (p,), and whether their search converged.
    """

    def compute_objective(vector: Array) -> QuadraticModel:
        model = compute_quadratic_model(family, vector, x, y, mask)
        if not settings.priors:
            return model
        # The prior is a sum over parameters, so one product with ones gives its whole Hessian.
        prior = jax.value_and_grad(lambda v: family.compute_penalty(v, settings.sparsity).sum())
        (penalty, gradient), (_, hessian) = jax.jvp(prior, (vector,), (jnp.ones_like(vector),))
        return QuadraticModel(
            model.loss + penalty, model.gradient + gradient, model.curvature + jnp.diag(hessian)
        )

    search = functools.partial(
        minimize,
        compute_objective,
        bounds=bounds or family.get_bounds(max(settings.noise_floor, 1e-16)),
        max_steps=jnp.where(is_solved, 1, settings.max_steps),
        tolerance=settings.tolerance,
    )
    results = lax.map(search, starts)
    best_index = jnp.argmin(results.local.loss)
    return results.best[best_index], results.converged[best_index]
