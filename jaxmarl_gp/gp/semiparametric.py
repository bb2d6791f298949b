"""GPs with a parametric part: f(x) = wᵀ basis + g(x), with ARD on the weights w and on g.

The parametric part extrapolates, and g adds what the data supports beyond it. A posterior has the
same shapes for any number of rows: g is represented on a fixed number of inducing inputs, which is
exact while they include every row, and the variational posterior of Titsias (2009) beyond that.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxmarl_gp.gp.fitting import (
    FitSettings,
    compute_masked_mean_std,
    search_hyperparameters,
    standardize_columns,
)
from jaxmarl_gp.gp.linalg import (
    CholeskySolution,
    add_diagonal,
    compute_inverse_cholesky,
    solve_cholesky,
)
from jaxmarl_gp.gp.parameterization import JITTER, AnyKernel, SquaredExponentials
from jaxmarl_gp.gp.sparse import select_cholesky_pivots, spread_rows

BLOCK_ROWS = 128  # rows per block when conditioning, which bounds the memory
MAX_RESTART_ROWS = 64  # with more rows, a warm start replaces the fresh one
WARM_START_RANGE = 8.0  # in the logarithm of a hyperparameter
LOCAL_LENGTHSCALE = 0.25  # of the default starting length scales
ACTIVE_VARIANCE = 1e-3  # a standardized weight above this variance pays the sparsity prior


class Dataset(NamedTuple):
    """The rows of one output. Masked rows are finite."""

    x: Array  # (n, f) inputs of g
    basis: Array  # (n, b)
    y: Array  # (n,)
    mask: Array  # (n,) bool

    @property
    def columns(self) -> Array:
        return jnp.column_stack([self.x, self.basis, self.y])


class ProductBasis(NamedTuple):
    """The basis (x, (first @ x) · (second @ x)): the inputs, and p products of them."""

    first: Array  # (p, f)
    second: Array  # (p, f)

    @classmethod
    def linear(cls, input_dim: int) -> "ProductBasis":
        return cls(*jnp.zeros((2, 0, input_dim)))

    def __call__(self, x: Array) -> Array:
        """The values (..., f + p) at inputs (..., f)."""
        return jnp.concatenate([x, (x @ self.first.T) * (x @ self.second.T)], -1)


def rank_rows(x: Array, mask: Array, count: int) -> Array:
    """The indices (≤ count,) of a subsample of inputs (n, f), masked rows last.

    Unusual inputs are the likeliest to be early, so that a long stay at one state displaces little.
    """
    distance = jnp.linalg.norm(standardize_columns(x, mask)[0], axis=1)
    priority = jnp.where(mask, -spread_rows(mask) / (distance + 1e-9), -jnp.inf)
    return lax.top_k(priority.astype("float32"), min(count, len(x)))[1]


class Estimate(NamedTuple):
    """Hyperparameters of one output, from which its posterior can be recomputed."""

    vector: Array  # (p,) logarithms, for standardized data
    mean: Array  # (f + b + 1,) of the dataset's columns
    std: Array  # (f + b + 1,) 0 for a constant column
    log_likelihood: Array  # () eq. 7 per row, in the units of the targets
    error: Array  # () the leave-one-out RMSE, in the units of the targets
    variance_scale: Array  # () calibrates the predictive variance


class SemiparametricPosterior(NamedTuple):
    """One output in the units of the data. With ψ = (basis − basis_mean, 1, k(x, inducing)):

    mean = prior_mean + ψ·weights (eq. 8), and
    variance = k(x, x) − ‖k(x, inducing) inducing_root‖² + ‖ψ weight_root‖² (eq. 9).
    """

    kernel: Any  # a tinygp kernel
    inducing: Array  # (m, f)
    basis_mean: Array  # (b,)
    prior_mean: Array  # ()
    weights: Array  # (b + 1 + m,)
    noise_variance: Array  # ()
    inducing_root: Array  # (m, m)
    weight_root: Array  # (b + 1 + m, b + 1 + m)

    def predict(self, x: Array, basis: Array) -> tuple[Array, Array]:
        """The latent mean and variance (n,) at inputs (n, f) with basis values (n, b)."""
        k = self.kernel(x, self.inducing)
        features = jnp.column_stack([basis - self.basis_mean, jnp.ones(len(x)), k])
        residual = jnp.maximum(self.kernel(x) - jnp.sum((k @ self.inducing_root) ** 2, 1), 0.0)
        variance = residual + jnp.sum((features @ self.weight_root) ** 2, 1)
        return self.prior_mean + features @ self.weights, variance


@dataclasses.dataclass(frozen=True)
class _WithBasis:
    """A parameterization whose vector begins with the log variances of the basis weights."""

    inner: Any
    tying: np.ndarray  # (b, q): the basis weights' log variances are tying @ vector[:q]

    def split(self, vector: Array) -> tuple[Array, Array]:
        count = self.tying.shape[1]
        return jnp.exp(self.tying @ vector[:count]), vector[count:]

    def get_bounds(self, noise_floor: float) -> tuple[Array, Array]:
        (low, high), ones = self.inner.get_bounds(noise_floor), jnp.ones(self.tying.shape[1])
        return jnp.append(-22 * ones, low), jnp.append(7 * ones, high)

    def compute_penalty(self, vector: Array, sparsity: float) -> Array:
        log_variances, rest = jnp.split(vector, [self.tying.shape[1]])
        active = 0.5 * sparsity * jax.nn.softplus(log_variances - np.log(ACTIVE_VARIANCE))
        return jnp.append(active, self.inner.compute_penalty(rest, sparsity))

    def linearize(self, vector: Array, columns: Array) -> tuple:
        x, basis = jnp.split(columns, [columns.shape[1] - len(self.tying)], axis=1)
        variances, rest = self.split(vector)
        matrix, differentiate_inner = self.inner.linearize(rest, x)

        def differentiate(solution: CholeskySolution) -> tuple[Array, Array]:
            projection, whitened = solution.weights @ basis, basis.T @ solution.root
            gradient = 0.5 * variances * (projection**2 - jnp.sum(whitened**2, 1))
            directions = (self.tying.T * (variances * projection)) @ basis.T
            inner = differentiate_inner(solution)
            return jnp.append(gradient @ self.tying, inner[0]), jnp.vstack([directions, inner[1]])

        return matrix + (basis * variances) @ basis.T + 1.0, differentiate


@dataclasses.dataclass(frozen=True)
class Regressor:
    """The structure of a semiparametric GP. Its methods are pure, and serve one output.

    Attributes:
        input_dim: f.
        tying: (b, q): maps q hyperparameters to the log variances of the b basis weights.
        inducing_count: m.
        settings: Of the hyperparameter search.
        kernel: A tinygp kernel for standardized inputs, or None for squared-exponential ARD.
    """

    input_dim: int
    tying: np.ndarray
    inducing_count: int
    settings: FitSettings
    kernel: Any = None

    @property
    def _parameterization(self) -> _WithBasis:
        default = SquaredExponentials(self.settings.terms, self.input_dim)
        return _WithBasis(default if self.kernel is None else AnyKernel(self.kernel), self.tying)

    def init(self) -> Estimate:
        """An estimate that `search` does not start from."""
        size, zero = len(self._parameterization.get_bounds(1.0)[0]), jnp.zeros(())
        columns = jnp.zeros(self.input_dim + len(self.tying) + 1)
        return Estimate(jnp.zeros(size), columns, columns, zero - jnp.inf, zero, zero + 1)

    def search(
        self, data: Dataset, previous: Estimate | None = None, is_local: Array | bool = False
    ) -> tuple[Estimate, Array]:
        """Maximize eq. 7 from a ridge regression's solution, and from `previous` if given.

        If `is_local`, the target is known to suit no basis, and the kernel starts with all of it.

        Returns:
            The estimate, and each row's prediction (n,) from the other rows in the mask.
        """
        chex.assert_shape([data.x, data.basis], [(None, self.input_dim), (None, len(self.tying))])
        mean, std = compute_masked_mean_std(data.columns, data.mask)
        scale = jnp.where(std > 0, std, 1.0)
        standardized = (data.columns - mean) / scale
        columns, y = standardized[:, :-1], standardized[:, -1] * data.mask
        parameterization = self._parameterization
        coefficients, residual = fit_ridge(columns[:, self.input_dim :], y, data.mask)
        starts = self._get_start(coefficients, residual, is_local)[None]
        is_solved = residual < self.settings.noise_floor
        if previous is not None:
            # Near the fresh start, an input that was switched off can come back.
            warm = jnp.clip(
                previous.vector, starts[0] - WARM_START_RANGE, starts[0] + WARM_START_RANGE / 2
            )
            warm = jnp.where(jnp.isfinite(previous.log_likelihood) & ~is_solved, warm, starts[0])[
                None
            ]
            starts = jnp.vstack([starts, warm]) if len(y) <= MAX_RESTART_ROWS else warm
        vector = search_hyperparameters(
            parameterization, starts, columns, y, data.mask, self.settings, is_solved=is_solved
        )[0]

        matrix = parameterization.linearize(vector, columns)[0]
        solution, count = solve_cholesky(matrix, jnp.zeros(()), y, data.mask), data.mask.sum()
        precision = jnp.where(data.mask, jnp.sum(solution.root**2, 1), 1.0)
        error = scale[-1] * jnp.sqrt(jnp.sum((solution.weights / precision) ** 2) / count)
        # Hyperparameters tuned on the rows make eq. 9 too narrow. Akaike's factor corrects that for
        # a weight, a length scale and the choice of each input. Its second order counts only
        # the inputs that vary, and the intercept.
        ratio = 3 * self.input_dim / count
        ratio += jnp.minimum(3 * (1 + jnp.sum(std[: self.input_dim] > 0)) / count, 1.0) ** 2
        log_likelihood = solution.log_density / count - jnp.log(scale[-1])
        predictions = matrix @ solution.weights - solution.weights / precision
        estimate = Estimate(vector, mean, std, log_likelihood, error, 1 + ratio)
        return estimate, mean[-1] + scale[-1] * predictions

    def condition(self, estimate: Estimate, data: Dataset) -> SemiparametricPosterior:
        """The posterior given every row in the mask, at O(n m²) time.

        n is a multiple of `BLOCK_ROWS`, and at least m.
        """
        f, m = self.input_dim, self.inducing_count
        mean, scale = estimate.mean, jnp.where(estimate.std > 0, estimate.std, 1.0)
        variances, vector = self._parameterization.split(estimate.vector)
        # The data says nothing about the weight of a constant column, such as an untried action.
        variances = jnp.where(estimate.std[f:-1] > 0, variances, 1.0)
        y_scale = scale[-1] * jnp.sqrt(estimate.variance_scale)
        y_scale *= jnp.where(estimate.std[-1] > 0, 1.0, 1e-6 * (jnp.abs(mean[-1]) + 1e-6))
        kernel = self._parameterization.inner.build_kernel(vector, mean[:f], scale[:f], y_scale)
        jitter = JITTER * kernel(data.x[:1])[0]
        noise = jnp.exp(vector[-1]) * y_scale**2 + jitter

        inducing, used = _select_inducing(kernel, data, m, jitter)
        covariance = add_diagonal(kernel(inducing, inducing), jitter, used)
        inducing_root = compute_inverse_cholesky(covariance) * used
        weight_std = y_scale * jnp.append(jnp.sqrt(variances) / scale[f:-1], 1.0)
        whiten = block_diag(jnp.diag(weight_std), inducing_root)

        def accumulate(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            x, basis, y, mask = (a.reshape(-1, BLOCK_ROWS, *a.shape[1:])[index] for a in data)
            parts = basis - mean[f:-1], jnp.ones(BLOCK_ROWS), kernel(x, inducing)
            features = ((jnp.column_stack(parts) @ whiten) * mask[:, None]).T
            return sums[0] + features @ features.T, sums[1] + features @ (y - mean[-1])

        last_row, size = jnp.max(jnp.arange(len(data.y)) * data.mask), len(whiten)
        zeros = jnp.zeros((size, size)), jnp.zeros(size)
        gram, moment = lax.fori_loop(0, 1 + last_row // BLOCK_ROWS, accumulate, zeros)
        ridge = noise + 1e-14 * jnp.trace(gram)  # bounds the condition number
        root = compute_inverse_cholesky(add_diagonal(gram, ridge))
        weights, weight_root = whiten @ (root @ (moment @ root)), whiten @ root * jnp.sqrt(ridge)
        return SemiparametricPosterior(
            kernel, inducing, mean[f:-1], mean[-1], weights, noise, inducing_root, weight_root
        )

    def _get_start(self, coefficients: Array, residual: Array, is_local: Array | bool) -> Array:
        """The basis explains what a ridge regression can, and g the leave-one-out residual."""
        residual = jnp.where(
            is_local, 1.0, jnp.clip(residual, 100 * self.settings.noise_floor, 1.0)
        )
        squares = (1 - residual) * coefficients**2 + jnp.where(
            is_local, 1e-4, 0.1
        ) * residual / len(self.tying)
        log_variances = np.linalg.pinv(self.tying) @ jnp.log(squares)
        inner = self._parameterization.inner.get_start(
            jnp.where(is_local, LOCAL_LENGTHSCALE, 1.0), 0.05
        )
        amplitudes = self.settings.terms if self.kernel is None else 1
        return jnp.append(log_variances, inner.at[-1 - amplitudes :].add(jnp.log(residual)))


def fit_ridge(x: Array, y: Array, mask: Array, ridge: float = 1e-6) -> tuple[Array, Array]:
    """Coefficients (f, ...) and leave-one-out mean squared error (...) for centered x and y."""
    x = x * mask[:, None]
    count = mask.sum()
    # With few rows per column, shrink in proportion.
    penalty = ridge * count * (1 + 1e4 * (count < 2 * x.shape[1]))
    root = compute_inverse_cholesky(add_diagonal(x.T @ x, penalty))
    whitened = x @ root
    coefficients = root @ (whitened.T @ y)
    gain = mask / jnp.maximum(1 - jnp.sum(whitened**2, 1) - 1 / count, 1e-3)
    return coefficients, gain**2 @ (y - x @ coefficients) ** 2 / count


def _select_inducing(kernel: Any, data: Dataset, count: int, jitter: Array) -> tuple[Array, Array]:
    """Inducing inputs (count, f), and which (count,) are in use."""

    def select_pivots() -> tuple[Array, Array]:
        rows = rank_rows(data.x, data.mask, 4 * count)
        x, mask = data.x[rows], data.mask[rows]
        covariance = kernel(x, x)
        pivots, variance = select_cholesky_pivots(lambda i: covariance[i], kernel(x) * mask, count)
        return x[pivots], variance > jitter

    first_rows = data.x[:count], data.mask[:count]
    if len(data.y) == count:
        return first_rows
    return lax.cond(data.mask[count:].any(), select_pivots, lambda: first_rows)
