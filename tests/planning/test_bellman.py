import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.models.reward_filter import compute_individual_reward, track_reward
from jaxmarl_gp.planning.action_grid import build_action_grid, build_bounded_action_grid
from jaxmarl_gp.planning.bellman import VALUE_NOISE, BackupTable, ValueSupport, iterate_values
from jaxmarl_gp.planning.sample_selection import select_samples
from jaxmarl_gp.planning.subspace import StateSubspace

pytestmark = pytest.mark.usefixtures("x64")
CONTINUOUS = mg.Spec(state_dim=1, action_low=(-1,), action_high=(1,), trial_steps=10)
DISCRETE = mg.Spec(state_dim=1, action_low=(0,), action_high=(1,), trial_steps=10, discrete=True)


def build_subspace(lengthscale):
    return StateSubspace(None, np.array([False]), None, None, np.array([lengthscale]), None)


@jax.jit(static_argnames="spec")
def compute_values(table, reward, discount, samples, spec=DISCRETE):
    start, backup = jnp.zeros((1, len(samples.mask))), BackupTable(table.T, reward[None], discount)
    return iterate_values(backup, samples, build_action_grid(spec, 9), start, 500, False)[1][0]


def build_tabular_support(states):
    return ValueSupport(np.zeros((states, 1)), np.ones(states, bool), np.eye(states))


def test_forest_management_mdp_has_its_published_values():
    wait = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    table = np.stack([wait, [[1, 0, 0]] * 3], axis=1).reshape(6, 3)
    values = compute_values(
        table, np.array([0.0, 0, 0, 1, 4, 2]), np.full(6, 0.9), build_tabular_support(3)
    )
    np.testing.assert_allclose(values, [26.244, 29.484, 33.484], atol=0.01)


def test_undiscounted_values_are_finite_before_the_first_termination():
    values = compute_values(
        np.full((6, 3), 1 / 3), -np.ones(6), np.ones(6), build_tabular_support(3)
    )
    assert np.isfinite(values).all()


@pytest.mark.parametrize("seed", range(20))
def test_values_stay_within_the_range_of_the_rewards_for_any_kernel(seed):
    rng = np.random.default_rng(seed)
    space, points = build_subspace(10 ** rng.uniform(-2, 1)), rng.random((12, 1))
    table = space.evaluate_kernel(rng.uniform(-1, 2, (12 * 9, 1)), points)
    samples, reward = (
        ValueSupport.from_points(space, points, np.ones(12, bool)),
        -(rng.random(12 * 9) ** 0.2),
    )
    values = compute_values(table, reward, np.full(12 * 9, 0.95), samples, CONTINUOUS)
    assert -20.01 <= values.min() <= values.max() <= 0.01


def test_the_best_action_lies_between_those_of_the_set():
    actions, peaks = build_action_grid(CONTINUOUS, 9), np.array([[-0.63], [0.11], [1.4]])
    best, value = actions.maximize(-((actions.features[:, 0] - peaks) ** 2))
    np.testing.assert_allclose(best, peaks.clip(-1, 1), atol=0.02)
    np.testing.assert_allclose(value, [0, 0, -0.16], atol=0.01)


def test_samples_are_selected_by_equation_13():
    rng, space, alpha = np.random.default_rng(0), build_subspace(0.2), 1.5
    points, values = rng.random((40, 1)), np.r_[0, 1, rng.random(38)]
    kernel, expected = np.asarray(space.evaluate_kernel(points, points)), []
    for _ in range(6):
        known = kernel[np.ix_(expected, expected)] + VALUE_NOISE * np.eye(len(expected))
        variance = 1 - np.sum(kernel[expected] * np.linalg.solve(known, kernel[expected]), axis=0)
        expected.append(int(np.argmax(alpha * values + 0.5 * np.log(variance))))
    selected, valid = select_samples(
        space, *map(jnp.array, (points, values, [True] * 40)), 6, alpha
    )
    assert selected.tolist() == expected
    assert valid.all()


@pytest.mark.parametrize("agents", [2, 3, 5])
def test_averages_in_series_obey_the_printed_recurrence_at_a_constant_rate(agents):
    rewards, rate = np.random.default_rng(0).normal(size=12), 0.3
    averages, tracked = np.zeros(agents - 1), []
    for reward in rewards:
        averages = track_reward(averages, reward, rate)
        tracked.append(averages[-1])
    binomial = np.polynomial.polynomial.polypow([1, rate - 1], agents - 1)
    np.testing.assert_allclose(np.convolve(tracked, binomial)[:12], rate ** (agents - 1) * rewards)


def test_the_individual_reward_is_the_mean_over_the_companions_actions():
    team_rewards = np.random.default_rng(0).normal(size=(6, 3))
    np.testing.assert_allclose(compute_individual_reward(team_rewards), team_rewards.mean(0))


@pytest.mark.parametrize(("dim", "expected_count"), [(3, 64), (4, 256), (12, 256)])
def test_bounded_action_grid_has_each_value_equally_often(dim, expected_count):
    bounds = {"action_low": [1] * dim, "action_high": [4] * dim}
    spec = dataclasses.replace(CONTINUOUS, discrete=True, **bounds)
    features = np.asarray(build_bounded_action_grid(spec, 13).features)
    assert np.unique(features, axis=0).shape == (expected_count, 4 * dim)
    np.testing.assert_array_equal(features.sum(0), expected_count / 4)
