"""The GP world model on scalar systems: history selection and change detection."""

import jax
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import concatenate, pack
from jaxmarl_gp.learners.cpt import MIN_BUFFER_ROWS
from jaxmarl_gp.models.change_detection import CHANGE_Z_THRESHOLD
from tests.transitions import GUIDE_SPEC, build_transitions, simulate_first_order

pytestmark = pytest.mark.usefixtures("x64")


def fit_sequentially(*episodes):
    """The model and the diagnostics after each episode."""
    key, results = jax.random.key(0), []
    model = mg.CPT().init(GUIDE_SPEC, key).model
    for count in range(1, len(episodes) + 1):
        data = pack(concatenate(*episodes[:count]), MIN_BUFFER_ROWS)
        model, info = mg.models.GPWorldModel().fit(model, data, key)
        assert info["status"] == mg.Status.OK
        results.append((mg.models.Model(model), jax.device_get(info)))
    return results


@pytest.mark.parametrize("seed", range(3))
def test_markov_system_selects_no_history(seed):
    ((model, info),) = fit_sequentially(simulate_first_order(60, seed, noise_std=0.05))
    assert model.history_length == info["history"] == 0
    mean, variance = model.predict([0.5], [-0.4])
    assert mean[0] == pytest.approx(0.2, abs=0.04)
    assert variance[0] ** 0.5 == pytest.approx(0.05, rel=0.4)


def test_hidden_velocity_selects_history_and_predicts_a_free_run():
    def simulate(action, position=0.0, velocity=0.0):
        for u in action:
            yield position
            velocity = 0.9 * velocity - 0.1 * position + 0.1 * u
            position += velocity

    action, new_action = np.random.default_rng(0).uniform(-1, 1, (2, 60))
    x, expected = (np.fromiter(simulate(u), float) for u in (action, new_action))
    ((model, _),) = fit_sequentially(build_transitions(x[:-1], action[:-1], -(x[1:] ** 2), x[1:]))
    assert model.history_length >= 1
    mean = model.simulate(expected[:5], new_action)[0]
    np.testing.assert_allclose(mean[:, 0], expected, atol=0.05 * expected.std())
    with pytest.raises(ValueError, match="consecutive observations"):
        model.predict([0.0], [0.0])


@pytest.mark.parametrize("seed", range(0, 6, 2))
def test_unchanged_system_has_the_surprise_of_a_calibrated_model(seed):
    episodes = [simulate_first_order(30, seed + i, noise_std=0.1) for i in range(2)]
    info = fit_sequentially(*episodes)[1][1]
    assert not info["change_noticed"] and 0.3 < info["surprise"] < 1.2  # median |N(0, 1)| is 0.67


def test_changed_gain_is_detected_once_and_the_model_follows_it():
    sizes_and_gains = enumerate([(34, 0.5), (15, -0.5), (15, -0.5)])
    episodes = [simulate_first_order(size, i, gain) for i, (size, gain) in sizes_and_gains]
    models, infos = zip(*fit_sequentially(*episodes), strict=True)
    assert [info["change_noticed"] for info in infos] == [False, True, False]
    assert infos[1]["surprise"] > CHANGE_Z_THRESHOLD
    assert [row for row in models[-1].fitted.change_rows.tolist() if row] == [34]
    means = [model.predict([0.0], [0.6])[0][0] for model in models]
    np.testing.assert_allclose(means, [0.3, -0.3, -0.3], atol=0.05)
