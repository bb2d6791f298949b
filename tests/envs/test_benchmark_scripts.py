import importlib

import numpy as np
import pandas as pd
import pytest

import jaxmarl_gp as mg
from tests.conftest import SCRIPTS


def test_suite_scores_lqr_on_discrete_actions_and_resumes(script, tmp_path, monkeypatch):
    arguments = "suite", "CartPole-v1", "--learner", "lqr", "--first-seed", "0"
    script(*arguments)
    table = (tmp_path / "standard.md").read_text("utf-8")
    assert "| `CartPole-v1` | 500 | 475 | 2 of 2 | 500 | 0 |" in table
    (path,) = tmp_path.glob("CartPole-v1/*/500.csv")
    assert pd.read_csv(path).env_steps.tolist() == [500, 500]
    monkeypatch.setattr(mg, "train", lambda *args, **kwargs: pytest.fail("trained again"))
    script(*arguments)
    assert (tmp_path / "standard.md").read_text("utf-8") == table


def test_regulator_optimum_matches_the_closed_form_of_an_integrator(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    env = importlib.import_module("suite_tasks").Regulator(lambda x, u: [u[0]], (1.0,))
    value = 0.0
    for _ in range(40):  # x' = x + 0.1 u, with the cost x'² + 0.1 u²
        value = (1 + value) * 0.1 / (0.1 + 0.01 * (1 + value))
    returns = env.compute_optimal_return(1 + np.array([[0.2], [-0.1]]))
    np.testing.assert_allclose(returns, -value * np.array([0.04, 0.01]), rtol=1e-5)


def test_plants_scores_all_controllers_on_the_same_episodes(script, tmp_path):
    assert script("plants", "servo", "--learner", "lqr", "--seeds", "1") >= {"plants.md"}
    cost = pd.read_csv(tmp_path / "servo.csv").set_index("controller").cost
    assert cost["learner"] == pytest.approx(cost["LQR"], rel=0.02)
    assert cost["PID"] == pytest.approx(cost["LQR"], rel=0.3)
