"""The design of a linear controller: quadratic costs on a regressor, and the Riccati recursion."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.gp.linalg import call_lapack
from jaxmarl_gp.models.least_squares import (
    AffineDynamics,
    RegressorLayout,
    Standardization,
)
from jaxmarl_gp.objective import TrackingReward
from jaxmarl_gp.types import Spec

HORIZON = 100  # of the Riccati recursion, and the maximum for simulations on the model


def solve_riccati(transition: Array, cost: Array) -> Array:
    """The gain K (m, n) of u = K x, for x' = transition [x, u] and the cost [x, u] cost [x, u]."""
    n, size = transition.shape
    chex.assert_shape(cost, (size, size))

    def riccati_step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        Q = cost + transition.T @ carry[0] @ transition
        gain = -call_lapack(jnp.linalg.solve, Q[n:, n:], Q[n:, :n])
        policy = jnp.vstack([jnp.eye(n), gain])
        P = policy.T @ Q @ policy
        return (P + P.T) / 2, gain

    initial = jnp.zeros((n, n)), jnp.zeros((size - n, n))
    return jax.lax.fori_loop(0, HORIZON, riccati_step, initial)[1]


def make_tracking_cost(
    reward: TrackingReward,
    layout: RegressorLayout,
    standardization: Standardization,
    transition: Array,
) -> Array:
    identity, (mean, std) = layout.identity, standardization

    def unstandardize_map(matrix: Any, indices: tuple[int, ...]) -> Array:
        rows = np.array(indices)
        return std[rows, None] * matrix[rows] + mean[rows, None] * identity[layout.constant]

    errors = unstandardize_map(transition, reward.outputs)
    errors -= unstandardize_map(identity, reward.setpoints)
    changes = identity[layout.action] - identity[layout.previous_actions[0]]
    changes *= layout.action_scaling[1][:, None]
    return errors.T @ errors + reward.action_change_weight * changes.T @ changes


def make_action_penalty(layout: RegressorLayout, weights: Array, cost: Array) -> Array:
    """The quadratic form |u − u_ss|², for the equilibrium action u_ss of least `cost`."""
    spec, identity = layout.spec, layout.identity
    controlled = np.setdiff1d(np.arange(spec.state_dim), spec.exogenous)
    # At an equilibrium all lags are equal. Rows: the unknowns, and the given values.
    actions = identity[layout.action] + identity[layout.previous_actions].sum(0)
    obs = identity[layout.obs].sum(0)
    free = np.vstack([actions, obs[controlled]])
    given = np.vstack([obs[list(spec.exogenous)], identity[layout.constant]])
    objective = cost + 1e6 * weights.T @ weights + 1e-6 * identity  # penalizes any change of state
    target = -call_lapack(jnp.linalg.solve, free @ objective @ free.T, free @ objective @ given.T)
    selection = identity[[*spec.exogenous, layout.constant]]
    deviation = identity[layout.action] - target[: spec.action_dim] @ selection
    return deviation.T @ deviation


def simulate_cost(
    layout: RegressorLayout,
    dynamics: AffineDynamics,
    cost: Array,
    gain: Array,
    histories: Array,
    key: Array,
) -> Array:
    """The total cost of the constrained controller on the model, from histories (p, size)."""
    spec, (center, radius) = layout.spec, layout.action_scaling
    transition = layout.make_transition_matrix(dynamics.weights)

    def advance_histories(histories: Array, noise: Array) -> tuple[Array, Array]:
        previous = center + radius * histories[:, layout.previous_actions[0]]
        actions = project_action(spec, center + radius * (histories @ gain.T), previous)
        regressors = jnp.hstack([histories, layout.standardize_action(actions)])
        histories = (regressors @ transition.T).at[:, : spec.state_dim].add(noise)
        return histories, (regressors @ cost * regressors).sum()

    shape = min(spec.trial_steps, HORIZON), len(histories), spec.state_dim
    noise = jnp.sqrt(dynamics.variance) * jax.random.normal(key, shape)
    return jax.lax.scan(advance_histories, histories, noise)[1].sum()


def project_action(spec: Spec, action: Array, previous_action: Array) -> Array:
    return spec.constrain_action(jnp.round(action) if spec.discrete else action, previous_action)
