"""Stops, impacts, derived dimensions and midpoint angles, on systems whose structure is known."""

import jax
import numpy as np
import pytest

from jaxmarl_gp.gp.fitting import FitSettings
from jaxmarl_gp.gp.semiparametric import ProductBasis, Regressor
from jaxmarl_gp.models.change_detection import select_familiar_rows
from jaxmarl_gp.models.derived import DerivedDimensions
from jaxmarl_gp.models.duplicates import find_duplicates
from jaxmarl_gp.models.dynamics import MultiOutputData, MultiOutputRegressor
from jaxmarl_gp.models.features import FeatureMap
from jaxmarl_gp.models.impacts import ImpactFilter
from jaxmarl_gp.models.midpoint import fit_midpoint_map
from jaxmarl_gp.models.stops import Stops

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.parametrize("seed", range(3))]
ROWS = 128
MASK = np.arange(ROWS) < 120
# Two angles, and then two other dimensions. The angles' sines are the last features.
ARM = FeatureMap(np.array([1, 1, 0, 0], bool), np.arange(4), np.array([0, 1, 2, 3, 0, 1]))


def simulate_carriage(seed, stop, cubic_drag=0.0):
    """The inputs, states and changes of a mass on a spring, with an inelastic stop above."""
    actions, states = np.random.default_rng(seed).normal(0.3, 1, ROWS), [np.zeros(2)]
    for action in actions:
        position, velocity = states[-1]
        velocity += 0.3 * (action - position - 0.3 * velocity - cubic_drag * velocity**3)
        position += 0.3 * velocity
        states.append(np.array([min(position, stop), velocity * (position < stop)]))
    return np.c_[states[:-1], actions], np.array(states[:-1]), np.diff(states, axis=0)


def test_stop_is_found_where_the_carriage_is_blocked(seed):
    x, states, deltas = simulate_carriage(seed, stop=0.6)
    stops = jax.jit(Stops.fit)(x, states, deltas, MASK, False)
    assert stops.high[0] == pytest.approx(0.6) and stops.low[0] == -np.inf
    assert stops.detect_contact(states, deltas)[np.isclose((states + deltas)[:, 0], 0.6)].all()
    assert stops.clip(np.array([0.5, 0.0]), np.array([0.3, 0.0]))[0] == pytest.approx(0.1)


def test_angle_with_one_stop_is_bounded_a_revolution_away(seed):
    stops = jax.jit(Stops.fit)(*simulate_carriage(seed, 0.6), MASK, np.array([True, False]))
    assert stops.low[0] == pytest.approx(0.6 - 2 * np.pi)


@pytest.mark.parametrize("cubic_drag", [0.0, 0.5])
def test_smooth_system_has_no_stops(seed, cubic_drag):
    stops = jax.jit(Stops.fit)(*simulate_carriage(seed, np.inf, cubic_drag), MASK, False)
    assert np.isinf(stops).all()


def test_terminal_velocity_is_no_stop_though_most_rows_are_at_rest(seed):
    noise = np.random.default_rng(seed).normal(0, 0.01, ROWS)
    actions, speeds = noise + (np.arange(ROWS) // 16 == 3), [0.0]
    for action in actions:
        speeds.append(speeds[-1] + 0.2 * (action - 0.8 * speeds[-1] - speeds[-1] ** 3))
    states, deltas = np.array(speeds[:-1])[:, None], np.diff(speeds)[:, None]
    assert np.isinf(jax.jit(Stops.fit)(np.c_[states, actions], states, deltas, MASK, False)).all()


def simulate_rail(seed, stiffness, braking=1.0):
    """A cart that is driven into a damped buffer at 1, with 10 steps to a contact."""
    actions = np.repeat([1, 0, -1, -braking, 0, 1], [40, 40, 40, 40, 60, 36])
    actions, states = actions + np.random.default_rng(seed).normal(0, 0.1, 256), [np.zeros(2)]
    for action in actions:
        position, velocity = states[-1]
        contact = (position > 1) * stiffness * (position - 1 + 0.04 * velocity)
        velocity += 0.01 * (6 * action - velocity - contact)
        states.append(np.array([position + 0.01 * velocity, velocity]))
    states, deltas = np.array(states[:-1]), np.diff(states, axis=0)
    return np.c_[states, actions], states, deltas, np.ones(256, bool), np.zeros(2, bool)


def test_compliant_stop_is_found_within_two_steps_of_the_buffer(seed):
    stops = jax.jit(Stops.fit_compliant)(*simulate_rail(seed, stiffness=800))
    assert stops.high[0] == pytest.approx(1, abs=0.027) and np.isfinite(stops).sum() == 1


def test_braking_by_the_action_is_no_stop(seed):
    assert np.isinf(jax.jit(Stops.fit_compliant)(*simulate_rail(seed, 0, braking=8))).all()


@pytest.mark.parametrize(("goal", "edge", "expected"), [(0, 1.2, 0.2), (1, 1.2, 0), (0, 1, 0)])
def test_clearance_is_the_depth_of_a_compliant_stop_that_is_no_goal(seed, goal, edge, expected):
    states = np.random.default_rng(seed).permutation(np.linspace(-1, edge, 50))[:, None]
    stops = Stops(np.array([-np.inf]), np.array([1.0]))
    clearances = stops.compute_clearances(states, -abs(states[:, 0] - goal), np.ones(50, bool))
    np.testing.assert_allclose(clearances[:, 0], [0, expected])
    intrusions = [stops.compute_intrusion(np.array([x]), clearances) for x in (-5, 0.8, 0.9, 1)]
    np.testing.assert_allclose(intrusions, np.array([0, 0, 0.25, 1]) * (expected > 0), atol=1e-12)


def test_duplicate_outputs_get_the_posteriors_of_separate_fits(seed):
    x = np.random.default_rng(seed).normal(size=(ROWS, 2))
    target = 1 + np.sin(2 * x[:, 0]) * x[:, 1]
    y, mask = np.c_[target, x[:, 1], -target, target], np.tile(MASK[:, None], 4)
    mask[:60, 3] = False
    sources, signs = find_duplicates(y, mask)
    assert sources.tolist() == [0, 1, 0, 3] and signs.tolist() == [1, 1, -1, 1]

    mean, variance = predict_outputs(x, y, mask)
    expected = predict_outputs(x, y[:, ::-1], mask[:, ::-1])  # here −target is fitted directly
    np.testing.assert_allclose([mean[::-1], variance[::-1]], expected, rtol=1e-3, atol=1e-6)
    assert mean[2] == pytest.approx(-1 - np.sin(0.6) * 0.5, abs=0.01)


@jax.jit
def predict_outputs(x, y, mask):
    gp = Regressor(2, np.eye(2), ROWS, FitSettings())
    regressor = MultiOutputRegressor(gp, ProductBasis.linear(2), rejects_impacts=True)
    data = MultiOutputData(x, y, mask)
    estimate = regressor.search(data, regressor.init(y.shape[1]))
    return regressor.condition(estimate, data).predict(np.array([0.3, 0.5]))


@pytest.mark.parametrize("is_explained", [False, True])
def test_outlying_rows_are_impacts_unless_the_gp_predicts_them(seed, is_explained):
    rng = np.random.default_rng(seed)
    x, impulses = rng.normal(size=(ROWS, 3)), 2.0 * (np.arange(ROWS) % 16 == 0)
    y = x @ [1.0, -2.0, 0.5] + 1e-3 * rng.normal(size=ROWS) + impulses
    fitted = jax.jit(ImpactFilter.fit)(x, y, MASK)
    np.testing.assert_allclose(fitted.coefficients, [1.0, -2.0, 0.5], atol=2e-3)
    errors = impulses * (0.01 if is_explained else 1.0)
    impacts = jax.jit(ImpactFilter.tighten)(fitted, x, y, MASK, errors)[0].detect(x, y)
    np.testing.assert_array_equal(impacts, (impulses > 0) & (not is_explained))


def test_rows_that_spoil_the_gp_elsewhere_are_impacts_though_it_predicts_them(seed):
    x, impulses = np.random.default_rng(seed).normal(size=(ROWS, 3)), 2.0 * (np.arange(ROWS) < 8)
    y, errors = x.sum(1) + impulses, 0.1 * (impulses == 0)
    fitted = jax.jit(ImpactFilter.fit)(x, y, MASK)
    impacts = jax.jit(ImpactFilter.tighten)(fitted, x, y, MASK, errors)[0].detect(x, y)
    np.testing.assert_array_equal(impacts, impulses > 0)


def test_impacts_during_one_discrete_action_do_not_hide_its_effect(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(size=ROWS), np.eye(5)[np.arange(ROWS) % 5]]
    impulses = 2.0 * (np.arange(ROWS) % 30 == 1)
    y = x @ [-0.25, 0.0, -0.5, 0.5, 0.0, 0.0]
    fitted = jax.jit(ImpactFilter.fit)(x, y + impulses, MASK)
    np.testing.assert_allclose(fitted.predict(x), y, atol=1e-3)


def test_tool_position_is_derived_from_the_joint_angles_and_extrapolates(seed):
    def observe(angles, other):
        position = np.cos(angles[:, 0]) + 0.7 * np.cos(angles.sum(1))
        return np.c_[angles, other, position]

    rng = np.random.default_rng(seed)
    angles, other = rng.uniform(-1.5, 1.5, (ROWS, 2)), rng.normal(size=(2, ROWS))
    actions = rng.normal(0, 0.3, (ROWS, 2))
    states, reached = observe(angles, other[0]), observe(angles + actions, other[1])
    inputs = np.c_[ARM.to_features(states), actions]
    fit = jax.jit(DerivedDimensions.fit)
    derived = fit(ARM, ARM.to_features(reached), inputs, reached - states, MASK)
    assert derived.is_derived.tolist() == [False, False, False, True]
    far = observe(np.array([[3.0, -2.5]]), [0.0])[0]
    assert derived.evaluate(ARM.to_features(far))[3] == pytest.approx(far[3], abs=1e-3)


@pytest.mark.parametrize(("force_time", "expected"), [(0.5, 0.1), (0.0, 0.0)])
def test_angles_advance_half_a_step_unless_forces_act_at_its_start(seed, force_time, expected):
    states = np.random.default_rng(seed).uniform(-3, 3, (ROWS, 4))
    angles, velocities = np.hsplit(states, 2)
    deltas = np.c_[0.2 * velocities, -np.sin(angles + force_time * 0.2 * velocities)]
    matrix = jax.jit(fit_midpoint_map)(ARM, states, deltas, ARM.to_features(states), MASK)
    np.testing.assert_allclose(matrix, np.eye(4) + expected * np.eye(4, k=2), atol=1e-9)


def test_only_states_within_the_old_range_are_familiar(seed):
    old = np.random.default_rng(seed).uniform(-1, 1, (40, 2))
    states = np.vstack([old, [[0.0, 0.5], [0.0, 1.5]]])
    assert select_familiar_rows(states, np.ones(42, bool), 40).tolist() == [True] * 41 + [False]
