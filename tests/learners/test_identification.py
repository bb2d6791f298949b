"""System identification, against systems with known answers."""

import runpy

import jax
import numpy as np
import pytest
import scipy.signal

import jaxmarl_gp as mg
from jaxmarl_gp.models.identification.arx import fit_arx
from jaxmarl_gp.models.identification.ensemble import run_member
from jaxmarl_gp.models.identification.gp_term import add_gp_term
from jaxmarl_gp.models.identification.preprocessing import make_series
from jaxmarl_gp.models.identification.refinement import compute_sensitivities
from jaxmarl_gp.training.free_run import evaluate_free_run
from tests.conftest import SCRIPTS
from tests.test_guides import run_guide

LINEAR = mg.Identification(nonlinear=False)


def make_spec(state_dim=1, action_dim=1, **fields):
    ones = np.ones(action_dim)
    return mg.Spec(state_dim=state_dim, action_low=-ones, action_high=ones, trial_steps=9, **fields)


def make_transitions(*episodes):
    """From pairs of observations (n, state_dim) and actions (n, action_dim)."""
    parts = []
    for trial, episode in enumerate(episodes, 1):
        obs, actions = (np.reshape(rows, (len(rows), -1)) for rows in episode)
        ones = np.ones(len(obs) - 1, int)
        parts.append(
            (obs[:-1], actions[:-1], 0.0 * ones, obs[1:], ones < 0, trial * ones, ones > 0)
        )
    return mg.Transitions(*map(np.concatenate, zip(*parts, strict=True)))


def identify(spec, data, learner=LINEAR):
    with jax.enable_x64(True):
        state, info = learner.update(spec, None, data, None)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, learner.init(spec, None))
    return learner.get_model(spec, state), info


def sample_inputs(seed, row_count, hold=3):
    return np.repeat(np.random.default_rng(seed).uniform(-1, 1, row_count), hold)[:row_count]


def simulate_delayed(inputs):
    """A resonance after a delay of three steps, which depends on two past steps."""
    return scipy.signal.lfilter([0, 0, 0, 0.3], [1, -1.5, 0.8], inputs)


def simulate_pendulum(seed):
    actions, obs = sample_inputs(seed, 60), np.zeros((60, 2))
    obs[0] = seed, 3.0 * (-1) ** seed
    for t, (angle, speed) in enumerate(obs[:-1]):
        obs[t + 1] = angle + 0.1 * speed, 0.98 * speed - 0.3 * np.sin(angle) + 0.4 * actions[t]
    obs[:, 0] = np.angle(np.exp(1j * obs[:, 0]))
    return obs, actions


@pytest.mark.parametrize("lag_count", [1, 2, 5])
def test_arx_realization_equals_the_difference_equation(lag_count):
    inputs, noise = sample_inputs(0, 120, 1), np.random.default_rng(1).normal(0, 0.1, 120)
    series, _ = make_series(
        make_spec(), make_transitions((simulate_delayed(inputs) + noise, inputs))
    )
    y, u = series.outputs[:, 0].copy(), series.inputs[:, 0]

    def get_regressors(t):
        return np.r_[1, y[t - lag_count : t], u[t - lag_count : t]]

    design = [get_regressors(t) for t in range(lag_count, 120)]
    coefficients = np.linalg.lstsq(design, y[lag_count:])[0]
    for t in range(10, 120):
        y[t] = get_regressors(t) @ coefficients
    model = fit_arx(series, lag_count)[0]
    actual = run_member(model, series.outputs[:10, None], series.inputs[:, None])
    np.testing.assert_allclose(actual.ravel(), y[10:], atol=1e-6)


def test_sensitivities_equal_finite_differences():
    series, _ = make_series(make_spec(2, angles=0), make_transitions(simulate_pendulum(2)))
    (model, states), rng = fit_arx(series, 1), np.random.default_rng(0)
    model, inputs = add_gp_term(model, states, series.inputs, 40), series.inputs[:15, None]
    model = model._replace(weights=model.weights + rng.normal(0, 0.02, model.weights.shape))
    direction = rng.normal(size=2 + model.weights.size)

    def simulate(step):
        moved = model._replace(weights=model.weights + step * direction[2:].reshape(2, -1))
        return moved.simulate(states[:1] + step * direction[:2], inputs)

    actual = compute_sensitivities(model, simulate(0), inputs)[0] @ direction
    assert model.periodic.tolist() == [0]
    np.testing.assert_allclose(actual, (simulate(1e-7) - simulate(-1e-7))[:, 0] / 2e-7, atol=1e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1.0, 0.0), (1e-6, 0.0), (1e6, 1.7e9)])
def test_history_and_free_run_of_a_delayed_system_in_any_units(scale, offset):
    train, test = (sample_inputs(seed, 100) for seed in (0, 1))
    data = make_transitions((scale * simulate_delayed(train) + offset, train / scale))
    (model, info), expected = identify(make_spec(), data), simulate_delayed(test)
    mean, variance = model.simulate(scale * expected[:3] + offset, test / scale)
    assert model.history_length == info["history"] == 2 and mean.shape == variance.shape == (100, 1)
    np.testing.assert_allclose((mean[:, 0] - offset) / scale, expected, atol=1e-5)
    assert not variance[:3].any() and (variance[3:] > 0).all()
    np.testing.assert_allclose(model.predict_transitions(data)[0][3:], data.next_obs[3:], 1e-4)

    A, B = model.linearize([offset], [0.0])
    np.testing.assert_allclose(np.poly(A), [1, -1.5, 0.8, 0], atol=1e-6)
    assert np.linalg.solve(np.eye(3) - A, B)[0, 0] == pytest.approx(scale**2)


def test_noisy_outputs_give_an_accurate_free_run_with_a_calibrated_band():
    def make_data(seed):
        inputs = sample_inputs(seed, 250, 8)
        outputs = scipy.signal.lfilter([0, 0.01, 0.01], [1, -1.8, 0.82], inputs)
        return make_transitions((outputs + np.random.default_rng(seed).normal(0, 0.1, 250), inputs))

    model, _ = identify(
        make_spec(), make_data(0), mg.Identification(nonlinear=False, max_history=2)
    )
    report = evaluate_free_run(model, make_spec(), make_data(0), make_data(1), ["$y_$"])
    errors = report.table.loc["$y_$"]
    assert errors.free_run_rmse < 0.115 and 0.88 < errors.free_run_covered < 0.995
    assert errors.free_run_rmse < errors.arx_rmse < 0.3
    report.plot().draw_without_rendering()


def test_history_of_an_unstable_system_is_found_from_a_closed_loop_log():
    rng, y, u = np.random.default_rng(0), np.zeros(100), np.zeros(100)
    for t in range(1, 99):
        u[t] = -2 * y[t] + 0.6 * y[t - 1] + rng.normal()
        y[t + 1] = 2.4 * y[t] - 0.8 * y[t - 1] + u[t] + rng.normal(0, 0.01)
    learner = mg.Identification(nonlinear=False, max_history=1)
    A, _ = identify(make_spec(), make_transitions((y, u)), learner)[0].linearize([0.0], [0.0])
    np.testing.assert_allclose(np.sort(np.linalg.eigvals(A)), [0.4, 2], atol=0.02)


def test_rotating_angle_over_several_episodes():
    spec, (obs, actions) = make_spec(2, angles=0), simulate_pendulum(4)
    model, _ = identify(spec, make_transitions(*map(simulate_pendulum, range(4))))
    assert model.history_length == 0 and np.abs(np.diff(obs[:, 0])).max() > np.pi
    np.testing.assert_allclose(model.simulate(obs[0], actions)[0], obs, atol=1e-6)
    np.testing.assert_allclose(model.predict(obs[:-1], actions[:-1])[0], obs[1:], atol=1e-6)
    means, covariances = model.rollout(obs[0], actions[:-1])
    np.testing.assert_allclose(means, obs[1:], atol=1e-6)
    assert covariances.shape == (59, 2, 2)
    expected = [[1, 0.1, 0], [-0.3 * np.cos(1), 0.98, 0.4]]
    np.testing.assert_allclose(np.hstack(model.linearize([1, 0], 0)), expected, atol=1e-6)


def test_measured_disturbance_is_an_input_and_a_setpoint_is_not():
    load, setpoint, dither = sample_inputs(0, 80, 7), sample_inputs(1, 80, 9), sample_inputs(2, 80)
    y, actions = np.zeros(80), np.column_stack([setpoint, dither])
    for t in range(79):
        actions[t, 0] -= y[t]
        y[t + 1] = 0.9 * y[t] + actions[t] @ [0.5, -0.1] + 0.2 * load[t]
    obs = np.column_stack([load, y, setpoint])
    model, _ = identify(make_spec(3, 2, exogenous=(0, 2)), make_transitions((obs, actions)))
    expected = [[1, 0, 0, 0, 0], [0.2, 0.9, 0, 0.5, -0.1], [0, 0, 1, 0, 0]]
    np.testing.assert_allclose(np.hstack(model.linearize(obs[0], [0, 0])), expected, atol=1e-7)
    np.testing.assert_allclose(model.simulate(obs[:1], actions, obs[:, ::2])[0], obs, atol=1e-7)
    assert (model.simulate(obs[:1], actions)[0][:, 0] == load[0]).all()


def test_sensor_glitch_is_excluded_and_counted():
    inputs = sample_inputs(0, 100)
    outputs = np.where(np.arange(100) == 40, 65535, expected := simulate_delayed(inputs))
    model, info = identify(make_spec(), make_transitions((outputs, inputs)))
    assert info["excluded_rows"] == 2
    np.testing.assert_allclose(model.simulate(expected[:5], inputs)[0][:, 0], expected, atol=1e-5)


def test_constant_signals_give_a_finite_model_that_is_uncertain_about_other_inputs():
    data = make_transitions(
        (np.column_stack([0.9 ** np.arange(30), np.full(30, 7.0)]), np.ones(30))
    )
    model, _ = identify(make_spec(2), data, mg.Identification())
    mean, variance = model.predict([0.5, 7], [1.0, 0.0])
    np.testing.assert_allclose(mean, [[0.45, 7]] * 2)
    assert variance[0, 0] < 1e-9 and variance[1, 0] > 0.1


def test_stored_model_is_unchanged_and_invalid_calls_raise_value_error(tmp_path):
    inputs = sample_inputs(0, 100)
    log = {"state": simulate_delayed(inputs), "action": inputs}
    original, run = mg.fit(log, out=tmp_path).model(0), mg.load(tmp_path)
    model, initial = run.model(0), log["state"][:10]
    np.testing.assert_array_equal(*(m.simulate(initial, inputs) for m in (model, original)))
    assert run.results.structure.tolist() == ["arx"]
    for call, message in [
        (lambda: run.policy(0), "no policy"),
        (lambda: model.predict([0.0], [0.0]), "needs 3 consecutive"),
        (lambda: model.simulate(initial[:2], inputs), r"history_length \+ 1 = 3"),
        (lambda: model.simulate(initial, inputs[:5]), r"len\(actions\)=5"),
        (lambda: model.simulate(initial, np.r_[inputs, np.nan]), "actions must be finite"),
        (lambda: model.simulate(np.zeros((10, 2)), inputs), r"shape \(rows, 1\)"),
        (lambda: identify(make_spec(), make_transitions((initial[:5], inputs[:5]))), "at least 8"),
        (lambda: mg.fit(log, learner=mg.Identification(max_history=99)), "max_history"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_guide_beats_arx_on_a_nonlinear_system():
    names = run_guide("identification")
    assert names["run"].results.structure.tolist() == ["gp"]
    train, test = (make_transitions((names["y"][s], names["u"][s])) for s in np.s_[:200, 200:])
    errors = evaluate_free_run(names["model"], names["run"].spec, train, test).table.iloc[0]
    assert errors.free_run_rmse < 0.4 * errors.arx_rmse


def test_script_writes_its_table(tmp_path, monkeypatch):
    inputs = sample_inputs(0, 200)
    np.savetxt(tmp_path / "dryer.dat", np.column_stack([inputs, simulate_delayed(inputs)]))
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--only", "dryer", "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPTS / "identification.py"), run_name="__main__")
    assert "| dryer | 100 | arx, history 2 |" in (tmp_path / "identification.md").read_text("utf-8")
