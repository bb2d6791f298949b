"""95% intervals over seeds, and comparisons of runs (Agarwal et al. 2021)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize, stats

Z95 = stats.norm.ppf(0.975)


class Interval(NamedTuple):
    """An estimate and its 95% interval. `f"{interval:.1f}"` gives `2.0 (1.5 to 2.5)`."""

    estimate: float = np.nan
    low: float = np.nan
    high: float = np.nan

    def __format__(self, spec: str) -> str:
        return f"{self.estimate:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def compute_wilson_interval(outcomes: ArrayLike) -> Interval:
    """The fraction of outcomes (n,) that are true, with Wilson's interval."""
    successes = np.asarray(outcomes, bool)
    bounds = stats.binomtest(int(successes.sum()), successes.size).proportion_ci(method="wilson")
    return Interval(successes.mean(), *bounds)


def bootstrap(
    *samples: ArrayLike, statistic: Callable[..., Any] = np.mean, paired: bool = False
) -> Interval:
    """`statistic(*samples, axis=-1)` with an interval, which is NaN for a single seed.

    The percentile interval follows skew, but is far too narrow for few seeds. So it is joined with
    Student's t interval on the bootstrap's standard error.
    """
    arrays = [np.asarray(sample, float) for sample in samples]
    estimate, seed_count = float(statistic(*arrays, axis=-1)), min(map(len, arrays))
    if seed_count < 2:
        return Interval(estimate)
    rng = np.random.default_rng(0)

    def resample(count: int) -> np.ndarray:
        indices = [rng.integers(len(array), size=(count, len(array))) for array in arrays]
        return statistic(*(a[indices[0 if paired else i]] for i, a in enumerate(arrays)), axis=-1)

    estimates = np.concatenate([resample(500) for _ in range(4)])
    multiplier = stats.t.ppf(0.975, seed_count - 1) * np.sqrt(seed_count / (seed_count - 1))
    if np.isfinite(estimates).all():
        low, high = np.quantile(estimates, [0.025, 0.975])
        margin = multiplier * estimates.std()
        return Interval(estimate, min(low, estimate - margin), max(high, estimate + margin))
    # "Never solved" counts as infinity, which has no standard error: widen the percentiles instead.
    tail = stats.norm.sf(multiplier)
    return Interval(estimate, *np.quantile(estimates, [tail, 1 - tail], method="nearest"))


def compute_interquartile_mean(values: np.ndarray, axis: int = -1) -> Any:
    """The mean of the middle half."""
    return stats.trim_mean(values, 0.25, axis=axis)


def compute_probability_of_improvement(first: ArrayLike, second: ArrayLike) -> Interval:
    """P(a draw like `first` (n,) exceeds one like `second` (m,)), with ties counted as half.

    The interval is the score interval of Newcombe (2006) with a continuity correction. It excludes
    0.5 when the Mann-Whitney test rejects, and keeps its width when one sample wins every pair.
    """
    n, m = np.size(first), np.size(second)
    estimate = (stats.rankdata(np.append(first, second))[:n].sum() - n * (n + 1) / 2) / (n * m)

    def find_lower_bound(observed: float) -> float:
        corrected = observed - 0.5 / (n * m)

        def compute_excess(p: float) -> float:
            dependence = ((n + m) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))
            return corrected - p - Z95 * np.sqrt(p * (1 - p) * (1 + dependence) / (n * m))

        return optimize.brentq(compute_excess, 0, corrected) if corrected > 0 else 0.0

    return Interval(estimate, find_lower_bound(estimate), 1 - find_lower_bound(1 - estimate))


def select_return_column(results: pd.DataFrame) -> str:
    """`eval_return`, or `train_return` for a run that has no evaluations, such as an `Agent`'s."""
    has_train_return = "train_return" in results and results.train_return.notna().any()
    return (
        "train_return" if has_train_return and results.eval_return.isna().all() else "eval_return"
    )


def get_scores(results: pd.DataFrame, metric: str = "eval_return") -> pd.Series:
    """A column of results.csv, in which a failed seed has the worst score that any seed had."""
    column = results[metric]
    worst = {"solved": 0.0, "success_rate": 0.0}
    is_cost = metric == "steps_to_goal" or metric.endswith("violations")
    fallback = column.max() if is_cost else column.min()
    return column.where(results.status == "ok", worst.get(metric, fallback))


def get_returns_by_trial(results: pd.DataFrame) -> dict[int, np.ndarray]:
    """The returns (seeds,) of each fully evaluated trial; −inf for a failed seed."""
    returns = results[select_return_column(results)].where(results.status == "ok", -np.inf)
    groups = returns.groupby(results.trial)
    return {trial: group.to_numpy(float) for trial, group in groups if group.notna().all()}


def compare_results(first: pd.DataFrame, second: pd.DataFrame) -> tuple[Interval, int]:
    """The probability of improvement at the last trial that both evaluated, and that trial or 0."""
    first_returns, second_returns = map(get_returns_by_trial, (first, second))
    if not (trial := max(first_returns.keys() & second_returns.keys(), default=0)):
        return Interval(), 0
    return compute_probability_of_improvement(first_returns[trial], second_returns[trial]), trial


def summarize_scores(scores: pd.Series, statistic: Callable[..., Any] = np.mean) -> Interval:
    """The interval of one trial's rows of `get_scores`; NaN if any is missing."""
    if scores.empty or scores.isna().any():
        return Interval()
    if scores.name == "solved":
        return compute_wilson_interval(scores)
    interval = bootstrap(scores, statistic=statistic)
    return Interval(*np.clip(interval, 0, 1)) if scores.name == "success_rate" else interval


def summarize_by_trial(
    results: pd.DataFrame, metric: str = "eval_return", statistic: Callable[..., Any] = np.mean
) -> pd.DataFrame:
    """Each evaluated trial's `env_steps`, and the `estimate`, `low` and `high` of its scores."""
    steps = results.env_steps.where(results.status == "ok").groupby(results.trial).median()
    rows = [
        (trial, steps[trial], *summarize_scores(scores, statistic))
        for trial, scores in get_scores(results, metric).groupby(results.trial)
        if scores.notna().all()
    ]
    return pd.DataFrame(rows, columns=["trial", "env_steps", *Interval._fields])


def summarize_final_trial(
    results: pd.DataFrame, random_returns: ArrayLike = ()
) -> dict[str, float]:
    """A run's last evaluated trial. A failed seed is unsolved, with the run's worst return.

    Args:
        results: A table like results.csv.
        random_returns: The return of each seed of the random policy, if known.
    """
    returns = get_returns_by_trial(results)
    trial, random = max(returns, default=0), pd.Series(np.asarray(random_returns, float))
    final = results.trial == trial
    scores = get_scores(results, select_return_column(results))[final]
    intervals = {
        "return": summarize_scores(scores, compute_interquartile_mean),
        "solved": summarize_scores(get_scores(results, "solved")[final]),
        "random_return": summarize_scores(random, compute_interquartile_mean),
        "beats_random": Interval(),
    }
    if trial and len(random):
        intervals["beats_random"] = compute_probability_of_improvement(returns[trial], random)
    steps = results.env_steps[final & (results.status == "ok")].median()
    row = {"trial": trial, "env_steps": steps, "seeds": final.sum()}
    for name, interval in intervals.items():
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
    return row
