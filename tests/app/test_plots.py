"""Figures contain the numbers that they are given. The notebooks and scripts draw them all too."""

import dataclasses
import io
import types

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxmarl_gp as mg
from jaxmarl_gp.learners.team import JointPolicy, TeamState
from tests.tiny import LeastSquaresLearner, Line

ENV = mg.envs.MultiCartPole()


@pytest.fixture(scope="module")
def run():
    return mg.train(mg.CPT(), ENV, trials=2, seeds=2, first_seed=1000)


@pytest.fixture(scope="module")
def episode(run):
    return jax.tree.map(lambda leaf: leaf[0], run.episodes(1000))


def test_learning_curves_show_mean_and_escape_names():
    rows = {"seed": [0, 1, 0, 1], "trial": [1, 1, 2, 2], "eval_return": [0, 2, 4, 8]}
    table = pd.DataFrame(rows).assign(env_steps=[5, 5, 9, 9], status="ok")
    figure = mg.plots.learning_curves({r"_$\bad$": table}, by="env_steps")
    figure.savefig(io.BytesIO())
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[5, 1], [9, 6]]
    assert figure.axes[0].get_legend().texts[0].get_text() == r"_\$\bad\$ (2 seeds)"


def test_episode_plots_interpolate_states(episode):
    angles = mg.plots.pole_trajectories({"": episode}).axes[0].lines[0].get_xdata()[8::8]
    np.testing.assert_allclose(np.exp(1j * angles), np.exp(1j * episode.next_obs[:, 0]))
    carts = [line.get_ydata()[1:] for line in mg.plots.speeds(episode).axes[1].lines]
    np.testing.assert_array_equal(carts, episode.next_obs[:, 3::2].T)
    own = mg.plots.forces(ENV, episode).axes[0].lines[0].get_ydata()
    np.testing.assert_array_equal(own[:-1], episode.action[:, 0])


def test_animation_frame_count(episode, tmp_path):
    first_steps = jax.tree.map(lambda leaf: leaf[:2], episode)
    mg.plots.cart_animation(first_steps).save(tmp_path / "carts.gif", "pillow", dpi=40)
    with Image.open(tmp_path / "carts.gif") as gif:
        assert gif.n_frames == 5


def test_value_map_peaks_upright_and_policy_spans_bounds(run):
    value, action = (axes.collections[0] for axes in mg.plots.value_and_policy(run, 1000).axes[:2])
    peak = np.unravel_index(value.get_array().argmax(), value.get_array().shape)
    assert abs(value.get_coordinates()[peak][0]) < 0.8
    assert (action.get_array().min(), action.get_array().max()) == (-10, 10)


def test_policy_map_of_mpc_solves_a_coarser_grid(run):
    batch_sizes = []

    def select_first_coordinate(obs):
        batch_sizes.append(len(obs))
        return obs[:, :1]

    controller = types.SimpleNamespace(advance=select_first_coordinate)
    policy = types.SimpleNamespace(make_controller=lambda: controller, action_slice=slice(None))
    state = types.SimpleNamespace(plan=types.SimpleNamespace(uses_mpc=True))
    mpc_run = types.SimpleNamespace(
        spec=run.spec, transitions=run.transitions, ready=lambda _: state, policy=lambda *_: policy
    )
    actions = mg.plots.value_and_policy(mpc_run, 1000).axes[0].collections[0].get_array()
    expected = np.linspace(-np.pi, np.pi, 48)[1::3].repeat(3)
    np.testing.assert_allclose(actions, np.tile(expected, (48, 1)))
    assert sum(batch_sizes) == 16**2


def test_gp_slice_matches_function():
    x = np.linspace(0, 6, 20)
    inputs, mean = mg.plots.gp_slice(mg.gp.fit(x, np.sin(x))).axes[0].lines[0].get_data()
    inside = (inputs > 0) & (inputs < 6)
    np.testing.assert_allclose(mean[inside], np.sin(inputs[inside]), atol=0.01)


def test_model_is_calibrated_on_its_own_samples(run):
    model, data = run.model(1000), run.transitions(1001)
    mean, variance = model.predict(data.obs, data.action)
    sampled = np.random.default_rng(0).normal(mean, np.sqrt(variance))
    sampled[:, 0] += 2 * np.pi
    held_out = mg.Transitions(**vars(data) | {"next_obs": sampled})
    levels, inside = mg.plots.calibration({"": model}, held_out).axes[0].lines[1].get_data()
    np.testing.assert_allclose(inside, levels, atol=0.07)


def test_invalid_arguments_raise_value_error(run):
    for draw, cause in [
        (lambda: mg.plots.learning_curves({"a": run.results}, metric="fun"), "no column 'fun'"),
        (lambda: mg.plots.maze(run), "only a gridworld"),
        (lambda: mg.plots.speeds(run.episodes(1000)), "one episode"),
        (lambda: mg.plots.value_and_policy(run, 1000, dims=(0, 8)), "two of the 8"),
        (lambda: mg.plots.length_scales(run.model(1000), names=["θ"]), "each of the 8"),
        (lambda: mg.plots.model_slices({"": run.model(1000)}, np.ones(8), [0], 0), "that differ"),
        (lambda: mg.plots.companion_policy(run, 1000), "observe_actions=True"),
        (lambda: mg.plots.companion_policy(run, 1000, companion=2), "from 0 to 1"),
        (lambda: mg.plots.sample_sets({}, 1000), "nothing to plot"),
    ]:
        with pytest.raises(ValueError, match=cause):
            draw()


def test_agent_learning_curve_shows_training_returns():
    agent = mg.Agent(LeastSquaresLearner(), Line().spec)
    for reward in (-3.0, -1.0):
        for x in (0.1, 0.2):
            agent.observe([x], [x], reward, [3 * x])
        agent.end_trial()
        agent.learn()
    (line,) = mg.plots.learning_curves({"agent": agent.run().results}).axes[0].lines
    assert line.get_xydata().tolist() == [[1, -6], [2, -2]]


def test_length_scales_label_inputs_and_show_linear_effects(run):
    scales, effects = mg.plots.length_scales(run.model(1000), list("abcdefgh")).axes[:2]
    labels = [label.get_text() for label in scales.get_xticklabels()]
    assert labels == ["cos a", "sin a", *"bcdefgh", "action"]
    # Each position follows its speed. The kernel or the linear part may explain the last cart's.
    assert [labels[row.argmax()] for row in effects.images[0].get_array()[[2, 4]]] == ["d", "f"]
    is_linear = effects.images[0].get_array()[6].max() > 0.1
    strength = effects.images[0].get_array() if is_linear else -scales.images[0].get_array()
    assert labels[strength[6].argmax()] == "h"


def test_agent_selects_columns_of_joint_actions(run):
    model, data = run.model(1000), run.transitions(1001)
    joint = dataclasses.replace(data, action=data.action * [-1, 1, 0])
    curves = [
        mg.plots.calibration({"": model}, rows, agent=agent).axes[0].lines[1].get_ydata()
        for rows, agent in [(data, None), (joint, 1)]
    ]
    np.testing.assert_array_equal(*curves)
    with pytest.raises(ValueError, match="pass agent="):
        mg.plots.calibration({"": model}, joint)


def test_agent_selects_state_of_team_member(run):
    policy = JointPolicy((None, run.ready(1000), None), None)
    state = TeamState(None, policy, None, None, None)
    team = types.SimpleNamespace(spec=mg.envs.MultiCartPoleTeam().spec, ready=lambda seed: state)
    samples = mg.plots.sample_sets({"": team}, 1000, agent=1).axes[0].lines[0].get_xydata()
    expected = mg.plots.sample_sets({"": run}, 1000).axes[0].lines[0].get_xydata()
    np.testing.assert_array_equal(samples, expected)
    assert len(samples) > 100 and np.abs(samples[:, 0]).max() <= np.pi
    with pytest.raises(ValueError, match="pass agent=0 to 2"):
        mg.plots.sample_sets({"": team}, 1000)


@pytest.mark.parametrize(
    ("discrete", "title", "value"), [(False, "action", 0.2), (True, "P(action = 0)", 0.3)]
)
def test_companion_policy_shows_its_columns_and_changes(run, discrete, title, value):
    bounds = {"companion_low": (0, 0), "companion_high": (1, 1), "discrete": discrete}
    model = types.SimpleNamespace(
        predict_companions=lambda obs: (np.tile([0.1, 0.2, 0.3, 0.4], (len(obs), 1)), None)
    )
    observing = types.SimpleNamespace(
        spec=dataclasses.replace(run.spec, **bounds),
        results=run.results.assign(changed_companion=[-1, 1, 1, 0]),
        transitions=run.transitions,
        model=lambda seed: model,
    )
    axes = mg.plots.companion_policy(observing, 1000, companion=1, dims=[0]).axes[0]
    assert axes.get_title() == f"companion 1: {title}\nchanged in trial 2"
    np.testing.assert_allclose(axes.lines[0].get_ydata(), value)
