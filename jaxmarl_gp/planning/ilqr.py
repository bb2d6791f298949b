"""Iterative LQR with bounded controls (Tassa, Mansard and Todorov, 2014), as a maximization."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

STEP_SIZES = (1.0, 0.5, 0.2, 0.05)
BATCH_SIZE = 4
# Damping and tolerance are relative to the largest gradient, so they have no units.
INITIAL_DAMPING, MIN_DAMPING, MAX_DAMPING = 0.02, 1e-3, 1e3
TOLERANCE = 2e-3


class OptimalControlProblem(NamedTuple):
    """A deterministic problem over states (n,) and controls (m,)."""

    step: Callable[[Array, Array], Array]  # the next state
    # (state, control, next state, stage parameters) to the reward and the discount
    stage_reward: Callable[[Array, Array, Array, Any], tuple[Array, Array]]
    # (state, control) to a penalty, and the probability that the step goes as predicted. If it
    # does not, no more reward is earned. The curvature of both is ignored.
    assess_risk: Callable[[Array, Array], tuple[Array, Array]]
    terminal_value: Callable[[Array], Array]
    subtract: Callable[[Array, Array], Array]  # the difference of two states
    get_bounds: Callable[[Array], tuple[Array, Array]]  # of the control in a state
    state_scale: Array  # (n,) typical sizes; controls have a size of about 1
    stage_parameters: Any = None  # arrays (h, ...)


class Trajectory(NamedTuple):
    """At step t and state x, the control is controls[t] + gains[t] @ (x − states[t])."""

    states: Array  # (h + 1, n)
    controls: Array  # (h, m)
    gains: Array  # (h, m, n)
    total_reward: Array  # () discounted, with the terminal value

    @classmethod
    def from_controls(cls, controls: Array, state_dim: int) -> "Trajectory":
        """An open-loop policy, yet to be rolled out."""
        states = jnp.zeros((len(controls) + 1, state_dim))
        gains = jnp.zeros((*controls.shape, state_dim))
        return cls(states, controls, gains, jnp.array(-jnp.inf))


class Solution(NamedTuple):
    trajectory: Trajectory
    # Q at the first state is about gradient·δ − ½ δᵀ curvature δ, for δ = control − center.
    center: Array  # (m,)
    gradient: Array  # (m,)
    curvature: Array  # (m, m)
    converged: Array  # () bool


def rollout(problem: OptimalControlProblem, policy: Trajectory, start: Array) -> Trajectory:
    """The trajectory of a feedback policy from a start (n,)."""
    chex.assert_shape(policy.gains, (*policy.controls.shape, len(start)))

    def advance(state: Array, node: tuple[Array, Array, Array]) -> tuple[Array, tuple]:
        reference, control, gain = node
        control += (gain * problem.subtract(state, reference)).sum(1)
        control = jnp.clip(control, *problem.get_bounds(state))
        return (next_state := problem.step(state, control)), (next_state, control)

    nodes = policy.states[:-1], policy.controls, policy.gains
    next_states, controls = lax.scan(advance, start, nodes)[1]
    states = jnp.vstack([start, next_states])
    return Trajectory(
        states, controls, policy.gains, evaluate_trajectory(problem, states, controls)
    )


def evaluate_trajectory(problem: OptimalControlProblem, states: Array, controls: Array) -> Array:
    """The total reward () along states (h + 1, n) and controls (h, m); −inf unless finite."""
    rewards, discounts = _evaluate_stages(problem, states, controls)
    total = jnp.append(rewards, problem.terminal_value(states[-1])) @ jnp.cumprod(
        jnp.append(1.0, discounts)
    )
    return jnp.where(jnp.isfinite(total), total, -jnp.inf)


def select_best(trajectories: Trajectory) -> Trajectory:
    """The one with the highest reward, of trajectories stacked on a leading axis."""
    return jax.tree.map(lambda leaf: leaf[trajectories.total_reward.argmax()], trajectories)


def select_guess(
    problem: OptimalControlProblem, guesses: Trajectory, start: Array, count: Any
) -> Trajectory:
    """The best rollout from a start (n,) of the first `count` stacked policies, 4 at a time."""
    batches = jax.tree.map(lambda leaf: leaf.reshape(-1, BATCH_SIZE, *leaf.shape[1:]), guesses)

    def try_batch(index: Array, best: Trajectory) -> Trajectory:
        batch = jax.tree.map(lambda leaf: leaf[index], batches)
        candidate = select_best(jax.vmap(lambda guess: rollout(problem, guess, start))(batch))
        return optax.tree.where(candidate.total_reward >= best.total_reward, candidate, best)

    empty = Trajectory.from_controls(jnp.zeros_like(guesses.controls[0]), len(start))
    return lax.fori_loop(0, count // BATCH_SIZE, try_batch, empty)


def solve_ilqr(
    problem: OptimalControlProblem, guess: Trajectory, start: Array, max_iterations: Any
) -> Solution:
    """A trajectory from a start (n,) that is no worse than `guess`.

    A guess that is no rollout from there must have a total reward of −inf.
    """

    def iterate(carry: tuple[Solution, Array, Array]) -> tuple[Solution, Array, Array]:
        (nominal, *_), damping, count = carry
        feedforward, gains, first_q, gradient_scale = _run_backward_pass(problem, nominal, damping)
        nominal = nominal._replace(gains=gains)

        def take_step(size: Array) -> Trajectory:
            policy = nominal._replace(controls=nominal.controls + size * feedforward)
            return rollout(problem, policy, start)

        candidates = jax.vmap(take_step)(jnp.array(STEP_SIZES))
        index = candidates.total_reward.argmax()
        gain = candidates.total_reward - nominal.total_reward
        improves = gain[index] > 0
        converged = jnp.abs(gain).max() <= TOLERANCE * gradient_scale
        factor = jnp.where(improves, 0.3 / jnp.array(STEP_SIZES)[index] ** 0.7, 8.0)
        trajectory = optax.tree.where(improves, select_best(candidates), nominal)
        solution = Solution(trajectory, nominal.controls[0], *first_q, converged)
        return solution, jnp.clip(damping * factor, MIN_DAMPING, MAX_DAMPING), count + 1

    zeros = jnp.zeros_like(guess.controls[0])
    first = Solution(guess, zeros, zeros, jnp.diag(zeros), jnp.array(False))
    return lax.while_loop(
        lambda carry: ~carry[0].converged & (carry[2] < max_iterations),
        iterate,
        (first, jnp.array(INITIAL_DAMPING), jnp.array(0)),
    )[0]


def _evaluate_stages(problem: OptimalControlProblem, states: Array, controls: Array) -> tuple:
    """The expected rewards (h,) and the discounts (h,), both with the risk included."""
    steps = states[:-1], controls, states[1:], problem.stage_parameters
    rewards, discounts = jax.vmap(problem.stage_reward)(*steps)
    penalties, confidences = jax.vmap(problem.assess_risk)(*steps[:2])
    return confidences * rewards - penalties, confidences * discounts


def _run_backward_pass(
    problem: OptimalControlProblem, nominal: Trajectory, damping: Array
) -> tuple[Array, Array, tuple[Array, Array], Array]:
    """Feedforward terms (h, m) and gains (h, m, n) for a quadratic model about the trajectory.

    Also returns the gradient and curvature of the first Q, and the largest gradient. Inside,
    states are in units of their scale.
    """
    (states, controls, *_), scale, n = nominal, problem.state_scale, nominal.states.shape[1]
    rewards, discounts = _evaluate_stages(problem, states, controls)
    last_value, *terminal = _quadratize(lambda d: problem.terminal_value(states[-1] + scale * d), n)
    future_values = lax.scan(
        lambda value, stage: (stage[0] + stage[1] * value, value),
        last_value,
        (rewards, discounts),
        reverse=True,
    )[1]

    def expand(
        state: Array, control: Array, next_state: Array, parameters: Any, future: Array
    ) -> tuple:
        def perturb(delta: Array) -> tuple[Array, Array]:
            return state + scale * delta[:n], control + delta[n:]

        size = n + len(control)
        jacobian = _zero_non_finite(
            jax.jacfwd(lambda d: problem.step(*perturb(d)))(jnp.zeros(size))
        )

        def evaluate(delta: Array) -> Array:
            reached = next_state + jacobian @ delta
            reward, discount = problem.stage_reward(*perturb(delta), reached, parameters)
            return reward + discount * future

        def add_risk(delta: Array) -> tuple[Array, Array]:
            penalty, confidence = problem.assess_risk(*perturb(delta))
            return confidence * value - penalty, confidence

        value, gradient, curvature = _quadratize(evaluate, size)
        risk_gradient, confidence = jax.grad(add_risk, has_aux=True)(jnp.zeros(size))
        gradient = confidence * gradient + _zero_non_finite(risk_gradient)
        bound_gains = jax.jacfwd(lambda delta: problem.get_bounds(state + scale * delta))(
            jnp.zeros(n)
        )
        bounds = [bound - control for bound in problem.get_bounds(state)]
        return jacobian / scale[:, None], gradient, confidence * curvature, bounds, bound_gains

    jacobians, gradients, curvatures, *bounds = jax.vmap(expand)(
        states[:-1], controls, states[1:], problem.stage_parameters, future_values
    )
    gradient_scale = jnp.maximum(jnp.abs(gradients).max(), jnp.abs(terminal[0]).max())
    # Damping pulls toward the nominal trajectory, so it does not move the optimum.
    ridge = damping * gradient_scale + 1e-12 * jnp.abs(curvatures).max() + 1e-200
    curvatures += ridge * jnp.eye(gradients.shape[1])

    def take_riccati_step(value: tuple[Array, Array], stage: tuple) -> tuple:
        jacobian, gradient, curvature, discount, bounds = stage
        gradient += discount * value[0] @ jacobian
        curvature += discount * jacobian.T @ value[1] @ jacobian
        feedforward, gain = _solve_box_qp(
            gradient[n:], curvature[n:, n:], curvature[n:, :n], *bounds
        )
        closed_loop = jnp.vstack([jnp.eye(n), gain])
        value_gradient = (gradient - curvature[:, n:] @ feedforward) @ closed_loop
        value = value_gradient, closed_loop.T @ (curvature + curvature.T) @ closed_loop / 2
        return value, (feedforward, gain / scale, gradient[n:], curvature[n:, n:])

    stages = jacobians, gradients, curvatures, discounts, bounds
    last = terminal[0], terminal[1] + ridge * jnp.eye(n)
    results: tuple = lax.scan(take_riccati_step, last, stages, reverse=True)[1]
    feedforward, gains, gradient, curvature = jax.tree.map(_zero_non_finite, results)
    return feedforward, gains, (gradient[0], curvature[0]), gradient_scale


def _quadratize(function: Callable[[Array], Array], size: int) -> tuple[Array, Array, Array]:
    """The value and gradient at zero, and the negative Hessian made positive semi-definite."""

    def differentiate(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(function)(x)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(differentiate, has_aux=True)(jnp.zeros(size))
    return value, _zero_non_finite(gradient), _project_psd(_zero_non_finite(-hessian))


def _project_psd(matrix: Array) -> Array:
    """A modified Cholesky factorization (Gill and Murray, 1974), multiplied out.

    It leaves a positive semi-definite matrix unchanged, however small its eigenvalues.
    """
    bound = jnp.abs(matrix).max() + 1e-200

    def eliminate(index: Array, rest: Array) -> Array:
        column, is_pivot = rest[index], jnp.arange(len(matrix)) == index
        off_diagonal = jnp.where(is_pivot, 0.0, column)
        pivot = jnp.maximum(column[index], jnp.max(off_diagonal**2) / bound + 1e-14 * bound)
        column = jnp.where(is_pivot, pivot, column)
        return rest - column * (column / pivot)[:, None]

    # What remains is diagonal: the negative of the correction.
    return matrix - lax.fori_loop(0, len(matrix), eliminate, matrix)


def _solve_box_qp(
    gradient: Array, curvature: Array, cross: Array, bounds: list[Array], bound_gains: tuple
) -> tuple[Array, Array]:
    """The step (m,) to a quadratic's maximum within bounds, and its gain (m, n) by the state."""
    (low, high), m = bounds, len(gradient)

    def take_newton_step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        residual = gradient - curvature @ carry[0]
        free = ~jnp.where(residual > 0, carry[0] >= high - 1e-9, carry[0] <= low + 1e-9)
        matrix = jnp.where(free[:, None] & free, curvature, jnp.eye(m))
        solution = _solve_small(matrix, jnp.column_stack([residual, -cross]) * free[:, None])
        return jnp.clip(carry[0] + solution[:, 0], low, high), solution[:, 1:]

    start = jnp.zeros(m), jnp.zeros_like(cross)
    step, gain = lax.fori_loop(0, 1 if m == 1 else 3, take_newton_step, start, unroll=m == 1)
    gain = jnp.where((step <= low + 1e-9)[:, None], bound_gains[0], gain)
    return step, jnp.where((step >= high - 1e-9)[:, None], bound_gains[1], gain)


def _solve_small(matrix: Array, right: Array) -> Array:
    """Gauss-Jordan elimination for a positive definite matrix (m, m), and a right side (m, k).

    For the few inputs of a plant, calling LAPACK costs more than the arithmetic.
    """
    m, table = len(matrix), jnp.hstack([matrix, right])

    def eliminate(index: Array, table: Array) -> Array:
        row = table[index] / table[index, index]
        return jnp.where(
            (jnp.arange(m) == index)[:, None], row, table - table[:, index, None] * row
        )

    return lax.fori_loop(0, m, eliminate, table, unroll=m <= 2)[:, m:]


def _zero_non_finite(values: Array) -> Array:
    """A user's reward may have no derivative at some points."""
    return jnp.where(jnp.isfinite(values), values, 0.0)
