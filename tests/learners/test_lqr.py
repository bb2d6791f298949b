import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg

import jaxmarl_gp as mg
from jaxmarl_gp.learners.lqr_design import solve_riccati

SYSTEM = mg.envs.LinearSystem(seed=3, state_dim=4, action_dim=2)


@pytest.fixture(scope="module")
def run():
    return mg.train(mg.LQR(), SYSTEM, trials=3, seeds=2, evaluate_after=[])


@pytest.mark.usefixtures("x64")
def test_riccati_recursion_matches_scipy():
    A, B, Q, R, *_ = SYSTEM.parameters
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    gain = solve_riccati(np.hstack([A, B]), scipy.linalg.block_diag(Q, R))
    np.testing.assert_allclose(gain, -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A), atol=1e-8)


def test_policy_is_optimal_on_a_linear_system(run):
    for seed in run.seeds:
        episodes = run.episodes(seed)
        optimum = SYSTEM.compute_lqr_return(episodes.obs[:, 0])
        np.testing.assert_allclose(np.sum(episodes.reward, 1), optimum, rtol=1e-3)
    np.testing.assert_allclose(run.policy(0)(SYSTEM.parameters.goal), 0, atol=1e-5)


def test_model_predicts_another_seeds_transitions(run, tmp_path):
    run.save(tmp_path / "run")
    model, data = mg.load(tmp_path / "run").model(0), run.transitions(1)
    tolerance = {"rtol": 1e-5, "atol": 1e-5}
    np.testing.assert_allclose(model.predict(data.obs, data.action)[0], data.next_obs, **tolerance)
    means, covariances = model.rollout(data.obs[0], data.action[:40], np.eye(4))
    np.testing.assert_allclose(means, data.next_obs[:40], **tolerance)
    A, units = SYSTEM.parameters.A, SYSTEM.parameters.units
    jacobian = units[:, None] * A / units
    np.testing.assert_allclose(covariances[0], jacobian @ jacobian.T, **tolerance)
    means, variances = model.simulate(data.obs[:3], data.action[:40])
    np.testing.assert_allclose(means, data.obs[:40], **tolerance)
    assert variances.shape == (40, 4) and not variances[:3].any()
    with pytest.raises(ValueError, match=r"obs must be finite with shape \(\.\.\., 4\)"):
        model.predict([1.0], [0, 0])


def test_lags_recover_hidden_state_and_delay():
    env = mg.envs.Servo()
    run = mg.train(mg.LQR(reward=env.reward), env, trials=3, seeds=1, evaluate_after=[])
    episodes = run.episodes(0)
    with jax.enable_x64(True):
        assert run.results.lags.min() >= 2 and env.compute_settled_error(episodes).mean() < 0.015
    with pytest.raises(ValueError, match="make_controller"):
        run.policy(0)([1.0, 0.0])
    obs, actions = np.asarray(episodes.obs[0]), np.asarray(episodes.action[0])
    mean, variance = run.model(0).simulate(obs[:4], actions)
    assert (abs(mean - obs)[4:, 0] <= 3 * np.sqrt(variance[4:, 0])).all()


@pytest.mark.parametrize(
    ("settings", "state_dim", "cause"),
    [
        ({"lags": -1}, 4, "lags"),
        ({"action_noise": -0.1}, 4, "action_noise"),
        ({"reward": mg.TrackingReward(0, 1)}, 4, "exogenous"),
        ({}, 100, "state_dim"),
    ],
)
def test_invalid_settings_raise_value_error(settings, state_dim, cause):
    with pytest.raises(ValueError, match=cause):
        mg.LQR(**settings).specialize(dataclasses.replace(SYSTEM.spec, state_dim=state_dim))
