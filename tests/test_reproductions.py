"""The quick mode of the scripts that reproduce the papers, and their search of settings."""

import dataclasses
import runpy

from tests.conftest import SCRIPTS


def test_mlpr_reproduction_writes_its_tables_and_figures(script, tmp_path):
    assert script("reproduce_mlpr") == {"returns.md", "mazes.md", "curves.png", "figure-2.png"}
    assert "| `q-learning` | 500 | 100%" in (tmp_path / "returns.md").read_text("utf-8")


def test_cpt_reproduction_writes_its_tables_and_figures(script, tmp_path):
    tables = {f"{name}.md" for name in ("learning", "table-1", "control", "reward", "ablation")}
    figures = {f"figure-{n}-{name}.png" for n in (3, 4, 5, 6) for name in ("cpt", "cpt-paper")}
    assert script("reproduce_cpt") >= tables | figures | {"figure-7.png"}
    assert "nan" not in (tmp_path / "table-1.md").read_text("utf-8")


def test_search_finds_the_best_settings_on_tuning_seeds(tmp_path):
    study = runpy.run_path(str(SCRIPTS / "study.py"))["Study"](tmp_path, seeds=2, quick=False)
    settings, seeds = dataclasses.make_dataclass("Settings", ["a", "b"]), []

    def compute_score(candidate, seed):
        seeds.append(seed)
        return -abs(candidate.a - 3) - abs(candidate.b - 1)

    study.search_settings(
        "toy", settings(0, 0), {"a": range(5), "b": range(3)}, compute_score, draws=60
    )
    assert "ends at `a=3`, `b=1`" in (tmp_path / "search-toy.md").read_text("utf-8")
    assert seeds == list(range(180))
