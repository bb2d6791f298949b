"""Time the GP core beside other libraries in one run, and optionally training.

It writes benchmark.txt, benchmark.json and benchmark.png, on the GPU if JAX sees one. The peers
come from `uv sync --group peers`.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
from contenders import CONTENDERS, Implementations
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import jaxmarl_gp as mg
from jaxmarl_gp.io.host_resources import count_cores
from jaxmarl_gp.training.resources import get_accelerators

PACKAGE, INPUT_DIM = "jaxmarl_gp", 10
MIN_SECONDS = 0.5  # of repeated calls in one measurement
Row = dict[str, Any]
SIZES = {  # GPs in a batch x rows of each
    "likelihood": "256x36 96x72 40x150 12x300 6x600 1x256 1x1024 1x2048 1x4096",
    "fit": "8x256",
    "predict": "8x128 1x256 1x1024 1x4096",
}
GPU_SIZES = SIZES | {"likelihood": "2048x36 512x128 512x256 256x512 1x1024 1x4096"}


@contextlib.contextmanager
def monitor_memory() -> Iterator[list[int]]:
    """Yields a list that fills with the process's resident bytes."""
    process, stop = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def poll() -> None:
        while not stop.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield sizes
    finally:
        stop.set()


def measure_call(call: Callable[[], Any]) -> tuple[Row, Any]:
    """The minimum time and the peak memory of a compiled call, and its result."""

    def time_call() -> tuple[float, Any]:
        start, result = time.perf_counter(), jax.block_until_ready(call())
        return time.perf_counter() - start, result

    with monitor_memory() as sizes:
        first, result = time_call()
    times = [first] if first > 3 else [first, time_call()[0]]  # warm-up is negligible beyond 3 s
    while sum(times[1:]) < MIN_SECONDS and first <= 3:
        times.append(time_call()[0])
    return {"seconds": min(times), "peak_mb": (max(sizes) - sizes[0]) / 1e6}, result


def measure_fastest(implementations: Implementations) -> tuple[Row, Any]:
    timings, start = [], time.perf_counter()
    for call in implementations:
        compile_seconds, (row, result) = time.perf_counter() - start, measure_call(call)
        timings.append((row | {"compile_seconds": compile_seconds}, result))
        start = time.perf_counter()
    return min(timings, key=lambda timing: timing[0]["seconds"])


def make_problem(count: int, n: int) -> tuple[np.ndarray, ...]:
    """Log hyperparameters, and standardized data in which 6 of the 10 inputs matter."""
    rng = np.random.default_rng(n)
    x = rng.normal(size=(count, n, INPUT_DIM))
    phases = x[..., :6] @ rng.normal(0, 0.4, (count, 6, 4))
    y = np.sin(phases + 1).sum(-1) + 0.1 * rng.normal(size=(count, n))
    x, y = ((a - a.mean(1, keepdims=True)) / a.std(1, keepdims=True) for a in (x, y))
    return np.log(np.tile([INPUT_DIM**0.5] * INPUT_DIM + [1.0, 0.05], (count, 1))), x, y


def compare_libraries(job: str, count: int, n: int, names: list[str]) -> Iterator[Row]:
    """Time a job in each library, once its answer has been checked against this package's."""
    arrays, expected = make_problem(count, n), None
    for name in names:
        # A batch keeps the cores busy by itself, and BLAS's own threads would spin against it.
        with threadpool_limits(1 if count > 1 and name != "gpytorch" else None, "blas"):
            row, result = measure_fastest(getattr(CONTENDERS[name](), job)(*arrays))
        answer = np.concatenate(jax.tree.leaves(result), axis=None)
        expected = answer if expected is None else expected
        if job == "fit":
            row["log_likelihood"] = answer.mean()
        else:
            np.testing.assert_allclose(answer, expected, rtol=1e-5, atol=1e-5, err_msg=name)
        yield {"job": job, "count": count, "n": n, "library": name, **row}


def measure_training(seed_counts: list[int], trials: int) -> Iterator[Row]:
    """Whole runs on the multi-cart-pole, and then one action and one moment-matched step."""
    train = functools.partial(mg.train, mg.CPT(), mg.envs.MultiCartPole(), trials=trials)
    start, run = time.perf_counter(), train(seeds=1)
    cold, common = time.perf_counter() - start, {"n": 25 * trials, "library": PACKAGE}
    for seeds in seed_counts:
        if get_accelerators():  # each batch size is a program of its own
            train(seeds=seeds)
        with monitor_memory() as sizes:
            start, _ = time.perf_counter(), train(seeds=seeds, first_seed=1000)
            row = {"seconds": time.perf_counter() - start, "peak_mb": (max(sizes) - sizes[0]) / 1e6}
        compiling = cold - row["seconds"] if seeds == 1 else np.nan
        yield {"job": "train", "count": seeds, **common, **row, "compile_seconds": compiling}
    policy, model, obs = run.policy(seed=0), run.model(seed=0), np.full(8, 0.1)
    policy(obs), model.rollout(obs, np.ones(10))  # compile
    yield {"job": "action", "count": 1, **common, **measure_call(lambda: policy(obs))[0]}
    row = measure_call(lambda: model.rollout(obs, np.ones(10)))[0]
    yield {"job": "moments", "count": 10, **common, **row}


def tabulate_timings(rows: pd.DataFrame, peak_rate: float) -> pd.DataFrame:
    """Milliseconds by library, the speedup over the fastest peer, and the fraction of peak."""
    index = ["job", "count", "n"]
    table = 1e3 * rows.pivot_table("seconds", index, "library", sort=False)
    table["speedup"] = table.drop(columns=PACKAGE).min(axis=1) / table[PACKAGE]
    package_rows = rows[rows.library == PACKAGE].set_index(index)
    work = np.array(
        [count * n**3 if job == "likelihood" else np.nan for job, count, n in package_rows.index]
    )
    table["% of peak"] = 100 * work / package_rows.seconds / peak_rate
    return table.join(package_rows[["compile_seconds", "peak_mb"]]).reset_index()


def plot_scaling(rows: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, own in rows[rows.job == "likelihood"].groupby("library", sort=False):
        each = (own.seconds / own["count"]).groupby(own.n).min()
        exponent = np.polyfit(np.log(each.index[-3:]), np.log(each.iloc[-3:]), 1)[0]
        axes.loglog(each, "o-", label=f"{name}: n^{exponent:.2f} at the top")
    axes.set(xlabel="rows n", ylabel="seconds for one likelihood and gradient")
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=[*SIZES, "train"], default=list(SIZES))
    parser.add_argument("--sizes", nargs="+", metavar="GPSxROWS", help="such as 64x200")
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS, default=list(CONTENDERS)[1:])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 8, 64], help="to train")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", count_cores())
    jax.config.update("jax_enable_x64", True)
    if not args.quick:
        jax.config.update("jax_enable_compilation_cache", False)  # compile times are results too

    def run_job(job: str) -> Iterator[Row]:
        if job == "train":
            yield from measure_training(args.seeds, 1 if args.quick else 5)
            return
        default = "1x16 1x24" if args.quick else (GPU_SIZES if get_accelerators() else SIZES)[job]
        for size in args.sizes or default.split():
            count, n = map(int, size.split("x"))
            yield from compare_libraries(job, count, n, [PACKAGE, *args.peers])

    measurements = []
    for row in (row for job in args.jobs for row in run_job(job)):
        print(row, flush=True)
        measurements.append(row)
    square = jnp.ones((side := 256 if args.quick else 8192 if get_accelerators() else 2048, side))
    rate = 2 * side**3 / measure_call(lambda: square @ square)[0]["seconds"]
    metadata = {
        "device": f"{jax.devices()[0].device_kind}, {count_cores()} cores",
        "matrix_product_gflops": round(rate / 1e9),
        "versions": {
            name: importlib.metadata.version(name) for name in ["jax", PACKAGE, *args.peers]
        },
    }
    rows = pd.DataFrame(measurements)
    table = tabulate_timings(rows, rate).to_string(
        index=False, na_rep="", float_format="{:.3g}".format
    )
    print(report := f"{metadata}\n\n{table}\n")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "benchmark.txt").write_text(report, "utf-8")
    records = json.loads(rows.to_json(orient="records"))
    (args.out / "benchmark.json").write_text(
        json.dumps({**metadata, "rows": records}, indent=1), "utf-8"
    )
    if "likelihood" in args.jobs:
        plot_scaling(rows).savefig(args.out / "benchmark.png", dpi=150)


if __name__ == "__main__":
    main()
