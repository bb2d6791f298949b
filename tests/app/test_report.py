import html.parser

import numpy as np
import pandas as pd
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.io.record import Record
from tests.tiny import Line

SCRIPT, FORMULA, MATH = "<script>alert(1)</script>", "=1+1", r"_$\undefined{$"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def sweep_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    grids = [
        {"name": SCRIPT},
        {"name": FORMULA, "set": {"gain": 0.5}},
        {"name": MATH, "set": {"gain": "inf"}},
        {"name": "broken", "learner": "tests.tiny:BrokenLearner"},
    ]
    config = {
        "env": "tests.tiny:Line",
        "learner": "tests.tiny:LeastSquaresLearner",
        "trials": 2,
        "grid": grids,
    }
    sweep = mg.sweep(config, directory, command="jaxmarl-gp sweep 'a <b>.toml'")
    return sweep, mg.report(directory, directory, env=Line())


def test_page_is_self_contained_and_escapes_names(sweep_report):
    page, directory = Page(sweep_report[1]), sweep_report[1].parent
    assert not page.tags & {"script", "b"} and all(n in page.text for n in (SCRIPT, FORMULA, MATH))
    assert all(link.startswith(("data:image/", "#")) for link in page.links)
    assert "jaxmarl-gp sweep 'a <b>.toml'" in page.text
    figures = [path.read_bytes()[:4] for path in directory.glob("*.pdf")]
    assert figures == [b"%PDF"] * 4 and sum(link[0] != "#" for link in page.links) == 4
    for table in (directory / "summary.csv", directory.parent / "results.csv"):
        assert {SCRIPT, f"'{FORMULA}", MATH} <= set(pd.read_csv(table).run)


def test_summary_has_interquartile_means_and_counts_failures(sweep_report):
    table = pd.read_csv(sweep_report[1].with_name("summary.csv"), index_col="run")
    last = sweep_report[0].runs[SCRIPT].results.query("trial == 2")
    row = table.loc[SCRIPT]
    assert row["return"] == pytest.approx(np.sort(last.eval_return)[2:6].mean())
    assert row.return_low < row["return"] < row.return_high and row.solved == last.solved.mean()
    assert table.loc[MATH, ["seeds", "failed", "solved"]].tolist() == [8, 8, 0]
    assert table.loc["broken", ["seeds", "unfinished"]].tolist() == [0, 8] and len(table) == 4
    text = Page(sweep_report[1]).text
    assert "2 of 4 runs have failures" in text and "the model could not be fitted" in text
    assert "ArithmeticError: a bug in the learner" in text


def test_random_policy_matches_its_expected_return(sweep_report):
    table = pd.read_csv(sweep_report[1].with_name("summary.csv"), index_col="run")
    # After k uniform actions, x has variance 1/3 + 4k/3.
    expected, row = -sum(1 / 3 + 4 * k / 3 for k in range(1, 7)), table.loc[SCRIPT]
    assert row.random_return == pytest.approx(expected, rel=0.2)
    assert row.beats_random == 1 and row.beats_random_low > 0.5
    assert table.beats_random[MATH] == 0 and "Beats the random policy" in Page(sweep_report[1]).text


def test_report_without_environment_says_so_and_shows_planner_and_violations(tmp_path):
    spec = mg.envs.MultiCartPole().spec
    results = {"env_steps": [5, 9], "train_return": [-4, -2], "violations": [2, 3]}
    record = Record(0).append_results(results | {"planner": ["backup", "mpc"]})
    for name, observes in {"observing": True, "plain": False}.items():
        mg.Run(mg.CPT(observe_actions=observes), spec, {0: record}, 2).save(tmp_path / name)
    page = mg.report(tmp_path / "observing", tmp_path / "plain")
    table = pd.read_csv(page.with_name("summary.csv"), index_col="run")
    columns = ["return", "return_column", "planner", "violations", "observe_actions"]
    assert table.loc["observing", columns].tolist() == [-2, "train_return", "mpc", 3, True]
    assert not table.observe_actions["plain"]
    expected = "actions observed", "actions not observed", "no random-policy baseline"
    assert all(phrase in Page(page).text for phrase in expected)
