"""A robust linear one-step model, against which guesses about a log's structure are checked."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

GLITCH_FACTOR = 50  # times the range of the central 80% of a column
KEPT_FRACTION, TRIM_ITERATIONS = 0.7, 8  # of least trimmed squares
OUTLIER_SIGMAS, JUMP_SIGMAS, PRECISE_SIGMAS = 6, 8, 200
MIN_JUMP = 0.5  # of a column's standard deviation; a fifth of that for PRECISE_SIGMAS
MAX_ACTION_LAGS = 20


def find_glitches(values: np.ndarray) -> np.ndarray:
    """Which of the values (n, d) are among a few that lie far outside their column's range."""
    values = np.nan_to_num(values)
    low, center, high = np.quantile(values, [0.1, 0.5, 0.9], axis=0, method="nearest")
    extreme = (np.abs(values - center) / GLITCH_FACTOR > high - low) & (high > low)
    return extreme & (extreme.sum(0) <= 1 + len(values) // 25)


def fit_trimmed(inputs: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Predictions (n, d) of a linear fit to the rows of `mask` that it fits best."""
    kept = mask
    for _ in range(TRIM_ITERATIONS):
        predicted = fit_linear(inputs, targets, kept)
        errors = np.abs(targets - predicted)
        scores = (errors / (np.median(errors[mask], axis=0) + 1e-9)).max(1)
        kept = mask & (scores <= np.quantile(scores[mask], KEPT_FRACTION))
    return predicted


def fit_linear(inputs: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Predictions (n, d) of an affine least-squares fit to the rows of `mask`."""
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    return inputs @ np.linalg.lstsq(inputs[mask], targets[mask], rcond=1e-9)[0]


@dataclasses.dataclass(frozen=True)
class Signals:
    """The rows of one table in file order. Each method takes the indices (m,) of a sequence of
    rows and a mask (m,) of those that are believed to precede the next by one step.

    Attributes:
        obs: (n, state_dim)
        inputs: (n, k) the actions of all agents; may be NaN where no step follows.
        angles: The angles among the observation dimensions.
        controlled: (state_dim,) which dimensions are not exogenous.
    """

    obs: np.ndarray
    inputs: np.ndarray
    angles: Sequence[int]
    controlled: np.ndarray

    @functools.cached_property
    def is_glitch(self) -> np.ndarray:
        return np.asarray(find_glitches(np.column_stack([self.obs, self.inputs])).any(1))

    @functools.cached_property
    def scale(self) -> np.ndarray:
        """The standard deviation (state_dim,) of the observations, or 1 where that is 0."""
        std = self._remove_glitches(self.obs).std(0)
        return np.where(std > 0, std, 1.0)

    def get_changes(self, rows: np.ndarray, lag: int = 1) -> np.ndarray:
        """The changes (m, state_dim) of the controlled dimensions in units of `scale`."""
        obs = self._remove_glitches(self.obs)[rows]
        changes, angles = np.roll(obs, -lag, axis=0) - obs, list(self.angles)
        changes[:, angles] = np.angle(np.exp(1j * changes[:, angles]))
        return changes / self.scale * self.controlled

    def predict_changes(self, rows: np.ndarray, joined: np.ndarray) -> np.ndarray | None:
        """The linear model's `get_changes`, or None if there are too few rows to fit it."""
        features, mask = self._features[rows], joined & self._is_clean(rows)
        if mask.sum() < 2 * features.shape[1] + 4:
            return None
        return fit_trimmed(features, self.get_changes(rows), mask)

    def compute_errors(self, rows: np.ndarray, joined: np.ndarray) -> np.ndarray | None:
        """The linear model's errors (m,), in medians, in the dimension where each is largest."""
        if (predicted := self.predict_changes(rows, joined)) is None:
            return None
        errors = np.abs(self.get_changes(rows) - predicted)
        return (errors / (np.median(errors[joined], axis=0) + 1e-6)).max(1)

    def compute_misfit(self, rows: np.ndarray, joined: np.ndarray) -> float:
        """The linear model's median error in units of `scale`, or NaN given too few rows."""
        if (predicted := self.predict_changes(rows, joined)) is None:
            return np.nan
        return float(np.median(np.abs(self.get_changes(rows) - predicted)[joined].max(1)))

    def is_acausal(self, rows: np.ndarray, joined: np.ndarray) -> bool:
        """Whether the next row's action explains each change of state, and its own does not."""
        backward = self.compute_misfit(rows[::-1], np.roll(joined[::-1], -1))
        if not backward + 1e-6 < 0.3 * self.compute_misfit(rows, joined):
            return False
        # A controller's next action depends on the change too, but then it is predictable.
        features, mask = self._features[rows], joined & self._is_clean(rows)
        obs, inputs = np.hsplit(features, [-self.inputs.shape[1]])
        next_inputs = np.roll(inputs, -1, axis=0)
        residuals = [
            next_inputs - fit_linear(np.hstack([known, inputs]), next_inputs, mask)
            for known in (obs, np.roll(obs, -1, axis=0))
        ]
        return all(residual[mask].var() > 0.7 * next_inputs[mask].var() for residual in residuals)

    def find_resets(self, rows: np.ndarray, joined: np.ndarray) -> np.ndarray:
        """Which rows (m,) precede a jump of the state that persists and that no action explains."""
        changes, mask = self.get_changes(rows), joined & self._is_clean(rows)
        # A column that seldom changes is a set-point or a mode, whose steps are no resets.
        moving = (changes[mask] != 0).sum(0) > mask.sum() / 2
        if not moving.any() or (predicted := self.predict_changes(rows, joined)) is None:
            return np.zeros(len(rows), bool)
        errors = np.abs(changes - predicted)[:, moving] * mask[:, None]
        sigmas = errors / (1.48 * np.median(errors[mask], axis=0) + 1e-6)
        # Unlike a reset, a glitch, a transient or a nonlinearity affects an adjacent step too.
        largest = sigmas.max(1)
        adjacent = np.maximum(np.roll(largest, 1), np.roll(largest, -1))
        outlier = (largest > OUTLIER_SIGMAS) & (adjacent < np.maximum(OUTLIER_SIGMAS, largest / 10))

        min_jump = np.where(sigmas > PRECISE_SIGMAS, MIN_JUMP / 5, MIN_JUMP)
        large = (sigmas > JUMP_SIGMAS) & (errors > min_jump)
        sizes = np.abs(changes).max(1)
        # A step of ordinary size counts only in precise data, and not if a stop cut it short.
        is_blocked = (changes * (changes - predicted) <= 1e-9).all(1)
        is_abrupt = sizes > 1.5 * np.quantile(sizes[mask], 0.75)
        is_abrupt |= (largest > PRECISE_SIGMAS) & ~is_blocked
        # An impact changes a velocity but no position, while a reset changes most dimensions.
        jumps = outlier & is_abrupt & (large.mean(1) > 0.5)
        if not jumps.any() or self._is_response(rows, mask, jumps, changes - predicted):
            return np.zeros(len(rows), bool)
        notable = (sigmas > OUTLIER_SIGMAS) & (errors > min_jump / 10)
        return _complete_period(outlier & (notable.mean(1) >= 0.5)) & joined

    def _is_response(
        self, rows: np.ndarray, mask: np.ndarray, jumps: np.ndarray, errors: np.ndarray
    ) -> bool:
        """Whether a fit to all rows, with or without delayed actions, explains the jumps.

        The trimmed fit, which has the `errors` (m, state_dim), may discard every response to a
        rare action.
        """
        changes, features = self.get_changes(rows), self._features[rows]
        lags = range(1, 1 + min(MAX_ACTION_LAGS, mask.sum() // (10 * features.shape[1])))
        past = [np.roll(features[:, -self.inputs.shape[1] :], lag, axis=0) for lag in lags]
        plain, delayed = (
            np.linalg.norm((changes - fit_linear(inputs, changes, mask))[jumps])
            for inputs in (features, np.hstack([features, *past]))
        )
        return bool(plain < np.linalg.norm(errors[jumps]) / 4 or delayed < plain / 1.5)

    @functools.cached_property
    def _features(self) -> np.ndarray:
        obs, angles = self._remove_glitches(self.obs), list(self.angles)
        columns = [np.delete(obs, angles, axis=1), np.sin(obs[:, angles]), np.cos(obs[:, angles])]
        features = np.column_stack([*columns, self._remove_glitches(np.nan_to_num(self.inputs))])
        return (features - features.mean(0)) / (features.std(0) + 1e-300)

    def _remove_glitches(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_glitch[:, None], np.median(values, axis=0), values)

    def _is_clean(self, rows: np.ndarray) -> np.ndarray:
        return ~self.is_glitch[rows] & ~np.roll(self.is_glitch[rows], -1)


def _complete_period(resets: np.ndarray) -> np.ndarray:
    """If episodes have one length, add the resets that noise hid."""
    lengths = np.diff(np.flatnonzero(resets), prepend=-1)
    if len(lengths) < 2 or (period := np.gcd.reduce(lengths)) < 4:
        return resets
    periodic = np.arange(1, len(resets) + 1) % period == 0
    return periodic if 3 * len(lengths) >= periodic.sum() else resets
