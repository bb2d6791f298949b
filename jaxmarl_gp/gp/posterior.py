"""A GP conditioned on data: exactly (eqs. 8 and 9), or through inducing points."""

import dataclasses
import enum
from typing import Any, Self

import jax
import jax.numpy as jnp
import tinygp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarl_gp.gp.blocked_cholesky import Panel
from jaxmarl_gp.gp.likelihood import Hyperparameters
from jaxmarl_gp.gp.linalg import solve_cholesky
from jaxmarl_gp.gp.precision import with_float64

ROW_BATCH_SIZE = 512  # bounds the memory of large predictions and sparse fits


class FitStatus(enum.IntEnum):
    CONVERGED = 0
    OUT_OF_STEPS = 1  # usable: the best hyperparameters found so far
    FAILED = 2  # the data or the factorization was not finite


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """A GP over n support points, in the units of the data.

    With k the kernel between a query and the support points, the mean is prior_mean + k·weights
    (eq. 8) and the variance is the prior's minus ‖k root‖² (eq. 9). The support points are the
    training inputs if `exact`, and inducing points if not. An exact GP keeps its Cholesky factor
    as `panels`, which costs half as much as the root.
    """

    kernel: Any  # a tinygp kernel
    prior_mean: Array  # ()
    noise_variance: Array  # () never below the noise floor
    jitter: Array  # () added to the noise to keep the factorization stable
    inputs: Array  # (n, d)
    mask: Array  # (n,) bool; the other rows have zero weight
    weights: Array  # (n,)
    root: Any  # (n, n), for an exact GP None until `restore_root`
    log_likelihood: Array  # () eq. 7 on at most `exact_limit` rows
    status: Array  # () a FitStatus
    panels: tuple[Panel, ...] | None = None
    exact: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def hyperparameters(self) -> Hyperparameters:
        """Those of a squared-exponential kernel."""
        return Hyperparameters(self.kernel.lengthscales, self.kernel.variance, self.noise_variance)

    def mean(self, x: Array) -> Array:
        """Eq. 8 at inputs (m, d). A pure function."""
        return self.prior_mean + self.kernel(x, self.inputs) @ self.weights

    def mean_and_variance(self, x: Array) -> tuple[Array, Array]:
        """Eqs. 8 and 9 at inputs (m, d). A pure function."""
        if self.panels is None:
            k = self.kernel(x, self.inputs)
            mean, explained = k @ self.weights, jnp.sum((k @ self.restore_root().root) ** 2, 1)
        else:
            mean, explained = self._substitute_forward(x, self.panels)
        return self.prior_mean + mean, jnp.maximum(self.kernel(x) - explained, 0.0)

    def _substitute_forward(self, x: Array, panels: tuple[Panel, ...]) -> tuple[Array, Array]:
        """k·weights and ‖L⁻¹k‖² (m,) at inputs (m, d), one panel of L at a time."""
        whitened, mean, explained = jnp.zeros((0, len(x))), jnp.zeros(len(x)), jnp.zeros(len(x))
        for left, root in panels:
            rows = slice(len(whitened), len(whitened) + len(root))
            k = self.kernel(self.inputs[rows], x)
            part = (root * self.mask[rows]).T @ (k - left @ whitened if rows.start else k)
            mean += self.weights[rows] @ k
            explained += jnp.ones(len(part)) @ part**2
            whitened = jnp.vstack([whitened, part])
        return mean, explained

    @with_float64
    def predict(self, x: ArrayLike) -> tuple[Array, Array]:
        """The mean and variance (...,) of the latent function at inputs (..., d)."""
        x, d = jnp.asarray(x, float), self.inputs.shape[-1]
        if d == 1 and x.ndim < 2:
            x = x[..., None]
        if x.shape[-1:] != (d,):
            raise ValueError(f"the GP was fitted to inputs of shape (n, {d}), not {x.shape}")
        mean, variance = map_row_batches(Posterior.mean_and_variance, self, x.reshape(-1, d))
        return mean.reshape(x.shape[:-1]), variance.reshape(x.shape[:-1])

    def to_tinygp(self) -> tinygp.GaussianProcess:
        """The fitted process over the training inputs. Use it with float64 on.

        Its `condition(y, x_new)` gives this posterior.
        """
        if not self.exact:
            raise ValueError("tinygp has no inducing points: fit with a larger `exact_limit`")
        noise, mean = self.noise_variance + self.jitter, jnp.asarray(self.prior_mean)
        return tinygp.GaussianProcess(self.kernel, self.inputs[self.mask], diag=noise, mean=mean)

    def drop_root(self) -> Self:
        """The posterior without its factors of order n², if `restore_root` can recompute it."""
        return dataclasses.replace(self, root=None, panels=None) if self.exact else self

    def restore_root(self) -> Self:
        if self.root is not None:
            return self
        matrix, noise = self.kernel(self.inputs, self.inputs), self.noise_variance + self.jitter
        return dataclasses.replace(
            self, root=solve_cholesky(matrix, noise, self.weights, self.mask).root
        )


@jax.jit(static_argnums=0)
def map_row_batches(function: Any, model: Any, *rows: Array) -> Any:
    """`function(model, *rows)` on arrays (m, ...), a bounded number of rows at a time."""
    count = len(rows[0])
    if count <= ROW_BATCH_SIZE:
        return function(model, *rows)
    results = lax.map(lambda batch: function(model, *batch), [split_row_batches(a) for a in rows])
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], results)


def split_row_batches(rows: Array) -> Array:
    """(m, ...) as (batches, ROW_BATCH_SIZE, ...), padded with zeros."""
    padding = [(0, -len(rows) % ROW_BATCH_SIZE)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(-1, ROW_BATCH_SIZE, *rows.shape[1:])
