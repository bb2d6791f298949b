import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxmarl_gp.planning.ilqr import OptimalControlProblem, Trajectory, rollout, solve_ilqr

pytestmark = pytest.mark.usefixtures("x64")
STEPS, START = 12, np.array([1.0, -0.5])
A, B = np.array([[1.0, 0.3], [0.1, 1.0]]), np.array([[0.0, 0.1], [0.3, 0.1]])
DISCOUNT, CONTROL_COST = 0.95, 0.05
CONFIDENCE = 0.98  # it scales each reward and discount, which the problem compensates


def build_problem(bound):
    return OptimalControlProblem(
        step=lambda x, u: A @ x + B @ u,
        stage_reward=lambda x, u, y, _: (
            (-y @ y - CONTROL_COST * u @ u) / CONFIDENCE,
            jnp.array(DISCOUNT / CONFIDENCE),
        ),
        assess_risk=lambda x, u: (jnp.zeros(()), jnp.array(CONFIDENCE)),
        terminal_value=lambda x: jnp.zeros(()),
        subtract=jnp.subtract,
        get_bounds=lambda x: (jnp.full(2, -bound), jnp.full(2, bound)),
        state_scale=np.array([0.5, 2.0]),
    )


@jax.jit
def solve(bound):
    problem, guess = build_problem(bound), Trajectory.from_controls(jnp.zeros((STEPS, 2)), 2)
    return solve_ilqr(problem, rollout(problem, guess, START), START, 25).trajectory


def compute_cost(controls, x=START):
    total = 0.0
    for t, u in enumerate(np.reshape(np.array(controls), (STEPS, 2))):
        x = A @ x + B @ u
        total += DISCOUNT**t * (x @ x + CONTROL_COST * u @ u)
    return total


def test_unconstrained_solution_equals_the_riccati_solution():
    value = np.zeros((2, 2))
    for _ in range(STEPS):
        cost = np.eye(2) + DISCOUNT * value
        gain = -np.linalg.solve(CONTROL_COST * np.eye(2) + B.T @ cost @ B, B.T @ cost @ A)
        value = A.T @ cost @ (A + B @ gain)
    trajectory = solve(1e3)
    np.testing.assert_allclose(-trajectory.total_reward, START @ value @ START, rtol=1e-4)
    np.testing.assert_allclose(trajectory.controls[0], gain @ START, atol=0.01)
    np.testing.assert_allclose(trajectory.gains[0], gain, atol=0.1)  # the damping remains


def test_bounded_solution_has_the_cost_of_scipys():
    best = scipy.optimize.minimize(compute_cost, np.zeros(2 * STEPS), bounds=[(-1, 1)] * 2 * STEPS)
    trajectory = solve(1.0)
    assert np.abs(trajectory.controls).max() == 1
    costs = [-trajectory.total_reward, compute_cost(trajectory.controls)]
    np.testing.assert_allclose(costs, best.fun, rtol=1e-4)


def test_feedback_costs_less_than_open_loop_controls_from_another_start():
    trajectory, start = solve(1.0), START + 0.1
    closed_loop = jax.jit(lambda: rollout(build_problem(1.0), trajectory, start))()
    assert -closed_loop.total_reward < 0.7 * compute_cost(trajectory.controls, start)
