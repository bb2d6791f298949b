"""Learning curves, and the learners' diagnostics by trial."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from jaxmarl_gp.app.plots.figure import COLORS, Figure, add_legend, escape_mathtext, make_panels
from jaxmarl_gp.app.statistics import select_return_column, summarize_by_trial
from jaxmarl_gp.io.record import COLUMNS

LABELS = {
    "trial": "trials",
    "env_steps": "environment steps",
    "eval_return": "return",
    "train_return": "return of the training episode",
    "success_rate": "fraction of episodes that succeed",
    "solved": "fraction of seeds solved",
    "steps_to_goal": "steps to the goal",
}


def learning_curves(
    results: Mapping[str, pd.DataFrame],
    *,
    by: str = "trial",
    metric: str | None = None,
    statistic: Callable[..., Any] = np.mean,
    log: bool = False,
    random_return: float = np.nan,
) -> Figure:
    """A curve with its 95% interval over seeds for each named table like results.csv.

    A failed seed counts with the worst score in its table, and the legend says how many failed.

    Args:
        results: The tables by name.
        by: `trial` or `env_steps`.
        metric: Any numeric column. By default `eval_return`, or `train_return` for a run without
            evaluations, such as an `Agent`'s.
        statistic: The aggregate over seeds, such as `np.median`. It must accept `axis`.
        log: Whether the horizontal axis is logarithmic.
        random_return: The return of the random policy, drawn as a dashed line.
    """
    if by not in ("trial", "env_steps"):
        raise ValueError(f"by must be 'trial' or 'env_steps', got {by!r}")
    figure, (axes,) = make_panels()
    lines, names = [], []
    for name, table in results.items():
        column = metric or select_return_column(table)
        if column not in table.select_dtypes(["number", "bool"]) and not table.empty:
            numeric = ", ".join(table.select_dtypes("number").columns)
            raise ValueError(f"{name} has no column {column!r} of numbers: it has {numeric}")
        curve = summarize_by_trial(table, column, statistic).astype(float)
        (line,) = axes.plot(curve[by], curve.estimate, marker="o" if len(curve) < 30 else "", ms=4)
        axes.fill_between(curve[by], curve.low, curve.high, color=line.get_color(), alpha=0.2, lw=0)
        seeds, failed = table.seed.nunique(), table.seed[table.status != "ok"].nunique()
        note = f"{seeds} seed{'s' * (seeds != 1)}" + (f", {failed} failed" if failed else "")
        lines.append(line)
        names.append(f"{name} ({note}{', training episodes' * (column == 'train_return')})")
    if np.isfinite(random_return):
        lines.append(axes.axhline(random_return, color="gray", linestyle="--"))
        names.append("random policy")
    metric = metric or "eval_return"
    axes.set(xlabel=LABELS[by], ylabel=escape_mathtext(LABELS.get(metric, metric)))
    if log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(ScalarFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    add_legend(axes, lines, names)
    return figure


def plot_diagnostics(results: Mapping[str, pd.DataFrame]) -> Figure | None:
    """A panel for each additional numeric column: its median and quartiles over the seeds."""
    numeric = {name for table in results.values() for name in table.select_dtypes("number")}
    if not (columns := sorted(numeric - set(COLUMNS))):
        return None
    figure, grid = make_panels(len(columns), (3.2, 2.5))
    lines = {}
    for axes, column in zip(grid, columns, strict=True):
        for color, (name, table) in zip(COLORS, results.items(), strict=False):
            if column in table:
                quartiles = table.groupby("trial")[column].quantile([0.25, 0.5, 0.75]).unstack()
                (lines[name],) = axes.plot(quartiles[0.5], ".-", color=color)
                low, high = quartiles[0.25], quartiles[0.75]
                axes.fill_between(quartiles.index, low, high, fc=color, alpha=0.2)
        axes.set(xlabel="trials", title=escape_mathtext(column))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    entries = [*lines.values()], [escape_mathtext(name) for name in lines]
    figure.legend(*entries, loc="outside lower center", ncols=len(columns[:4]), frameon=False)
    return figure
