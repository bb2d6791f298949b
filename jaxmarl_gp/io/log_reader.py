"""Logs as transitions and a task specification."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmarl_gp.io.log_checks import infer_terminations, validate_periods
from jaxmarl_gp.io.log_clock import format_period
from jaxmarl_gp.io.log_columns import Columns, Names, Roles, describe_roles, split_names
from jaxmarl_gp.io.log_episodes import Episodes, extract_episodes
from jaxmarl_gp.io.table import Name, Table
from jaxmarl_gp.io.table_reader import CsvFormat, Source, read_table
from jaxmarl_gp.objective import RewardFunction, TrackingReward
from jaxmarl_gp.types import Spec, Transitions

Bounds = Sequence[float] | float | None
Limits = Mapping[Name, float] | Bounds
LISTED_ROWS = 5  # per cause, in the summary


class Log(NamedTuple):
    spec: Spec
    data: Transitions  # NumPy arrays with no padding; the reward is 0 unless it was logged
    state_names: list[str]
    dropped: int  # rows that start no transition
    has_rewards: bool
    reward_function: RewardFunction | None
    summary: list[str]  # lines with the role of each column, and the rows left out and why


def read_log(
    source: Source | Sequence[Source],
    *,
    reward_function: RewardFunction | None = None,
    track: Mapping[Name, Name] | None = None,
    action_change_weight: float = 0.0,
    angles: Names | None = None,
    angle_unit: str | None = None,
    action_low: Bounds = None,
    action_high: Bounds = None,
    max_action_change: Bounds = None,
    state_low: Limits = None,
    state_high: Limits = None,
    discrete: bool = False,
    terminates: bool = False,
    trial_steps: int | None = None,
    seats: Sequence[int] | None = None,
    companion_seats: Sequence[int] | None = None,
    csv: CsvFormat | None = None,
    sheet: str | None = None,
    **columns: Any,
) -> Log:
    """Read files, data frames or dictionaries of arrays. No episode spans two sources.

    Args:
        source: One source, or a list of them.
        reward_function: The learner's, if any. The set-points of a `TrackingReward` are exogenous.
        track: The set-point column of each output column, which defines a `TrackingReward`.
        action_change_weight: Of that reward.
        angles: The angles of the state, by title or by index within the state.
        angle_unit: "radians", or "degrees" to convert them. By default radians, if the data agrees.
        action_low: With `action_high`, the bounds of actions. By default, the logged range.
        max_action_change: The rate limit, for all actions or for each.
        state_low: With `state_high`, limits by title, or a value for each dimension of the state.
        discrete: Whether actions are integers.
        terminates: Whether episodes can terminate, even if none in the log did.
        trial_steps: The length of an episode. By default, that of the longest one logged.
        seats: In a team's log, the number of action columns of each agent.
        companion_seats: The same for `companion_action`. By default, one column each.
        csv: Overrides for reading text files.
        sheet: The sheet of a workbook. By default, the one with the named columns.
        **columns: The fields of `Columns`.
    """
    sources = source if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("source must hold at least one log, got an empty list")
    if track and reward_function is not None:
        raise ValueError("track defines the reward, so the learner must have no reward function")
    if action_change_weight and not track:
        raise ValueError("action_change_weight requires track")
    track = dict(track or {})
    columns["exogenous"] = [*split_names(columns.get("exogenous")), *track.values()]
    names, parts, summary = Columns(**columns), [], []
    for item in sources:
        table = read_table(item, names.get_titles(), csv or CsvFormat(), sheet)  # type: ignore[arg-type]
        roles = names.assign_roles(table)
        if track:
            outputs, setpoints = (
                _index_state(table, roles, n) for n in zip(*track.items(), strict=True)
            )
            reward_function = TrackingReward(outputs, setpoints, action_change_weight)
        if isinstance(reward_function, TrackingReward):
            indices = [i for i in reward_function.setpoints if i < len(roles["state"])]
            roles["exogenous"] += [roles["state"][index] for index in indices]
        angle_indices = _index_angles(table, roles, split_names(angles))
        episodes = extract_episodes(table, roles, names, angle_indices, angle_unit)
        parts.append((table.name, episodes, bool(roles["reward"])))
        summary += _summarize_table(table, roles, angle_indices, episodes)

    validate_periods([(name, episodes.periods) for name, episodes, _ in parts])
    rows, has_rewards = _concatenate_parts(parts), bool(roles["reward"])
    # Without a reward nothing is planned, so the meaning of `done` does not matter.
    if rows["done"].any() and (has_rewards or reward_function is not None):
        rows["terminated"] |= (inferred := infer_terminations(rows, has_rewards))
        summary.append(
            f"done: {inferred.sum():,} terminations and {(rows['done'] & ~inferred).sum():,} "
            "time limits"
        )
    data, episode_steps = _make_transitions(rows)
    companion_low, companion_high = _infer_companion_bounds(data.companion_action, discrete)
    spec = Spec(
        state_dim=len(roles["state"]),
        action_low=_broadcast("action_low", action_low, data.action.min(0)),
        action_high=_broadcast("action_high", action_high, data.action.max(0)),
        max_action_change=max_action_change
        if max_action_change is None
        else _broadcast("max_action_change", max_action_change, data.action[0]),
        trial_steps=int(episode_steps.max()) if trial_steps is None else trial_steps,
        angles=angle_indices,
        exogenous=np.flatnonzero(np.isin(roles["state"], roles["exogenous"])),
        state_low=_expand_limits(table, roles, state_low, -np.inf),
        state_high=_expand_limits(table, roles, state_high, np.inf),
        discrete=discrete,
        terminates=terminates or bool(data.terminated.any()),
        seats=seats,
        companion_seats=[1] * len(companion_low) if companion_seats is None else companion_seats,
        companion_low=companion_low,
        companion_high=companion_high,
    )
    validate_actions(spec, np.asarray(data.action))
    count = np.count_nonzero(episode_steps)
    summary.append(f"{len(data.valid):,} transitions in {count:,} episode{'s' * int(count > 1)}")
    state_names = [table.titles[column] for column in roles["state"]]
    dropped = int((~rows["kept"]).sum())
    return Log(spec, data, state_names, dropped, has_rewards, reward_function, summary)


def _infer_companion_bounds(actions: Any, discrete: bool) -> tuple[np.ndarray, np.ndarray]:
    """Bounds (companion_dim,) of actions (n, companion_dim): their range, if they are discrete."""
    if actions is None:
        return np.zeros(0), np.zeros(0)
    if not discrete:
        return np.full(actions.shape[1], -np.inf), np.full(actions.shape[1], np.inf)
    if (invalid := actions != actions.round()).any():
        raise ValueError(f"discrete companion_action must be integers, found {actions[invalid][0]}")
    return actions.min(0), actions.max(0)


def validate_actions(spec: Spec, actions: np.ndarray) -> None:
    """Raise a ValueError if the actions (n, action_dim) are constant, or invalid discrete ones."""
    invalid = actions != actions.clip(spec.action_low, spec.action_high).round()
    if spec.discrete and invalid.any():
        raise ValueError(
            f"discrete actions must be integers from {spec.action_low} to {spec.action_high}, "
            f"found {actions[invalid][0]}"
        )
    if not np.ptp(actions, axis=0).any():
        raise ValueError(
            "the logged action never varies, so its effect cannot be learned: log an experiment "
            "with excitation, such as steps or noise added to the action"
        )


def _concatenate_parts(parts: Sequence[tuple[str, Episodes, bool]]) -> dict[str, np.ndarray]:
    layouts = [
        {key: episodes.columns[key].shape[1] for key in ("obs", "action")} | {"reward": int(logged)}
        for _, episodes, logged in parts
    ]
    for (name, *_), layout in zip(parts, layouts, strict=True):
        if layout != layouts[0]:
            raise ValueError(f"{name} has the columns {layout}, and {parts[0][0]} has {layouts[0]}")
    columns = [episodes.columns for _, episodes, _ in parts]
    return {key: np.concatenate([part[key] for part in columns]) for key in columns[0]}


def _make_transitions(rows: Mapping[str, np.ndarray]) -> tuple[Transitions, np.ndarray]:
    """The transitions, and the number of steps of each episode, lost ones included."""
    kept, episode = rows["kept"], np.cumsum(np.roll(rows["last"], 1)) - 1
    # A terminal step whose outcome was not logged cannot be a transition. The step before it takes
    # its reward and its termination, or the policy would never learn of either.
    precedes_lost = np.roll(rows["terminated"] & ~kept, -1) & rows["joined"]
    fields = {key: rows[key][kept] for key in ("obs", "action", "next_obs")}
    lost_reward = np.where(precedes_lost, np.nan_to_num(np.roll(rows["reward"], -1)), 0)
    fields["reward"] = (rows["reward"] + lost_reward)[kept]
    fields["terminated"] = (rows["terminated"] | precedes_lost)[kept]
    if rows["companion_action"].size:
        fields["companion_action"] = rows["companion_action"][kept]
    # Models take equal adjacent states of one trial as consecutive, so a gap between such states
    # starts a new trial.
    has_gap = np.diff((np.cumsum(rows["steps"]) - rows["steps"])[kept]) != 1
    is_hidden = has_gap & (fields["next_obs"][:-1] == fields["obs"][1:]).all(1)
    fields["trial"] = np.cumsum(np.append(True, (np.diff(episode[kept]) > 0) | is_hidden))
    steps = np.bincount(episode, rows["steps"]) * (np.bincount(episode, kept) > 0)
    return Transitions(**fields, valid=kept[kept]), steps  # type: ignore[arg-type]


def _summarize_table(
    table: Table, roles: Roles, angles: Sequence[int], episodes: Episodes
) -> list[str]:
    periods = [format_period(period, unit) for unit, period in episodes.periods.items()]
    lines = [f"{table.name}: {len(table):,} rows" + "".join(f", every {p}" for p in periods)]
    described = describe_roles(table, roles, angles)
    width = max(len(title) for title, _ in described)
    lines += [f"  {title:{width}}  {role}" for title, role in described]
    lines += [f"  lines skipped: {n:,}, {cause}" for cause, n in table.skipped_lines.items() if n]
    for cause, rows in episodes.dropped_rows.items():
        if len(rows):
            listed = ", ".join(map(str, np.sort(rows)[:LISTED_ROWS] + 1))
            more = ", ..." if len(rows) > LISTED_ROWS else ""
            lines.append(f"  rows left out: {len(rows):,}, {cause} (data rows {listed}{more})")
    return lines


def _index_state(table: Table, roles: Roles, names: Sequence[Name]) -> list[int]:
    """The indices within the state of the named columns."""
    columns = table.find_columns(names)
    if missing := [table.titles[column] for column in columns if column not in roles["state"]]:
        state = [table.titles[column] for column in roles["state"]]
        raise ValueError(f"column {missing[0]!r} is not one of the state's columns {state}")
    return [roles["state"].index(column) for column in columns]


def _index_angles(table: Table, roles: Roles, angles: Sequence[Name]) -> list[int]:
    indices = [int(angle) for angle in angles if not isinstance(angle, str)]
    if not {*indices} <= {*range(len(roles["state"]))}:
        raise ValueError(f"angles {indices} must be from 0 to {len(roles['state']) - 1}")
    return sorted(indices + _index_state(table, roles, [a for a in angles if isinstance(a, str)]))


def _expand_limits(table: Table, roles: Roles, limits: Limits, default: float) -> Any:
    if not isinstance(limits, Mapping):
        return limits
    values = np.full(len(roles["state"]), default)
    for name, value in limits.items():
        values[_index_state(table, roles, [name])] = value
    return values


def _broadcast(name: str, given: Bounds, default: Any) -> np.ndarray:
    if given is not None and np.size(given) not in (1, len(default)):
        raise ValueError(
            f"{name} must have one value, or one for each of {len(default)} actions, got {given}"
        )
    return default if given is None else np.broadcast_to(given, default.shape)
