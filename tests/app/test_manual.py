"""The examples of docs/training.md and docs/sweeps.md work as printed."""

import re
import tomllib

import numpy as np

from jaxmarl_gp.experiments.sweep import describe_sweep
from tests.test_guides import DOCS, run_guide


def test_the_training_example_predicts_its_own_transitions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_guide("training")
    run, obs = names["run"], names["obs"]
    assert run.results.env_steps.tolist() == [25, 50] * 2 and run.failures.empty
    assert names["action"].shape == (50, 1) and (names["variance"] > 0).all()
    data = run.transitions(0)
    error = run.model(seed=0).predict(obs, data.action)[0] - data.next_obs
    assert error[:, 1].std() < 0.2 * (data.next_obs - obs)[:, 1].std()
    last = run.results.query("trial == 2").eval_return
    assert len(names["actions"]) == 3 and names["policy"]([0, 0]) in range(4)
    np.testing.assert_allclose(run.evaluate().eval_return, last, rtol=1e-3)


def test_the_sweep_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_guide("sweeps")
    assert len(names["sweep"].results) == 2 * 16 * 5 and names["page"].exists()
    (file,) = re.findall(r"```toml\n(.*?)```", (DOCS / "sweeps.md").read_text("utf-8"), re.S)
    assert describe_sweep(tomllib.loads(file)).program.nunique() == 5
