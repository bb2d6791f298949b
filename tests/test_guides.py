"""The guides' Python runs as printed. Their CPT examples share one spec, and so their compiles."""

import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmarl_gp as mg

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    page
    for page in ("../README", *sorted(path.stem for path in DOCS.glob("*.md")))
    if "```python" in (DOCS / f"{page}.md").read_text("utf-8")
]
# Other tests run these pages, and also check their results.
TESTED_SEPARATELY = {
    *("export", "identification", "mlpr", "own-simulator", "plots", "rig", "sweeps", "training")
}


def run_guide(guide):
    """Execute the page's Python blocks in order, and return their variables."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{guide}.md").read_text("utf-8"), re.S)
    assert blocks
    names = {"__name__": "guide"}
    exec(compile("\n".join(blocks), guide, "exec"), names)
    return names


@pytest.mark.parametrize("guide", [page for page in PAGES if page not in TESTED_SEPARATELY])
def test_guide_runs(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_guide(guide)


def test_the_rig_guide_learns_within_its_first_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_guide("rig")["eager"].run()
    assert run.results.env_steps.tolist() == [3, 6, 9] and set(run.transitions(0).trial) == {1}
    assert run.policy(0)([0.6]) < 0


def test_simulator_agent_and_csv_give_equivalent_policies(tmp_path):
    trained = run_guide("own-simulator")["run"]
    data = trained.transitions(0)

    agent = mg.Agent(mg.CPT(), trained.spec)
    for row in zip(data.obs, data.action, data.reward, data.next_obs, strict=True):
        agent.observe(*row)
    agent.learn()

    columns = np.column_stack([data.obs, data.action, data.reward, data.next_obs, data.trial])
    table = pd.DataFrame(columns, columns=["state", "action", "reward", "next_state", "episode"])
    table.to_csv(tmp_path / "log.csv", index=False)
    bounds = {"action_low": -1, "action_high": 1}
    mg.fit(tmp_path / "log.csv", learner=mg.CPT(), out=tmp_path / "run", **bounds)

    runs = agent.run(), mg.load(tmp_path / "run"), trained
    jax.tree.map(np.testing.assert_array_equal, *(run.ready(0) for run in runs[:2]))
    observed, logged, simulated = ([run.policy(0)([x]) for x in (-0.8, -0.2, 0.3)] for run in runs)
    np.testing.assert_array_equal(observed, logged)
    # The simulator's run updated after each trial, and so its searches had warm starts.
    np.testing.assert_allclose(simulated, observed, atol=0.02)
