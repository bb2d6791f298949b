"""The runs in tests/stored were written by earlier versions. Fix the reader, never those files."""

import json
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from tests.stored_runs import ANSWERS_FILE, ROOT, sum_transitions

FORMAT_1 = ROOT / "format-1"
DIRECTORIES = sorted(file.parent for file in ROOT.rglob("run.json"))
REPLANNED = {FORMAT_1 / name for name in ("agent", "cpt", "fit", "mpc", "team")}
REPLANNED.add(ROOT / "format-2" / "cpt")  # algorithm version 2


def parametrize_by_run(directories):
    return pytest.mark.parametrize("directory", directories, ids=lambda d: str(d.relative_to(ROOT)))


def read_answers(directory):
    """The stored answers. The oldest files omit their inputs, which are every eighth transition."""
    data = mg.load(directory).transitions(1000)
    answers = json.loads((directory / ANSWERS_FILE).read_text())
    return {"obs": data.obs[::8], "action": data.action[::8]} | {
        name: np.array(values) for name, values in answers.items()
    }


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def assert_settings_equal(value, node):
    """Each stored number, flag or string equals the attribute of that name, if it still exists."""
    for name, stored in node["fields"].items():
        if not hasattr(value, name):
            continue
        if isinstance(stored, dict) and "fields" in stored:
            assert_settings_equal(getattr(value, name), stored)
        elif isinstance(stored, int | float | str):
            assert getattr(value, name) == stored, name


@parametrize_by_run(DIRECTORIES)
def test_results_transitions_and_settings_are_unchanged(directory):
    run, stored = mg.load(directory), json.loads((directory / "run.json").read_text())
    assert_frame_equal(run.results, pd.read_csv(directory / "results.csv"), check_dtype=False)
    data, answers = run.transitions(1000), read_answers(directory)
    assert set(map(tuple, answers["obs"])) <= set(map(tuple, data.obs))
    if "transition_sums" in answers:
        assert_close(sum_transitions(data), answers["transition_sums"])
    for part in ("learner", "spec", "env"):
        assert_settings_equal(getattr(run, part), stored[part] or {"fields": {}})
    for name, value in stored["learner"]["fields"].items():
        assert (
            hasattr(run.learner, name)
            or run.metadata["removed_settings"][f"learner.{name}"] == value
        )


@parametrize_by_run([d for d in DIRECTORIES if '"mean"' in (d / ANSWERS_FILE).read_text()])
def test_model_predictions_are_unchanged(directory):
    run, answers = mg.load(directory), read_answers(directory)
    obs, action, expected = (
        answers["obs"],
        answers["action"],
        (answers["mean"], answers["variance"]),
    )
    if not run.spec.seats:
        assert_close(run.model(1000).predict(obs, action), expected)
    for agent in range(len(run.spec.seats)):
        actual = run.model(1000, agent).predict(obs, action[:, [agent]])
        assert_close(actual, np.array(expected)[:, agent])


@parametrize_by_run([directory for directory in DIRECTORIES if directory not in REPLANNED])
def test_policy_acts_as_before(directory):
    policy, answers = mg.load(directory).policy(1000), read_answers(directory)
    assert_close([policy.make_controller()(obs) for obs in answers["obs"]], answers["actions"])


@parametrize_by_run([FORMAT_1 / "cpt", ROOT / "format-2" / "cpt"])
def test_replanned_policy_scores_no_worse(directory):
    run = mg.load(directory)
    assert run.evaluate().eval_return.item() >= run.results.eval_return.iloc[-1]


@pytest.mark.parametrize("flag", [False, True])
def test_outward_flag_becomes_equal_weights(tmp_path, flag):
    file = shutil.copytree(ROOT / "format-2" / "cpt-version-3", tmp_path / "run") / "seeds/1000.npz"
    with np.load(file) as archive:
        arrays = dict(archive)
    np.savez(file, **arrays | {"state.plan.values.moves_outward": np.array(flag)})
    plan = mg.load(tmp_path / "run").policy(1000).state.plan
    assert plan.values.outward_weights.tolist() == [flag, flag]


def test_train_extends_format_1_run_of_same_algorithm_version(tmp_path):
    shutil.copytree(FORMAT_1 / "mlpr", tmp_path, dirs_exist_ok=True)
    arguments = {"learner": mg.MLPR(), "env": mg.envs.Gridworld(), "seeds": 2, "first_seed": 1000}
    assert_frame_equal(mg.train(**arguments, out=tmp_path).results, mg.train(**arguments).results)


def test_train_rejects_format_1_run_of_another_algorithm_version(tmp_path):
    shutil.copytree(FORMAT_1 / "cpt", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="algorithm_version"):
        mg.train(mg.CPT(), mg.envs.MultiCartPole(), seeds=1, first_seed=1000, out=tmp_path)


def test_setting_above_its_current_limit_is_lowered_and_listed(tmp_path):
    file = shutil.copytree(FORMAT_1 / "cpt", tmp_path / "run") / "run.json"
    file.write_text(file.read_text().replace('"support": 512', '"support": 2048'))
    run = mg.load(file.parent)
    assert run.learner.support == 1024
    assert run.metadata["removed_settings"] == {"learner.support": 2048}


def test_team_continues_from_its_window_of_trials():
    run = mg.load(FORMAT_1 / "team")
    history = run.directory.read_record(1000, run.learner, run.spec).transitions
    assert history.trial.tolist() == [1] * 25 + [2] * 25
    np.testing.assert_array_equal(history.obs[25:], run.transitions(1000).obs)


def test_agent_continues_and_overwrites_format_1_run(tmp_path):
    agent = mg.Agent.load(shutil.copytree(FORMAT_1 / "mlpr-agent", tmp_path / "run"))
    agent.observe([4], 1, 1.0, [5])
    agent.learn()
    agent.save(tmp_path / "run")
    assert mg.load(tmp_path / "run").results.env_steps.tolist() == [20, 40, 60, 61]


def test_sweep_extends_format_1_sweep(tmp_path):
    shutil.copytree(FORMAT_1 / "sweep", tmp_path, dirs_exist_ok=True)
    plan = {"env": "gridworld", "learner": "mlpr", "set": {"discount": [0.9, 0.99]}}
    results = mg.sweep(plan | {"seeds": 2, "first_seed": 1000}, tmp_path).results
    expected = pd.read_csv(FORMAT_1 / "sweep" / "results.csv")
    actual = results.query("seed == 1000 and trial <= 4").reset_index(drop=True)
    assert_frame_equal(actual[expected.columns], expected, check_dtype=False)
    assert len(results) == 20 and len(list(tmp_path.glob("*/run.json"))) == 2


def test_report_shows_the_carts_and_the_maze(tmp_path):
    page = mg.report(FORMAT_1 / "cpt", FORMAT_1 / "mlpr", out=tmp_path).read_text("utf-8")
    (animation,) = tmp_path.glob("*.gif")
    with PIL.Image.open(animation) as picture:
        assert picture.n_frames > 50
    assert page.count('alt="A greedy episode"') == 2 and "data:image/gif" in page
