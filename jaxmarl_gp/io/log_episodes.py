"""The episodes of one table. A row holds a state, the action taken there and the next reward."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmarl_gp.io.log_checks import convert_angles, validate_radians
from jaxmarl_gp.io.log_clock import Clock
from jaxmarl_gp.io.log_columns import Columns, Roles, labels_episodes
from jaxmarl_gp.io.log_signals import Signals, find_glitches
from jaxmarl_gp.io.table import Table

MAX_GAP_STEPS = 10  # without episode labels, a longer gap starts a new episode


@dataclasses.dataclass(frozen=True)
class Episodes:
    """The rows of one table in chronological order.

    Attributes:
        columns: Arrays (n, ...): the signals of `Transitions`; the flags `terminated`, `truncated`
            and `done`; `kept` for rows that start a transition; `joined` if the next row is one
            step later; `last` for an episode's last row; and `steps` to the next row.
        dropped_rows: The indices in the table of the rows that are not kept, by cause.
        periods: The sample period by unit of the clock.
    """

    columns: dict[str, np.ndarray]
    dropped_rows: dict[str, np.ndarray]
    periods: dict[str, float]


def extract_episodes(
    table: Table, roles: Roles, names: Columns, angles: Sequence[int], angle_unit: str | None
) -> Episodes:
    if not len(table):
        raise ValueError(f"{table.name}: there is a header but no rows")
    obs, logged_next = (_parse_states(table, roles[role]) for role in ("state", "next_state"))
    obs, logged_next = (convert_angles(x, angles, angle_unit) for x in (obs, logged_next))
    outcome_columns = roles["action"] + roles["companion_action"] + roles["reward"]
    outcomes = table.parse_numbers(outcome_columns)
    action, companion_action, reward = np.hsplit(
        outcomes, np.cumsum([len(roles["action"]), len(roles["companion_action"])])
    )
    controlled = ~np.isin(roles["state"], roles["exogenous"])
    signals = Signals(obs, np.hstack([action, companion_action]), angles, controlled)
    rows, steps, periods = _order_rows(table, roles, names, signals)
    flags = {
        role: table.parse_flags(roles[role][0])[rows] if roles[role] else np.zeros(len(rows), bool)
        for role in ("terminated", "truncated", "done", "episode_start")
    }
    if roles["terminated"] or roles["truncated"]:  # then `done` is whatever the other flag is not
        other, own = ("terminated", "truncated")[:: 1 if roles["terminated"] else -1]
        flags[own] |= flags["done"] & ~flags[other]
        flags["done"] = np.zeros(len(rows), bool)

    is_end = flags["terminated"] | flags["truncated"] | flags["done"]
    # A row after an episode's end that has no action holds the final state.
    is_final = np.roll(is_end & (steps == 1), 1) & np.isnan(action[rows]).all(1)
    last = (steps < 0) | (is_end & ~np.roll(is_final, -1)) | is_final
    last |= np.roll(flags.pop("episode_start"), -1)
    joined = (steps == 1) & ~last
    if angle_unit is None:
        validate_radians(table, roles["state"], signals, rows, joined)

    next_obs, resets = np.roll(obs[rows], -1, axis=0), np.zeros(len(rows), bool)
    if logged_next.size:
        width = logged_next.shape[1]
        joined &= (logged_next[rows] == next_obs[:, :width]).all(1) | bool(roles["episode"])
        last |= ~joined & (steps == 1)
        # Exogenous columns need no next-state column.
        next_obs = np.where(joined[:, None], next_obs, obs[rows])
        next_obs[:, :width] = logged_next[rows]
    elif names.episode is None and not any(labels_episodes(table, c) for c in roles["episode"]):
        resets = signals.find_resets(rows, joined)
        last, joined = last | resets, joined & ~resets

    if names.step is None and not logged_next.size and signals.is_acausal(rows, joined):
        raise ValueError(
            f"{table.name}: each change of state follows from the action of the next row. Put the "
            "oldest row first, and in each row the action taken at its state. To read the log as "
            'it is, set step to its clock or to ""'
        )
    has_successor = joined | (bool(logged_next.size) & ~is_final)
    is_glitch = find_glitches(action[rows]).any(1)
    kept = has_successor & ~is_glitch
    if not kept.any():
        labels = [table.titles[column] for column in roles["episode"]]
        raise ValueError(
            f"{table.name}: no row is followed by another of the same episode"
            + (f': if {labels} labels no episodes, set episode to ""' if labels else "")
        )
    is_used = np.isin(np.arange(len(rows)), rows[kept])
    table.validate_cells(
        np.isfinite(outcomes) | ~is_used[:, None], outcome_columns, "a finite number"
    )

    dropped = {
        "the last of an episode, with no successor": ~has_successor & last & ~resets,
        "before a jump of the state, taken as a reset": resets,
        "before a gap in the clock": ~has_successor & ~last & (steps > 1),
        "a duplicate of the next row": ~has_successor & ~last & (steps == 0),
        "a glitch in the action": has_successor & is_glitch,
    }
    columns = flags | {
        "obs": obs[rows],
        "action": action[rows],
        "companion_action": companion_action[rows],
        "reward": reward[rows].sum(1),
        "next_obs": next_obs,
        "kept": kept,
        "joined": joined & kept,
        "last": last,
        "steps": np.where(last, kept, steps),
    }
    return Episodes(columns, {cause: rows[mask] for cause, mask in dropped.items()}, periods)


def _parse_states(table: Table, columns: list[int]) -> np.ndarray:
    values = table.parse_numbers(columns)
    table.validate_cells(np.isfinite(values), columns, "a finite number")
    return values


def _order_rows(
    table: Table, roles: Roles, names: Columns, signals: Signals
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """The rows in order, the steps from each to the next (−1 between episodes), and the periods."""
    episodes = _label_episodes(table, roles)
    if not roles["step"]:
        rows = np.argsort(episodes, kind="stable")
        return rows, np.where(np.diff(episodes[rows], append=-1) == 0, 1, -1), {}

    clock = Clock.from_column(table, roles["step"][0])
    rows = clock.sort_rows(episodes, signals, is_named=names.step is not None)
    if not (same := np.diff(episodes[rows], append=-1) == 0).any():
        return rows, np.full(len(rows), -1), {}
    steps, period = clock.count_steps(rows, same, signals)
    periods = {clock.unit: period}
    for column in roles["step"][1:]:
        # Beside a counter, an irregular clock is the wall time of a simulation.
        with contextlib.suppress(ValueError):
            other = Clock.from_column(table, column)
            other_steps, period = other.count_steps(rows, steps >= 0, signals)
            if (other_steps[steps == 1] == 1).mean() > 0.8:
                steps = np.where(steps == 1, other_steps, steps)
                periods.setdefault(other.unit, period)
    if not roles["episode"]:
        steps[steps > MAX_GAP_STEPS] = -1
    return rows, steps, periods


def _label_episodes(table: Table, roles: Roles) -> np.ndarray:
    """An index (n,) for each combination of labels, in order of first appearance."""
    labels = {"section": np.broadcast_to(table.sections, len(table))}
    for column in roles["episode"]:
        labels[str(column)] = strings = table.get_strings(column).to_numpy()
        table.validate_cells((strings != "")[:, None], [column], "an episode's label")
    episodes = pd.DataFrame(labels).groupby(list(labels), sort=False).ngroup().to_numpy()
    blocks = np.cumsum(np.diff(episodes, prepend=episodes[0]) != 0)
    # With no clock to confirm it, a label that returns after a long block is another episode.
    return blocks if not roles["step"] and np.median(np.bincount(blocks)) > 3 else episodes
