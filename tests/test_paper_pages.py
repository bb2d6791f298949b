"""The pages on the papers name functions that exist, and their examples run."""

import pkgutil
import re

import pytest

from tests.test_guides import DOCS, run_guide


def test_each_equation_maps_to_an_existing_function():
    page = (DOCS / "equations.md").read_text("utf-8")
    names = re.findall(r"`((?:envs|gp|learners|models|planning|tabular)\.[\w.]+)`", page)
    assert len(names) > 25
    for name in names:
        assert callable(pkgutil.resolve_name(f"jaxmarl_gp.{name}"))


@pytest.mark.parametrize("page", ["mlpr", "plots"])
def test_example_saves_its_figures(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_guide(page)
    assert list(tmp_path.glob("*.png"))
