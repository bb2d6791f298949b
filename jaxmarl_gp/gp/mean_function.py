"""The posterior means of semiparametric GPs, arranged for long rollouts and their derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.kernel import SquaredExponential
from jaxmarl_gp.gp.semiparametric import SemiparametricPosterior

AFFINE_TOLERANCE = 0.5  # of the noise's standard deviation
GROUP_BOUNDARIES = (4, 12)  # among the outputs, with those that need their kernel first


class KernelSums(NamedTuple):
    """Σ weights · k(x, inducing) for g of e outputs. All exponents are one product with a table."""

    table: Array  # (2f + 1, g, terms · m)
    weights: Array  # (g, terms · m)
    selection: Array  # (e, g) one-hot columns; zero for a sum that is not used
    is_used: Array  # () bool: if false, nothing is computed

    def evaluate_terms(self, x: Array) -> Array:
        exponents = jnp.hstack([x, x**2, 1.0]) @ self.table.reshape(len(self.table), -1)
        return jnp.exp(exponents).reshape(self.weights.shape) * self.weights

    def evaluate(self, x: Array) -> Array:
        """The sums (e,) at an input (f,)."""
        return self.selection @ self.evaluate_terms(x).sum(1)

    def linearize(self, x: Array) -> tuple[Array, Array]:
        """The sums (e,), and their Jacobian (e, f), which costs one more product."""
        terms = self.evaluate_terms(x)
        linear, square = jnp.split(jnp.einsum("gn,fgn->gf", terms, self.table[:-1]), 2, axis=1)
        return self.selection @ terms.sum(1), self.selection @ (linear + 2 * square * x)


class MeanFunction(NamedTuple):
    """Eq. 8 of e stacked posteriors at one input. Only the inputs can be differentiated.

    Where an output's kernel part is affine on the data, its tangent replaces it.
    """

    origin: Array  # (f,)
    groups: tuple[KernelSums, ...]  # of x − origin
    weights: Array  # (e, f + b) of x − origin and of the basis
    constant: Array  # (e,)

    @classmethod
    def from_posteriors(cls, outputs: SemiparametricPosterior) -> "MeanFunction":
        assert isinstance(outputs.kernel, SquaredExponential)
        (e, m, f), origin = outputs.inducing.shape, outputs.inducing[0, 0]
        precision = outputs.kernel.lengthscales.reshape(e, -1, 1, f) ** -2
        inducing = outputs.inducing - origin
        linear = precision * inducing[:, None]
        offset = -0.5 * jnp.sum(linear * inducing[:, None], -1, keepdims=True)
        columns = linear, jnp.broadcast_to(-precision / 2, linear.shape), offset
        table = jnp.moveaxis(jnp.concatenate(columns, -1), -1, 0).reshape(2 * f + 1, e, -1)
        weights = outputs.kernel.variance.reshape(e, -1, 1) * outputs.weights[:, None, -m:]
        kernels = KernelSums(table, weights.reshape(e, -1), jnp.eye(e), jnp.array(True))
        level, slope = kernels.linearize(jnp.zeros(f))

        def is_affine_output(one: tuple) -> Array:
            gp, points, level, slope = one
            sums = gp.kernel(gp.inducing, gp.inducing) @ gp.weights[-m:]
            squares = (sums - level - points @ slope) ** 2 * (gp.weights[-m:] != 0)
            return squares.max() <= AFFINE_TOLERANCE**2 * gp.noise_variance

        is_affine = lax.map(is_affine_output, (outputs, inducing, level, slope))
        basis_weights, constant = outputs.weights[:, : -m - 1], outputs.weights[:, -m - 1]
        constant += outputs.prior_mean - jnp.sum(basis_weights * outputs.basis_mean, 1)
        return cls(
            origin,
            _split_groups(kernels._replace(selection=jnp.diag(1.0 - is_affine)), e),
            jnp.hstack([is_affine[:, None] * slope, basis_weights]),
            constant + is_affine * level,
        )

    def __call__(self, x: Array, basis: Array) -> Array:
        """The means (e,) at an input (f,) with basis values (b,)."""
        x = x - self.origin
        parametric = self.constant + self.weights @ jnp.append(x, basis)
        return sum((_sum_kernels(group, x) for group in self.groups), parametric)

    def select(self, outputs: Array) -> "MeanFunction":
        """The function of some outputs (r,)."""
        tables, weights, selections, flags = zip(*self.groups, strict=True)
        selection = jnp.hstack(selections)[outputs]
        kernels = KernelSums(jnp.hstack(tables), jnp.vstack(weights), selection, flags[0])
        groups = _split_groups(kernels, len(outputs))
        return MeanFunction(self.origin, groups, self.weights[outputs], self.constant[outputs])


def _split_groups(kernels: KernelSums, count: int) -> tuple[KernelSums, ...]:
    """Groups of `count` sums in all. The used ones come first, so later groups are skipped."""
    is_used = kernels.selection.any(0)
    order = jnp.argsort(~is_used, stable=True)[:count]
    return tuple(
        KernelSums(
            kernels.table[:, group],
            kernels.weights[group],
            kernels.selection[:, group],
            is_used[group[0]],
        )
        for group in jnp.split(order, [n for n in GROUP_BOUNDARIES if 2 * n <= count])
    )


@jax.custom_jvp
def _sum_kernels(kernels: KernelSums, x: Array) -> Array:
    zeros = jnp.zeros(len(kernels.selection))
    return lax.cond(kernels.is_used, lambda: kernels.evaluate(x), lambda: zeros)


@_sum_kernels.defjvp
def _sum_kernels_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    kernels, x = primals
    zeros = jnp.zeros(len(kernels.selection)), jnp.zeros((len(kernels.selection), len(x)))
    sums, jacobian = lax.cond(kernels.is_used, lambda: kernels.linearize(x), lambda: zeros)
    return sums, jacobian @ tangents[1]
