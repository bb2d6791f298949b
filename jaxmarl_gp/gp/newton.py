"""A bounded Newton method on optax, for objectives that come with their own curvature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxmarl_gp.gp.linalg import compute_inverse_cholesky

MAX_STEP = 2.0  # in the logarithm of a hyperparameter


class QuadraticModel(NamedTuple):
    """An objective's quadratic model about a point."""

    loss: Array  # ()
    gradient: Array  # (p,)
    curvature: Array  # (p, p), positive semi-definite


def scale_by_curvature() -> optax.GradientTransformationExtraArgs:
    """Solve (curvature + damping · diag |gradient|) step = gradient.

    A hyperparameter on its way to zero or infinity has a gradient but almost no curvature. Damping
    by the gradient keeps its step near 1 / damping, and vanishes at the optimum.
    """

    def update(
        gradient: Any, state: Any, params: Any = None, *, curvature: Array, damping: Array
    ) -> tuple[Array, Any]:
        damped = curvature + jnp.diag(damping * (jnp.abs(gradient) + 1e-4))
        root = compute_inverse_cholesky(damped)
        return root @ (gradient @ root), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)  # type: ignore[arg-type]


class NewtonState(NamedTuple):
    best: Array  # (p,)
    local: QuadraticModel  # about the best point
    proposal: Array  # (p,)
    damping: Array  # ()
    steps: Array  # ()
    converged: Array  # () bool


def minimize(
    objective: Callable[[Array], QuadraticModel],
    start: Array,
    bounds: tuple[Array, Array],
    max_steps: int | Array,
    tolerance: float,
) -> NewtonState:
    """Minimize from `start` (p,) within `bounds` until the predicted decrease is below `tolerance`.

    A step that does not lower the loss is rejected, so the result is never worse than the start.
    """
    optimizer = optax.chain(scale_by_curvature(), optax.clip(MAX_STEP), optax.scale(-1.0))
    low, high = bounds

    def step(state: NewtonState) -> NewtonState:
        candidate = objective(state.proposal)
        accepted = (candidate.loss < state.local.loss) & jnp.isfinite(candidate.curvature).all()
        best, local = optax.tree.where(accepted, (state.proposal, candidate), state[:2])
        damping = jnp.where(accepted, jnp.maximum(state.damping / 2, 0.4), state.damping * 6)
        free = ~jnp.where(local.gradient > 0, best <= low, best >= high)
        gradient, curvature = local.gradient * free, local.curvature * (free[:, None] & free)
        update, _ = optimizer.update(
            gradient, optimizer.init(best), curvature=curvature, damping=damping
        )
        proposal = optax.projections.projection_box(optax.apply_updates(best, update), low, high)
        predicted_decrease = jnp.abs(gradient @ update)
        converged = ~(predicted_decrease > tolerance)
        return NewtonState(best, local, proposal, damping, state.steps + 1, converged)

    unevaluated = QuadraticModel(jnp.array(jnp.inf), jnp.zeros_like(start), jnp.eye(len(start)))
    start = jnp.clip(start, low, high)
    first = NewtonState(start, unevaluated, start, jnp.array(1.0), jnp.array(0), jnp.array(False))
    return lax.while_loop(lambda s: ~s.converged & (s.steps < max_steps), step, first)
