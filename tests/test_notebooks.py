"""Each notebook runs in a real kernel, at sizes whose programs other tests compile too."""

from pathlib import Path

import nbclient
import nbformat
import pytest

SMALLER = {
    "free-run": "ROWS, LEARNER = 100, mg.Identification(max_history=1, nonlinear=False)",
    "partition": "SEEDS = 2",
    "posteriors": "TRIALS = (1, 2)",
    "sweep": "LEARNER, ENV, VALUES = mg.MLPR(members=1), mg.envs.Gridworld(), (0.0, 1.0)",
}


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_a_notebook_runs_and_shows_its_pictures(path):
    notebook = nbformat.read(path, as_version=4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += f"\n{SMALLER[path.stem]}"
    nbclient.execute(notebook, timeout=None)
    for cell in notebook.cells:
        if cell.cell_type == "code" and "mg.plots." in cell.source:
            assert "image/png" in cell.outputs[-1].data
