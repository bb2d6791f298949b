import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from jaxmarl_gp.envs import MultiCartPole, MultiCartPoleTeam, Push, Seat, make
from jaxmarl_gp.types import Transitions

pytestmark = pytest.mark.usefixtures("x64")
apply_forces = jax.jit(MultiCartPoleTeam().apply_forces)


def make_episode(next_obs, obs=None, action=None):
    n = len(next_obs)
    false_flags = np.zeros(n, bool)
    return Transitions(
        obs, action, np.zeros(n), next_obs, false_flags, np.ones(n, int), ~false_flags
    )


def sample_steps(env, state, action, n=4000):
    """One step from the same state, taken n times."""
    keys = jax.random.split(jax.random.key(0), n)
    next_state = jax.jit(jax.vmap(lambda key: env.step(env.make_state(state), action, key)[1]))(
        keys
    )
    return make_episode(next_state, jnp.tile(state, (n, 1)), jnp.tile(action, (n, 1)))


def compute_paper_derivative(_, state, forces):
    angle, angular_velocity = state[:2]
    sin, cos = np.sin(angle), np.cos(angle)
    rates = np.zeros(len(state) + 2)
    rates[:-2:2] = state[1::2]
    for cart in range(len(forces) - 1, 0, -1):
        rates[3 + 2 * cart] = forces[cart] / 2 + rates[5 + 2 * cart]
    drive = forces[0] + rates[5] + 0.05 * angular_velocity**2 * sin
    rates[1] = (9.81 * sin - cos * drive / 1.1) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    rates[3] = (drive - 0.05 * rates[1] * cos) / 1.1
    return rates[:-2]


@pytest.mark.parametrize(
    ("state", "forces", "expected"),
    [
        (
            [3, 0, 0, 0, 0, 0, 0, 0],
            [10, 0, 0],
            [-2.965050, 3.012528, 0.196216, 1.952987, 0, 0, 0, 0],
        ),
        (
            [0.1, -0.5, 1, 2, 0.3, -0.2, 0, 0.1],
            [-3, 0.5, -0.4],
            [0.112951, 0.635974, 1.341256, 1.412299, 0.261, -0.19, 0.016, 0.06],
        ),
        (
            [-2, 7, 0, -1, 0, 0, 0, 0],
            [6, 0.9, 0.4],
            [-0.886390, 3.943682, -0.111687, -0.036649, 0.013, 0.13, 0.004, 0.04],
        ),
    ],
)
def test_reference_steps(state, forces, expected):
    next_state = apply_forces(np.array(state, float), np.array(forces, float))
    np.testing.assert_allclose(next_state, expected, atol=2e-5)


@pytest.mark.parametrize("carts", [1, 6])
def test_any_number_of_carts_follows_the_paper_equations(carts):
    rng = np.random.default_rng(carts)
    for _ in range(10):
        state, forces = rng.uniform(-3, 3, 2 + 2 * carts), rng.uniform(-5, 5, carts)
        exact = solve_ivp(compute_paper_derivative, (0, 0.2), state, args=(forces,), rtol=1e-10).y[
            :, -1
        ]
        exact[0] = (exact[0] + np.pi) % (2 * np.pi) - np.pi
        np.testing.assert_allclose(apply_forces(state, forces), exact, atol=1e-4)


def test_companions_push_as_in_the_paper_and_the_action_is_clipped():
    env = dataclasses.replace(MultiCartPole(), carts=5)
    state, action = jnp.zeros(12).at[0].set(2.0), jnp.array([99.0])
    steps = sample_steps(env, state, action)
    forces = np.asarray(env.forces(steps))
    np.testing.assert_allclose(forces.mean(0), [10, -np.sin(2), -0.4, -0.4, -0.4], atol=0.02)
    np.testing.assert_allclose(np.cov(forces[:, 1:].T), 0.1 * np.eye(4), atol=0.01)
    noise_free = jax.jit(env.successor)(state[None], action[None])[0]
    np.testing.assert_allclose(steps.next_obs.mean(0), noise_free, atol=5e-3)


@pytest.mark.parametrize(
    ("name", "weights"), [("switch", [0, 0, 1, 1, 1]), ("drift", [0, 0, 1 / 6, 1 / 2, 1])]
)
def test_the_second_cart_changes_after_trial_six(name, weights):
    env = make(f"multi-cart-pole-{name}")

    @jax.jit
    def sample_second_force(trial):
        steps = sample_steps(env.at_trial(trial), jnp.zeros(8).at[0].set(1.0), jnp.zeros(1))
        return env.forces(steps)[:, 1]

    for trial, weight in zip([1, 6, 7, 9, 20], weights, strict=True):
        force = np.asarray(sample_second_force(trial))
        assert force.mean() == pytest.approx(-np.sin(1) + weight * (8 + 7 * np.sin(1)), abs=0.02)
        assert force.var() == pytest.approx(0.1, abs=0.01)


def test_seat_orders_the_joint_action_by_agent_index():
    env = Seat(MultiCartPoleTeam(), [Push(1.0, variance=0), Push(-2.0, variance=0)], agent=1)
    assert (env.spec.action_high, env.spec.seats, env.eval_steps) == ((2.5,), (), 50)
    next_state = sample_steps(env, jnp.ones(8), jnp.array([0.5]), n=1).next_obs[0]
    np.testing.assert_allclose(next_state, apply_forces(np.ones(8), np.array([1, 0.5, -2])))


def test_initial_states_and_rewards():
    starts = np.asarray(
        jax.vmap(MultiCartPole().reset)(jax.random.split(jax.random.key(0), 999))[1]
    )
    assert np.all((-np.pi <= starts[:, 0]) & (starts[:, 0] < np.pi)) and not starts[:, 2:].any()
    np.testing.assert_allclose([np.sin(starts[:, 0]).std(), starts[:, 1].std()], 0.01, rtol=0.1)
    next_state = np.array([0.3, 9, 9, 0.7, 9, 9, 9, 9])
    plain = -1 + np.exp(-25 * (1 - np.cos(0.3)))
    assert make("multi-cart-pole").reward(None, None, next_state) == pytest.approx(plain)
    moving = -0.1 * (1 - np.exp(-0.49))
    assert make("multi-cart-pole-rest").reward(None, None, next_state) == pytest.approx(
        plain + moving
    )


@pytest.mark.parametrize(
    ("variant", "last_down", "last_fast", "expected"),
    [
        ("", 14, 50, (1, 15)),
        ("", 15, 0, (0, 16)),
        ("", 50, 0, (0, 50)),
        ("-weak", 24, 0, (1, 25)),
        ("-team", 25, 0, (0, 26)),
        ("-rest", 7, 29, (1, 8)),
        ("-rest", 7, 30, (0, 8)),
    ],
)
def test_success_rule(variant, last_down, last_fast, expected):
    states = np.full((51, 8), 0.19)
    states[last_down, 0], states[last_fast, 3] = -0.21, 0.51
    assert make(f"multi-cart-pole{variant}").judge(make_episode(states[1:])) == expected
