"""One HTML page for any runs and sweeps, with its figures as PDF and its table as CSV."""

import base64
import collections
import importlib.resources
import io
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from jaxmarl_gp.app import plots, statistics
from jaxmarl_gp.app.plots.figure import COLORS, Figure
from jaxmarl_gp.app.plots.learning_curves import plot_diagnostics
from jaxmarl_gp.app.random_policy import evaluate_random_policy
from jaxmarl_gp.buffer import select_rows
from jaxmarl_gp.envs import Gridworld, MultiCartPoleTeam
from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.experiments.sweep import list_run_directories
from jaxmarl_gp.io.atomic_write import make_subdirectory, open_atomic, write_csv
from jaxmarl_gp.io.serialization import ExternalCodeError
from jaxmarl_gp.training.load import StoredRun, load

PAGE_FILE, TABLE_FILE = "report.html", "summary.csv"
MAX_PLOTTED_RUNS = len(COLORS)  # of one task; its table lists all


def report(
    *directories: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    animate: bool = True,
    env: Task | None = None,
) -> Path:
    """Write the report, and return the path of its page.

    Args:
        *directories: Runs or sweeps, finished or not. Runs on the same task are compared.
        out: The output directory; by default `report` in the first of `directories`.
        animate: Whether to show a greedy episode of tasks that can be drawn, at one compile each.
        env: Your own environment, for the random-policy baseline of the runs that have its spec.
    """
    if not directories:
        raise ValueError("report requires at least one directory, got none")
    runs = _load_runs([Path(directory) for directory in directories])
    if out is None:
        make_subdirectory(output_directory := Path(directories[0], "report"))
    else:
        (output_directory := Path(out)).mkdir(parents=True, exist_ok=True)
    runs_by_task: dict[str, dict[str, StoredRun]] = collections.defaultdict(dict)
    for name, run in runs.items():
        runs_by_task[json.dumps([run.metadata["env"], run.metadata["spec"]])][name] = run
    sections = [
        _build_section(number, task_runs, output_directory, animate, env)
        for number, task_runs in enumerate(runs_by_task.values(), 1)
    ]
    rows = [{"task": section["task"], **row} for section in sections for row in section["rows"]]
    write_csv(output_directory / TABLE_FILE, pd.DataFrame(rows))
    source = importlib.resources.files("jaxmarl_gp.app").joinpath(PAGE_FILE).read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(sections=sections, runs=runs, commands=_list_commands(runs))
    with open_atomic(output_directory / PAGE_FILE) as file:
        file.write(page.encode())
    return output_directory / PAGE_FILE


def _load_runs(directories: list[Path]) -> dict[str, StoredRun]:
    """Each run once, by its name, and by its path too where names collide."""
    paths = {
        path.resolve(): path
        for directory in directories
        for path in list_run_directories(directory)
    }
    runs = {path: load(path) for path in paths.values()}
    name_counts = collections.Counter(run.name for run in runs.values())
    return {
        run.name if name_counts[run.name] == 1 else f"{run.name} ({path})": run
        for path, run in runs.items()
    }


def _build_section(
    number: int, runs: Mapping[str, StoredRun], directory: Path, animate: bool, env: Task | None
) -> dict[str, Any]:
    """The template's variables for one task. Its figures are also written to `directory`."""
    first = next(iter(runs.values()))
    task, env = _format_task_name(first), _resolve_env(first, env)
    random_returns = np.empty(0) if env is None else evaluate_random_policy(env)
    table = pd.DataFrame({"run": n, **_summarize_run(r, random_returns)} for n, r in runs.items())
    table = table.sort_values("return", ascending=False, kind="stable")
    plotted = {name: runs[name].results for name in table.run[:MAX_PLOTTED_RUNS]}
    scored = {name: plotted[name] for name in table.dropna(subset="return").run if name in plotted}
    stem = f"{number}-{re.sub(r'[^A-Za-z0-9]+', '-', task)[:60]}"

    def save_figure(name: str, figure: Figure) -> str:
        with open_atomic(directory / f"{stem}-{name}.pdf") as file:
            figure.savefig(file, format="pdf")
        figure.savefig(image := io.BytesIO(), format="svg")
        return _encode_data_url("image/svg+xml", image.getvalue())

    pairs = itertools.permutations(scored, 2)
    diagnostics = plot_diagnostics(plotted)
    section = {
        "task": task,
        "rows": table.to_dict("records"),
        "plotted": list(plotted),
        "curves": {text: save_figure(name, fig) for name, text, fig in _plot_curves(scored, table)},
        "compared": list(scored),
        "comparisons": {(a, b): statistics.compare_results(scored[a], scored[b]) for a, b in pairs},
        "diagnostics": diagnostics and save_figure("diagnostics", diagnostics),
        "episode": None,
    }
    best = runs[table.run.iloc[0]]
    if animate and (seed := _find_median_seed(best)) is not None:
        if isinstance(env, MultiCartPoleTeam):
            content = _render_animation(best, env, seed)
            with open_atomic(directory / f"{stem}.gif") as file:
                file.write(content)
            section["episode"] = _encode_data_url("image/gif", content), seed
        elif isinstance(env, Gridworld) and best.env is not None:
            section["episode"] = save_figure("maze", plots.maze(best, seed)), seed
    return section


def _resolve_env(run: StoredRun, supplied: Task | None) -> Task | None:
    """The run's environment, or None if neither the package nor the caller can provide it."""
    try:
        stored = run.env
    except ImportError:  # the report must not require the library that training used
        stored = None
    return supplied if stored is None and supplied and supplied.spec == run.spec else stored


def _summarize_run(run: StoredRun, random_returns: np.ndarray) -> dict[str, Any]:
    """A row of summary.csv."""
    results = run.results
    row: dict[str, Any] = statistics.summarize_final_trial(results, random_returns)
    row |= {"failed": len(run.failures), "unfinished": len(run.unfinished)}
    row["return_column"] = statistics.select_return_column(results)
    row["violations"] = np.nan
    if "violations" in results:  # cumulative over a seed's trials
        row["violations"] = results.groupby("seed").violations.max().sum()
    planners = results.planner[results.trial == row["trial"]] if "planner" in results else ()
    row["planner"] = ", ".join(sorted(map(str, set(planners) - {""})))
    has_companions = run.spec.agent_count > 1
    row["observe_actions"] = _observes_actions(run.metadata["learner"]) if has_companions else None
    return row


def _observes_actions(node: Any) -> bool:
    """Whether encoded settings have `observe_actions=True` at any depth, as in a team's members."""
    if isinstance(node, dict):
        return node.get("observe_actions") is True or _observes_actions(list(node.values()))
    return isinstance(node, list) and any(map(_observes_actions, node))


def _plot_curves(
    results: Mapping[str, pd.DataFrame], summary: pd.DataFrame
) -> Iterator[tuple[str, str, Figure]]:
    """The file name, caption and figure of each learning curve."""
    if not results:
        return
    trial_counts = [table.trial.max() for table in results.values()]
    log = max(trial_counts) > 10 * min(trial_counts)
    statistic = statistics.compute_interquartile_mean
    baseline = summary.random_return.iloc[0]
    for by, unit in {"trial": "trial", "env_steps": "environment step"}.items():
        figure = plots.learning_curves(
            results, by=by, statistic=statistic, log=log, random_return=baseline
        )
        yield f"return-by-{by}", f"Interquartile mean of the return, by {unit}", figure
    if summary.solved.notna().any():
        figure = plots.learning_curves(results, metric="solved", log=log)
        yield "solved", "Fraction of seeds solved, by trial", figure


def _render_animation(run: StoredRun, env: MultiCartPoleTeam, seed: int) -> bytes:
    animation = plots.cart_animation(select_rows(run.episodes(seed, 1, env), 0), env=env)
    with tempfile.TemporaryDirectory() as directory:  # matplotlib writes only to a path
        animation.save(path := Path(directory, "episode.gif"), "pillow", dpi=80)
        return path.read_bytes()


def _find_median_seed(run: StoredRun) -> int | None:
    """The seed with the median final return, if its policy loads without the user's code."""
    try:
        _ = run.learner
    except ExternalCodeError:
        return None
    last = run.results.dropna(subset="eval_return").groupby("seed").tail(1)
    return int(last.sort_values("eval_return").seed.iloc[len(last) // 2]) if len(last) else None


def _format_task_name(run: StoredRun) -> str:
    env = run.metadata["env"] or {"type": "logged data"}
    name = run.metadata.get("env_name") or env.get("type") or env["external"].rpartition(":")[2]
    settings = run.metadata.get("settings", {}).items()
    return " ".join([name, *(f"{k[4:]}={value}" for k, value in settings if k.startswith("env."))])


def _list_commands(runs: Mapping[str, StoredRun]) -> list[tuple[str, str, str]]:
    """Each distinct command, with its sweep file and the library versions that ran it."""
    commands = []
    for metadata in (run.metadata for run in runs.values()):
        versions = "; ".join(", ".join(map(" ".join, v.items())) for v in metadata["versions"])
        commands.append((metadata.get("command", ""), metadata.get("sweep_file", ""), versions))
    return list(dict.fromkeys(commands))


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
