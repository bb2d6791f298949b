"""The plants and the linear systems, and what all built-in tasks share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from jaxmarl_gp import envs
from jaxmarl_gp.types import Transitions

pytestmark = pytest.mark.usefixtures("x64")


def compute_tank_derivative(h, u, leak=0.15):
    q1, q2 = 0.071 * np.sqrt(1962 * h)
    return [(9.99 * (u + 1) - q1) / 28, (q1 - (1 + leak) * q2) / 28]


def compute_arm_derivative(x, u):
    torque = 16 * np.sign(u) * max(abs(u) - 0.1, 0)
    return [x[1], -9.81 * np.sin(x[0]) - 0.5 * x[1] - np.tanh(20 * x[1]) + torque]


PLANTS = {  # the period, the derivative, the output's index, and the noise
    "two-tank": (15, compute_tank_derivative, 1, 0.02),
    "servo": (0.1, lambda x, u: [x[1], 10 * u - 1.5 * x[1]], 0, 0.005),
    "motor": (0.05, lambda w, u: 8 * u - 3 * w - 2 * w * abs(w), 0, 0.005),
    "carriage": (0.1, lambda x, u: [x[1], 3 * u - 0.5 * x[1]], 0, 0.002),
    "heater": (None, lambda x, u: 0.4 * (np.r_[x[1:], 50 * (u + 0.6)] - x), 0, 0),
    "arm": (0.1, compute_arm_derivative, 0, 0.005),
}
INITIAL_RANGES = {
    "two-tank": (6, 14),
    "servo": (0.5, 1.5),
    "carriage": (0, 0.5),
    "heater": (20, 20),
}
SETPOINT_RANGES = {
    "two-tank": (6, 14),
    "motor": (-1, 1),
    "carriage": (0.9, 0.9),
    "arm": (-2.2, 2.2),
}


def run_open_loop(env, actions, key):
    """The states and observations, including the initial ones, and the rewards."""

    def advance_state(state, step):
        state, obs, reward, _ = env.step(state, actions[step], jax.random.fold_in(key, step))
        return state, ((state, obs), reward)

    first = env.reset(key)
    rest, rewards = jax.lax.scan(advance_state, first[0], jnp.arange(len(actions)))[1]
    return *jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest), rewards


@pytest.mark.parametrize("name", PLANTS)
def test_plants_follow_their_equations(name):
    period, derivative, output, noise_std = PLANTS[name]
    env = envs.make(name, **{"leak": 0.15} if name == "two-tank" else {})
    actions = np.random.default_rng(0).uniform(-1.2, 1.2, (40, 1))
    keys = jax.random.split(jax.random.key(0), 200)
    batch = jax.jit(jax.vmap(lambda key: run_open_loop(env, jnp.array(actions), key)))(keys)
    states, obs, rewards = jax.tree.map(np.asarray, batch)
    x, setpoints, u = states.physical, obs[..., -1], actions[:, 0].clip(-1, 1)
    for step, applied in enumerate(np.r_[0, u[:-1]] if name == "servo" else u):
        expected = x[0, step] + derivative(x[0, step], applied)
        if period:
            arguments = lambda _, x, u: derivative(x, u), (0, period), x[0, step]
            expected = solve_ivp(*arguments, args=(applied,), rtol=1e-9, atol=1e-9).y[:, -1]
        np.testing.assert_allclose(x[0, step + 1], expected, atol=5e-4)

    errors = x[:, 1:, output] - setpoints[:, :-1]
    change_cost = np.diff(u, prepend=0) ** 2 * (name == "motor")
    np.testing.assert_allclose(rewards, -(errors**2) - change_cost)
    known_rewards = env.reward(obs[:, :-1], None, obs[:, 1:])
    np.testing.assert_allclose(np.sqrt(-known_rewards), abs(errors), atol=5 * noise_std + 1e-12)
    noise = obs[..., :-1] - x[..., : obs.shape[-1] - 1]
    assert noise.std() == pytest.approx(noise_std, rel=0.05)
    assert env.spec.exogenous == (obs.shape[-1] - 1,)

    low, high = SETPOINT_RANGES.get(name, (0, 0))
    changes = np.flatnonzero(np.diff(setpoints[0, :40])).tolist()
    assert changes == ([19] if low < high else [])
    for values, bounds in (setpoints, (low, high)), (abs(x[:, 0, 0]), INITIAL_RANGES.get(name, 0)):
        np.testing.assert_allclose([values.min(), values.max()], bounds, atol=0.04 * np.ptp(bounds))
    settled = np.r_[15:20, 35:40] if changes else np.r_[35:40]
    episodes = Transitions(None, actions, rewards, None, None, None, None)
    expected_errors = abs(errors)[:, settled].mean(1)
    np.testing.assert_allclose(env.compute_settled_error(episodes), expected_errors, atol=1e-7)


def test_plant_limits():
    limits = {name: envs.make(name).spec.state_high for name in PLANTS}
    expected = {"two-tank": (20, 20, np.inf), "carriage": (1, np.inf, np.inf)}
    assert limits == dict.fromkeys(PLANTS, ()) | expected


def test_linear_systems_cover_their_ranges_and_lqr_is_optimal():
    sizes, ratios, rng = set(), [], np.random.default_rng(0)
    for seed in range(100):
        env = envs.LinearSystem(seed)
        A, B, Q, R, goal, units, _, initial_std = env.parameters
        sizes.add(B.shape)
        assert 0.9 <= abs(np.linalg.eigvals(A)).max() <= 1.05 and (abs(goal) >= units).all()
        P = np.zeros_like(Q)
        for _ in range(40):  # the finite-horizon optimum without bounds, which no policy can beat
            G = Q + P
            P = A.T @ (G - G @ B @ np.linalg.solve(R + B.T @ G @ B, B.T @ G)) @ A
        z = initial_std * rng.normal(size=(200, len(A)))
        ratios.append(-env.compute_lqr_return(goal + units * z).sum() / (z @ P * z).sum())
    assert min(ratios) > 1 - 1e-9 and np.median(ratios) < 1.002 and max(ratios) < 1.03
    assert sizes == {(n, m) for n in range(2, 9) for m in (1, 2, 3)}


@pytest.mark.parametrize(
    ("name", "field"), [("multi-cart-pole", "gravity"), ("cart-pole", "length"), ("arm", "gain")]
)
def test_physical_constants_can_be_traced(name, field):
    def compute_final_obs(value):
        env = envs.make(name, **{field: value})
        return run_open_loop(env, jnp.ones((2, 1)), jax.random.key(0))[1][-1]

    batched = jax.jit(jax.vmap(compute_final_obs))(jnp.array([1.62, 3.0]))
    np.testing.assert_allclose(batched[0], jax.jit(lambda: compute_final_obs(1.62))(), atol=1e-12)
    assert not np.allclose(*batched)


@pytest.mark.parametrize("value", [-1, np.nan, "2", (1, 2), None, True])
def test_invalid_constants_raise_value_error(value):
    for name, field in ("two-tank", "leak"), ("cart-pole", "mass"), ("linear-system", "seed"):
        with pytest.raises(ValueError, match=f"{field} must be"):
            envs.make(name, **{field: value})


def test_options_replace_the_fields_of_a_variant():
    env = envs.make("multi-cart-pole-weak", gravity=np.float32(2))
    assert env == dataclasses.replace(envs.MultiCartPole(max_force=5, success_from=25), gravity=2)


def test_companion_actions_are_those_of_the_step():
    key, action = jax.random.key(1), jnp.ones(1)
    env, state = envs.MultiCartPole(), jnp.ones(8)
    step = Transitions(state, action, None, jax.jit(env.step)(state, action, key)[1], None, 1, True)
    np.testing.assert_allclose(env.get_companion_action(state, key), env.forces(step)[1:])
    assert env.spec.companion_high == (np.inf, np.inf)
    tug, state = envs.Tug(), jnp.zeros(1)
    extension = 1 - tug.get_companion_action(state, key)[0]
    assert tug.step(state, action, key)[2] == pytest.approx(-(extension**2))
