"""Free-run errors on measured data, beside the best least-squares ARX model.

Each model is fitted to the training rows with default settings. The free run is given the first
10 test outputs and all test inputs. docs/identification.md says where to get the files.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from study import write_table

import jaxmarl_gp as mg
from jaxmarl_gp.training.free_run import GIVEN_OBSERVATIONS, evaluate_free_run

DATA_SETS = ["tanks", "actuator", "dryer", "ball-and-beam", "emps"]


def read_data_set(name: str, directory: Path) -> list[np.ndarray]:
    """The training and the test rows (n, 2): the input, then the output."""

    def read_mat(file: str, *keys: str) -> np.ndarray:
        contents = scipy.io.loadmat(directory / file)
        return np.column_stack([contents[key].ravel() for key in keys]).astype(float)

    if name == "tanks":
        table = pd.read_csv(directory / "cascaded_tanks.csv")
        return [table[[f"u{part}", f"y{part}"]].to_numpy() for part in ("Est", "Val")]
    if name == "emps":
        return [read_mat(f"DATA_EMPS{part}.mat", "vir", "qm") for part in ("", "_PULSES")]
    if name == "actuator":
        return np.split(read_mat("actuator.mat", "u", "p"), 2)
    return np.split(np.loadtxt(directory / ("dryer.dat" if name == "dryer" else "ballbeam.dat")), 2)


def measure_data_set(name: str, directory: Path, out: Path) -> dict[str, str]:
    train, test = (
        {"action": rows[:, 0], "state": rows[:, 1]} for rows in read_data_set(name, directory)
    )
    start = time.process_time()
    run = mg.fit(train, validate=False)
    fit_seconds, model, start = time.process_time() - start, run.model(0), time.process_time()
    model.simulate(test["state"][:GIVEN_OBSERVATIONS], np.resize(test["action"], 1000))
    run_seconds = time.process_time() - start
    report = evaluate_free_run(model, run.spec, run.transitions(0), mg.read_log(test).data, [name])
    report.plot().savefig(out / f"{name}.png")
    errors, selected = report.table.iloc[0], run.results.iloc[0]
    return {
        "Data": name,
        "Training rows": f"{len(train['state']):,}",
        "Selected": f"{selected.structure}, history {selected.history:.0f}",
        "Free-run RMSE": f"{errors.free_run_rmse:.3g}",
        "ARX": f"{errors.arx_rmse:.3g}",
        "Inside the 95% band": f"{errors.free_run_covered:.0%}",
        "Fit (CPU s)": f"{fit_seconds:.0f}",
        "1,000 steps (CPU s)": f"{run_seconds:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the data files are")
    parser.add_argument("--only", nargs="+", choices=DATA_SETS, default=DATA_SETS)
    parser.add_argument("--out", type=Path, default=Path("results", "identification"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = [measure_data_set(name, args.directory, args.out) for name in args.only]
    write_table(args.out / "identification.md", "Free runs over the test rows.", rows)


if __name__ == "__main__":
    main()
