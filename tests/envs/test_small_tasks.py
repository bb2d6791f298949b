import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from jaxmarl_gp.envs import CartPole, DoublePendulum, Tug
from jaxmarl_gp.types import Transitions

SAMPLE_COUNT = 4000
pytestmark = pytest.mark.usefixtures("x64")


def step_batch(env, states, actions):
    keys = jax.random.split(jax.random.key(0), len(states))
    return map(np.asarray, jax.jit(jax.vmap(env.step))(states, actions, keys))


def compute_cart_pole_derivative(_, state, u):
    _, v, angle, angular_velocity = state
    m, length = 0.5, 0.5
    coupling = m * length / 2 * np.cos(angle)
    inertia = [[0.5 + m, coupling], [coupling, m * length**2 / 3]]
    forces = (
        np.array([u[0] - 0.1 * v, 0])
        + m * length / 2 * np.sin(angle) * np.r_[angular_velocity**2, -9.82]
    )
    a = np.linalg.solve(inertia, forces)
    return [v, a[0], angular_velocity, a[1]]


def test_cart_pole_follows_its_lagrangian_with_observation_noise():
    rng = np.random.default_rng(0)
    states, actions = (
        rng.uniform(-1, 1, (SAMPLE_COUNT, 4)) * [1, 3, 2, 5],
        rng.uniform(-12, 12, (SAMPLE_COUNT, 1)),
    )
    next_states, obs, reward, _ = step_batch(CartPole(), states, actions)
    for state, u, result in zip(states[:20], actions.clip(-10, 10), next_states, strict=False):
        exact = solve_ivp(compute_cart_pole_derivative, (0, 0.1), state, args=(u,), rtol=1e-10).y[
            :, -1
        ]
        np.testing.assert_allclose(result, exact, atol=1e-4)
    np.testing.assert_allclose(np.sin(obs - next_states).std(0), 0.01, rtol=0.05)
    tip = next_states[:, 0] - 0.5j * np.exp(1j * next_states[:, 2])
    np.testing.assert_allclose(reward, np.exp(-8 * abs(tip - 0.5j) ** 2) - 1, atol=1e-12)


def test_double_pendulum_energy_change_equals_input_work():
    def compute_energy(state):
        angles, angular_velocities = state[:, ::2], state[:, 1::2]
        rods = 0.5j * np.exp(1j * angles)
        centers = np.cumsum(rods, 1) - rods / 2
        speeds = np.cumsum(rods * angular_velocities, 1) - rods * angular_velocities / 2
        return 0.5 * (
            9.82 * centers.imag + abs(speeds) ** 2 / 2 + 0.25 / 24 * angular_velocities**2
        ).sum(1)

    rng = np.random.default_rng(0)
    states, torques = rng.uniform(-3, 3, (200, 4)), rng.uniform(-2, 2, (200, 2))
    next_states, _, reward, _ = step_batch(DoublePendulum(), states, torques)
    work = (torques * (next_states - states)[:, ::2]).sum(1)
    np.testing.assert_allclose(
        compute_energy(next_states) - compute_energy(states), work, atol=1e-4
    )
    tip = 0.5j * np.exp(1j * next_states[:, ::2]).sum(1)
    np.testing.assert_allclose(reward, np.exp(-2 * abs(tip - 1j) ** 2) - 1, atol=1e-12)


@pytest.mark.parametrize(
    ("near", "expected"),
    [(np.r_[20:30], (1, 21)), (np.r_[21:30], (0, 30)), (np.r_[0:9, 10:19], (0, 30))],
)
def test_success_requires_ten_consecutive_steps_near_the_target(near, expected):
    states = np.tile([0.081, 0, np.pi, 0], (30, 1))
    states[near, 0] = 0.079
    reward, valid = CartPole().reward(None, None, states), np.ones(30, bool)
    assert CartPole().judge(Transitions(None, None, reward, None, None, None, valid)) == expected


def test_tug_has_its_stated_expectation_and_optimum():
    env, state = Tug(), np.array([0.4])
    _, next_states, reward, _ = step_batch(
        env, np.tile(state, (SAMPLE_COUNT, 1)), np.full((SAMPLE_COUNT, 1), 0.5)
    )
    np.testing.assert_allclose(next_states, 0.9)
    assert reward.std() > 0.3
    assert reward.mean() == pytest.approx(-(0.6**2) - 0.1, abs=0.02)
    moves = np.linspace(-2, 2, 41)[:, None]
    expected = np.asarray(env.expected_reward(state, moves))
    assert expected[25] == pytest.approx(-0.46)
    assert (moves[expected.argmax(), 0], expected.max()) == pytest.approx((-0.1, -0.1))
