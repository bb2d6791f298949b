import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.models.layout import Layout
from jaxmarl_gp.models.reward import RewardData
from jaxmarl_gp.models.reward_transform import RewardTransform
from tests.transitions import GUIDE_SPEC

pytestmark = pytest.mark.usefixtures("x64")
SPEC, X = dataclasses.replace(GUIDE_SPEC, state_dim=2), np.linspace(0.3, 3, 32)
ROW_COUNT, PADDING = 64, ((0, 64), (0, 0))


def compute_bell(x):
    return np.expm1(-8 * x**2)


@jax.jit
def fit_and_predict(data, x, is_sine):
    """The estimate, and the reward's mean and standard deviation at inputs (n, 4)."""
    regressor = mg.models.GPWorldModel(support=ROW_COUNT).init(SPEC).reward_regressor
    rows = jax.tree.map(lambda a: a[:ROW_COUNT], data)
    estimate = regressor.search(rows, regressor.init(), is_sine)
    posterior = regressor.condition(estimate, data)
    mean = jax.vmap(lambda x: regressor.predict_mean(estimate, posterior, x))(x)
    return estimate, mean, jax.vmap(lambda x: regressor.predict_std(estimate, posterior, x))(x)


def predict_rewards(states, next_states, rewards, queries, is_sine=False):
    extra = np.zeros((ROW_COUNT, Layout(SPEC, 0, False).extra_dim))
    inputs = [np.pad(a, PADDING) for a in (states, next_states, extra)]
    data = RewardData(
        *inputs, *(np.pad(a, PADDING[0]) for a in (rewards, np.ones(ROW_COUNT, bool)))
    )
    return jax.device_get(fit_and_predict(data, np.hstack([queries, extra]), np.full(2, is_sine)))


@pytest.mark.parametrize(
    ("rewards", "active"),
    [
        (compute_bell(X), True),
        (compute_bell(X) + 0.01 * np.random.default_rng(0).normal(size=32), False),
        (-(X**2), False),
        (1.0 * (X < 1), False),
        (0 * X, False),
    ],
)
def test_transform_applies_only_to_saturating_rewards_and_is_invertible(rewards, active):
    transform = RewardTransform.from_rewards(jnp.array(rewards), np.ones(32, bool), True)
    assert transform.active == active
    np.testing.assert_allclose(transform.inverse(transform.forward(rewards)), rewards, atol=1e-11)


@pytest.mark.parametrize("uses_next_state", [False, True])
@pytest.mark.parametrize(
    "compute_reward",
    [lambda x: -((x[:, 0] - 0.3) ** 2) - (x[:, 0] + x[:, 1]) ** 2, lambda x: -np.hypot(*x.T)],
    ids=["quadratic", "distance"],
)
def test_reward_extrapolates_to_three_times_the_data_range(compute_reward, uses_next_state):
    *states, queries = np.random.default_rng(0).uniform(-1, 1, (3, ROW_COUNT, 2))
    rewards = compute_reward(states[uses_next_state])
    estimate, mean, _ = predict_rewards(*states, rewards, 3 * queries)
    assert estimate.uses_next_state == uses_next_state
    np.testing.assert_allclose(mean, compute_reward(3 * queries), rtol=0.02, atol=0.02)


def test_log_reward_model_extrapolates_toward_goal():
    states, next_states, queries = np.random.default_rng(0).uniform(0.3, 3, (3, ROW_COUNT, 2))
    next_states[:, 0], queries[:4, 0] = np.linspace(0.3, 3, ROW_COUNT), [0.1, 0.3, 0.5, 2.9]
    rewards = compute_bell(next_states[:, 0])
    estimate, mean, std = predict_rewards(states, next_states, rewards, queries)
    upper = mean + 2 * std
    assert estimate.uses_next_state and estimate.transform.active and upper[0] > upper[1]
    np.testing.assert_allclose(upper[2:4], compute_bell(queries[2:4, 0]), atol=0.02)


def test_sum_of_bells_is_learned_on_the_linear_scale():
    states, next_states, queries = np.random.default_rng(0).uniform(0, 2.5, (3, ROW_COUNT, 2))
    rewards, expected = (compute_bell(x) @ [1, 0.3] for x in (next_states, queries))
    estimate, mean, _ = predict_rewards(states, next_states, rewards, queries)
    assert RewardTransform.from_rewards(jnp.array(rewards), np.ones(ROW_COUNT, bool), True).active
    assert not estimate.transform.active
    np.testing.assert_allclose(mean, expected, atol=0.02)


def test_squared_angle_extrapolates_from_the_bottom_to_the_top():
    def observe(angles):
        return np.c_[np.cos(angles), np.sin(angles)]

    offsets, queries = (
        np.random.default_rng(0).uniform(-0.6, 0.6, ROW_COUNT),
        np.linspace(-3, 3, ROW_COUNT),
    )
    states, rewards = observe(np.pi + offsets), -((np.pi - abs(offsets)) ** 2)
    mean = predict_rewards(states, states[::-1], rewards, observe(queries), is_sine=True)[1]
    np.testing.assert_allclose(mean, -(queries**2), atol=0.3)
