"""Checks of a log's units and flags against its data."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxmarl_gp.io.log_clock import PERIOD_TOLERANCE, format_period
from jaxmarl_gp.io.log_signals import Signals, find_glitches, fit_linear, fit_trimmed
from jaxmarl_gp.io.table import Table

MAX_RADIANS = 2 * np.pi + 0.5  # the magnitude and span of a wrapped angle, with noise
EXTREME_QUANTILE = 0.03  # a state in such a tail of some dimension is at the edge of the data
MIN_EXTREME_FRACTION = 0.7  # of the early ends of episodes, for them to be terminations


def convert_angles(states: np.ndarray, angles: Sequence[int], unit: str | None) -> np.ndarray:
    """The states (n, d) with their angles in radians."""
    if unit not in (None, "radians", "degrees"):
        raise ValueError(f"angle_unit must be 'radians' or 'degrees', got {unit!r}")
    is_degrees = np.isin(np.arange(states.shape[1]), angles) & (unit == "degrees")
    return np.where(is_degrees, np.radians(states), states)


def validate_radians(
    table: Table, columns: Sequence[int], signals: Signals, rows: np.ndarray, joined: np.ndarray
) -> None:
    """Raise a ValueError unless the unit, the range or the dynamics show each angle in radians."""
    for index in signals.angles:
        unit, values = table.get_unit(columns[index]), signals.obs[~signals.is_glitch, index]
        in_range = max(np.abs(values).max(), np.ptp(values)) <= MAX_RADIANS
        if not unit.startswith(("deg", "°")) and (
            in_range or unit.startswith("rad") or _is_periodic(signals, index, rows, joined)
        ):
            continue
        raise ValueError(
            f"{table.name}: the angle {table.titles[columns[index]]!r} ranges from "
            f"{values.min():.4g} to {values.max():.4g} and seems to be in degrees: set angle_unit "
            'to "degrees" to convert it (models and policies take radians), or to "radians"'
        )


def validate_periods(periods: Sequence[tuple[str, Mapping[str, float]]]) -> None:
    """Raise a ValueError if two tables, each with its periods by unit, have different ones."""
    seen: dict[bool, tuple[str, float, str]] = {}
    for name, by_unit in periods:
        for unit, period in by_unit.items():
            other_name, other, other_unit = seen.setdefault(unit == "steps", (name, period, unit))
            if max(period / other, other / period) > PERIOD_TOLERANCE:
                raise ValueError(
                    f"the sample periods differ: {format_period(other, other_unit)} in "
                    f"{other_name}, and {format_period(period, unit)} in {name}. Resample one of "
                    "them, or fit them separately"
                )


def infer_terminations(columns: Mapping[str, np.ndarray], has_rewards: bool) -> np.ndarray:
    """Which rows (n,) with a `done` flag are terminations, as opposed to time limits.

    A time limit ends episodes at one length, and a termination ends them in extreme states.

    Args:
        columns: Those of `Episodes`, of all tables.
        has_rewards: Whether `columns["reward"]` was logged.
    """
    episode = np.cumsum(np.roll(columns["last"], 1)) - 1
    lengths = np.bincount(episode, np.where(columns["last"], 1, columns["steps"]))[episode]
    done = columns["done"] & (np.bincount(episode, columns["kept"])[episode] > 0)
    is_ordinary = columns["kept"] & ~columns["done"]
    is_ordinary &= ~find_glitches(np.hstack([columns["obs"], columns["next_obs"]])).any(1)
    if not done.any() or not is_ordinary.any():
        return columns["done"]
    # The outcome of an episode's last step is seldom logged, so a linear model estimates it.
    inputs = np.nan_to_num(np.hstack([columns["obs"], columns["action"]]))
    estimate = fit_trimmed(inputs, columns["next_obs"], is_ordinary)
    estimate = np.where(np.isnan(columns["action"]).any(1)[:, None], columns["obs"], estimate)
    reached = np.where(columns["kept"][:, None], columns["next_obs"], estimate)

    def is_in_tail(fraction: float) -> np.ndarray:
        low, high = np.quantile(reached[is_ordinary], [fraction, 1 - fraction], axis=0)
        return ((reached < low) | (reached > high)) & (high > low)

    longest = done & (lengths == lengths[done].max())
    early = done & ~longest
    if longest.sum() > 2 and not (early & (episode > 0)).any():
        early[:] = False  # the log began in the middle of an episode
    # With the same positive or negative reward at every step, only terminations can matter.
    rewards = columns["reward"][columns["kept"]]
    needs_terminations = has_rewards and not np.ptp(rewards) and rewards[0] != 0
    if not early.any() and not needs_terminations:
        return early
    candidates = early if early.any() else done
    if is_in_tail(EXTREME_QUANTILE)[candidates].any(1).mean() >= MIN_EXTREME_FRACTION:
        # An episode of the greatest length reached the time limit, unless it crossed the bound too.
        is_beyond = is_in_tail(0)
        return candidates | (longest & is_beyond[:, is_beyond[candidates].all(0)].any(1))
    raise ValueError(
        f"the done column ends episodes after {lengths[done].min():.0f} to "
        f"{lengths[done].max():.0f} rows, and the states do not show whether it marks "
        "terminations or time limits: name the column as terminated or as truncated"
    )


def _is_periodic(signals: Signals, index: int, rows: np.ndarray, joined: np.ndarray) -> bool:
    """Whether the dynamics repeat every 2π of an unwrapped angle, rather than every 360."""
    mask = joined & ~signals.is_glitch[rows] & ~np.roll(signals.is_glitch[rows], -1)
    others = np.column_stack([np.delete(signals.obs, index, axis=1), signals.inputs])[rows]
    if mask.sum() < 2 * others.shape[1] + 10:
        return False
    others, changes = np.where(mask[:, None], np.nan_to_num(others), 0), signals.get_changes(rows)

    def compute_error(radians: np.ndarray) -> np.ndarray:
        features = np.column_stack([others, np.sin(radians), np.cos(radians)])
        return (changes - fit_linear(features, changes, mask))[mask].std(0)

    angle = signals.obs[rows, index]
    is_slow = np.quantile(np.abs(np.roll(angle, -1) - angle)[mask], 0.9) < np.pi
    return is_slow and bool(
        (compute_error(angle) < 0.7 * compute_error(np.radians(angle)) - 1e-6).any()
    )
