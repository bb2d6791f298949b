import os
import subprocess
import sys
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile

ROOT = Path(__file__).parents[2]


def test_the_installed_wheel_trains_and_reports_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site, scripts = tmp_path / "site", tmp_path / "bin"
    scheme = {"purelib": str(site), "scripts": str(scripts)}
    with WheelFile.open(wheel) as source:
        install(source, SchemeDictionaryDestination(scheme, sys.executable, "posix"), {})
    assert (site / "jaxmarl_gp" / "py.typed").exists()

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True
        )

    command = "train gridworld --learner q-learning --trials 1 --seeds 1 --out run"
    assert "Saved in run" in run_python(scripts / "jaxmarl-gp", *command.split())
    program = "import jaxmarl_gp as mg; mg.report('run', animate=False); print(mg.__file__)"
    assert run_python("-c", program).startswith(str(site))
    assert "<table" in (tmp_path / "run" / "report" / "report.html").read_text("utf-8")
