"""The order of a log's rows and the steps between them, from its counter or clock."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarl_gp.io.log_columns import is_counter
from jaxmarl_gp.io.log_signals import Signals
from jaxmarl_gp.io.table import Table, normalize_title

NO_CLOCK_HINT = 'if it is no clock, set step to ""'
SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9, "min": 60.0}
SECONDS |= {"h": 3600.0}
PERIOD_TOLERANCE = 1.15  # the largest ratio of two sample periods that count as equal
GAP_THRESHOLD = 1.4  # periods; a longer interval may hide a lost row
WINDOW = 8  # intervals


@dataclasses.dataclass(frozen=True)
class Clock:
    """A column of times. Methods take row indices (n,), and `same` (n,): whether each row is in
    the episode of the next.

    Attributes:
        name: The table and the column, for messages.
        times: (n,) in file order, in seconds if the unit is known.
        unit: "steps" for a counter, "s", or "" if it is unknown.
    """

    name: str
    times: np.ndarray
    unit: str

    @staticmethod
    def from_column(table: Table, column: int) -> "Clock":
        times, is_timestamp = table.parse_times(column)
        expected = f"a number or a time ({NO_CLOCK_HINT})"
        table.validate_cells(np.isfinite(times)[:, None], [column], expected)
        name, unit = f"{table.name}: column {table.titles[column]!r}", table.get_unit(column)
        unit = "s" if is_timestamp else unit or normalize_title(table.titles[column])[4:]
        if unit in SECONDS:
            return Clock(name, times * SECONDS[unit], "s")
        return Clock(name, times, "steps" if is_counter(table, column) else "")

    def sort_rows(self, episodes: np.ndarray, signals: Signals, is_named: bool) -> np.ndarray:
        """The rows by episode and time. The file's order wins unless another is more regular."""
        forward = np.argsort(episodes, kind="stable")
        same = np.append(np.diff(episodes[forward]) == 0, False)
        backward, by_time = forward[::-1], np.lexsort((self.times, episodes))
        reversed_same = np.roll(same[::-1], -1)
        counts = self._count_regular(forward, same), self._count_regular(backward, reversed_same)
        intervals = self._get_intervals(by_time)[same]
        if intervals.all() and self._count_regular(by_time, same) > 1.25 * max(counts):
            return by_time
        if (self._get_intervals(forward)[same] < 0).sum() <= (
            self._get_intervals(forward)[same] > 0
        ).sum():
            return forward
        # A countdown looks like a log with the newest row first, but its dynamics fit forward.
        misfit = signals.compute_misfit(backward, reversed_same)
        if not is_named and misfit > 1.5 * signals.compute_misfit(forward, same) + 1e-6:
            raise ValueError(
                f"{self.name} runs backward, but the states follow the actions in file order: if "
                f"the newest row is first, name the column as step; {NO_CLOCK_HINT}"
            )
        return backward

    def count_steps(
        self, rows: np.ndarray, same: np.ndarray, signals: Signals
    ) -> tuple[np.ndarray, float]:
        """The sample periods (n,) from each row to the next, −1 at a restart; and the period."""
        intervals = self._get_intervals(rows)
        forward = same & (intervals >= 0)
        if not (intervals[same] > 0).any():
            raise self._make_irregular_error()
        tick, changed = _estimate_tick(intervals[same]), signals.get_changes(rows).any(1)
        is_duplicate = (intervals == 0) & (~changed | (self.unit == "steps"))
        if ((intervals == 0) & changed)[forward].mean() > 0.2:
            steps = self._count_coarse_steps(rows, forward, tick, signals)
        else:
            period = self._estimate_period(rows, forward, tick, signals)
            self._validate_one_period(intervals[forward], period)
            steps = np.where(is_duplicate, 0, _count_periods(intervals, forward, period, tick))
        steps = np.where(forward, steps, -1)
        if 2 * (steps == 1).sum() < (same & ~is_duplicate).sum():
            raise self._make_irregular_error()
        return steps, float(intervals[steps == 1].mean())

    def _estimate_period(
        self, rows: np.ndarray, forward: np.ndarray, tick: float, signals: Signals
    ) -> float:
        """The tick, or the mean interval if long intervals come from rounding, not lost rows."""
        intervals = self._get_intervals(rows)
        near = forward & (intervals < 2.4 * tick)
        long = near & (intervals > 1.25 * tick)
        if self.unit == "steps" or long.sum() < max(2, 0.01 * near.sum()):
            return tick
        # Rounding errors do not accumulate, as random losses do.
        sums = pd.Series(intervals[near]).rolling(min(4 * WINDOW, near.sum() // 2)).sum().dropna()
        if np.abs(sums - sums.median()).mean() > 0.75 * tick:
            return tick
        # Periodic losses do not either, but the state then moves by two steps in a long interval.
        errors = signals.compute_errors(rows, near & ~long)
        tolerance = 2 if long.mean() > 0.1 else 1.2
        if (
            errors is None
            or np.median(errors[long]) > tolerance * np.median(errors[near & ~long]) + 0.1
        ):
            return tick
        return float(intervals[near].mean())

    def _count_coarse_steps(
        self, rows: np.ndarray, forward: np.ndarray, tick: float, signals: Signals
    ) -> np.ndarray:
        """For several rows per tick, which are consecutive unless episodes are interleaved."""
        intervals = self._get_intervals(rows)
        rows_per_tick = round(forward.sum() / (intervals[forward] > 0).sum())
        near, far = (np.abs(signals.get_changes(rows, lag)).mean() for lag in (1, rows_per_tick))
        if self.unit == "steps" or far < 0.9 * near:
            raise ValueError(
                f"{self.name} has several rows for each value: if episodes are interleaved, name "
                f"the episode column; {NO_CLOCK_HINT}"
            )
        return np.where(intervals < 1.5 * tick, 1, np.round(intervals / tick) * rows_per_tick)

    def _validate_one_period(self, intervals: np.ndarray, period: float) -> None:
        windows = pd.Series(intervals).rolling(max(WINDOW, len(intervals) // 50))
        slow = windows.min() > PERIOD_TOLERANCE * period
        fast = windows.max() < period / PERIOD_TOLERANCE
        steady = (slow | fast) & (windows.max() < 2.1 * windows.min())
        if steady.any():
            periods = period, windows.mean()[steady].median()
            raise ValueError(
                f"{self.name} has two sample periods, "
                + " and ".join(format_period(value, self.unit) for value in periods)
                + f": resample the log, or fit one part; {NO_CLOCK_HINT}"
            )

    def _count_regular(self, rows: np.ndarray, same: np.ndarray) -> int:
        if not ((intervals := self._get_intervals(rows)[same]) > 0).any():
            return 0
        return int((np.abs(intervals / _estimate_tick(intervals) - 1) < 0.25).sum())

    def _get_intervals(self, rows: np.ndarray) -> np.ndarray:
        return np.append(np.diff(self.times[rows]), -1.0)

    def _make_irregular_error(self) -> ValueError:
        return ValueError(
            f"{self.name} does not rise in even steps: resample the log, or name the episode "
            f"column; {NO_CLOCK_HINT}"
        )


def format_period(period: float, unit: str) -> str:
    return f"{period:.3g} {unit}".strip()


def _estimate_tick(intervals: np.ndarray) -> float:
    """The typical interval, even if half of them span lost rows."""
    positive = intervals[intervals > 0]
    return float(np.median(positive[positive < 1.4 * np.quantile(positive, 0.3, method="lower")]))


def _count_periods(
    intervals: np.ndarray, forward: np.ndarray, period: float, tick: float
) -> np.ndarray:
    """A late timestamp is made up by the next ones, while a lost row delays all that follow."""
    stretch = np.cumsum(~np.roll(forward, 1))
    delay = np.cumsum(np.roll(np.where(forward, intervals / period - 1, 0), 1))

    def get_window_minimum(direction: int) -> np.ndarray:
        offsets = direction * np.arange(WINDOW)[:, None]
        indices = np.clip(np.arange(len(delay)) + offsets, 0, len(delay) - 1)
        return delay[indices].min(0, where=stretch[indices] == stretch, initial=np.inf)

    shift = np.roll(get_window_minimum(1), -1) - get_window_minimum(-1)
    # Near the end of an episode, too few timestamps follow to make up a rounding error.
    is_near_end = np.searchsorted(stretch, stretch, "right") - np.arange(len(delay)) <= WINDOW
    min_shift = np.where(is_near_end & (period > tick), tick / period, 0.6)
    is_gap = (intervals > GAP_THRESHOLD * period) & (shift > min_shift)
    return np.where(is_gap, np.maximum(2, np.round(intervals / period)), 1)
