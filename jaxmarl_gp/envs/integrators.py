"""Integration of ordinary differential equations."""

from collections.abc import Callable

import jax
from jax import Array


def integrate_rk4(
    derivative: Callable[[Array], Array], state: Array, duration: float, substeps: int = 10
) -> Array:
    """The state after `duration`, by the classical fourth-order Runge-Kutta method."""
    h = duration / substeps

    def advance_substep(_: int, x: Array) -> Array:
        k1 = derivative(x)
        k2 = derivative(x + h / 2 * k1)
        k3 = derivative(x + h / 2 * k2)
        k4 = derivative(x + h * k3)
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return jax.lax.fori_loop(0, substeps, advance_substep, state)
