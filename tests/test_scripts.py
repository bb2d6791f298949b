"""The quick mode of the scripts that measure learning and speed."""

import json
import subprocess
import sys

from tests.conftest import SCRIPTS


def test_teams_script_writes_its_tables(script, tmp_path):
    assert script("teams", "alarms", "carts") == {"alarms.md", "carts.md"}
    assert "| actions not observed | 0% (" in (tmp_path / "alarms.md").read_text("utf-8")
    assert "nan" not in (tmp_path / "carts.md").read_text("utf-8")


def test_benchmark_agrees_with_its_peers(tmp_path):
    options = ["--quick", "--jobs", "likelihood", "--peers", "tinygp", "scikit-learn"]
    command = [sys.executable, SCRIPTS / "benchmark.py", *options, "--out", tmp_path]
    subprocess.run(command, check=True)
    rows = json.loads((tmp_path / "benchmark.json").read_text("utf-8"))["rows"]
    assert {row["library"] for row in rows} == {"jaxmarl_gp", "tinygp", "scikit-learn"}
    assert (tmp_path / "benchmark.png").exists()
