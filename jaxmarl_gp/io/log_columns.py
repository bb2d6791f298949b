"""The role of each column of a log."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmarl_gp.io.table import Name, Table, normalize_field, normalize_title

Names = Name | Sequence[Name]
Roles = dict[str, list[int]]  # the indices of the columns that have each role

COUNTER_TITLE = (
    r"(time|env|episode)?(step|sample|frame|tick|iteration)(id|idx|index|no|num|number)?|k"
)
EPISODE_TITLE = r"episode|ep(?!s)|trial|traj|trajectory|rollout"
# Ignoring one of these columns would join rows across a reset or a gap, so they need no option.
# The patterns match normalized titles.
DEFAULT_TITLES = {
    "reward": r"rewards?",
    "next_state": r"next(state|obs|observation)s?",
    "episode": rf"({EPISODE_TITLE}|run|experiment|session|seed|env)s?"
    r"(id|idx|index|no|nr|num|number|name)?",
    "episode_start": r"episodestarts?|isfirst|reset",
    "step": rf"{COUNTER_TITLE}|(t|time|timestamp|datetime|elapsed|elapsedtime|simtime|clock|zeit)"
    r"(s|secs?|seconds|ms|us|ns|min|h|utc)?|seconds|millis|date",
    "terminated": r"(is)?(terminated|terminals?|terminations?)",
    "truncated": r"(is|timelimit)?(truncated|truncations?|timeouts?)",
    "done": r"(is|episode)?dones?|islast|episodeend",
}
SINGLE_COLUMN_ROLES = ("reward", "episode_start", "terminated", "truncated", "done")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """Titles or indices of columns, as a list or as one string with commas.

    For an optional role, None selects the columns with a default title, and "" selects none.

    Attributes:
        state: The observation. An array's name selects all its columns.
        exogenous: Set-points and measured disturbances. Any not in `state` are appended to it.
        companion_action: The actions of the other agents.
        next_state: The state reached. Without it, that is the next row of the episode.
        episode: Labels. Rows of different episodes may be interleaved.
        step: A counter or a clock. Rows that are not one sample period apart are not joined.
        terminated: Whether the row's step terminated the episode.
        truncated: Whether the episode was truncated after the row's step.
    """

    state: Names = "state"
    action: Names = "action"
    reward: Name | None = None
    exogenous: Names | None = None
    companion_action: Names | None = None
    next_state: Names | None = None
    episode: Names | None = None
    step: Name | None = None
    terminated: Name | None = None
    truncated: Name | None = None

    def get_titles(self) -> set[str]:
        """The normalized titles that the header must hold."""
        names = [name for names in vars(self).values() for name in split_names(names)]
        titles = {normalize_title(re.sub(r"\[\d+]$", "", str(name))) for name in names}
        return {title for title in titles if title and not title.isdigit()}

    def assign_roles(self, table: Table) -> Roles:
        """The named columns, and for each unnamed role the free columns with a default title."""
        roles: Roles = {role: [] for role in DEFAULT_TITLES}
        roles |= {role: table.find_columns(split_names(n)) for role, n in vars(self).items()}
        roles["state"] += [c for c in dict.fromkeys(roles["exogenous"]) if c not in roles["state"]]
        self._assign_defaults(table, roles)
        signals = roles["state"] + roles["action"] + roles["companion_action"]
        if not roles["state"] or not roles["action"]:
            raise ValueError("state and action must each name at least one column")
        if repeated := [table.titles[c] for c in signals if signals.count(c) > 1]:
            raise ValueError(f"column {repeated[0]!r} is named twice among the state and actions")
        appended = [c for c in roles["state"][len(roles["next_state"]) :] if roles["next_state"]]
        if len(roles["next_state"]) > len(roles["state"]) or {*appended} - {*roles["exogenous"]}:
            raise ValueError(
                f"{table.name}: next_state has {len(roles['next_state'])} columns, and state has "
                f"{len(roles['state'])}"
            )
        for role in SINGLE_COLUMN_ROLES:
            if len(roles[role]) > 1:
                raise ValueError(
                    f"{table.name}: {role} must have shape (n,) or (n, 1), got "
                    f"{(len(table), len(roles[role]))}: {[table.titles[c] for c in roles[role]]}"
                )
        return roles

    def _assign_defaults(self, table: Table, roles: Roles) -> None:
        def get_free_columns() -> list[int]:
            return sorted({*range(len(table.titles))}.difference(*roles.values()))

        titles = [
            normalize_field(re.sub(r"\[\d+]$", "", title)) or normalize_title(title)
            for title in table.titles
        ]
        given = vars(self) | {"episode_start": self.episode}
        given["done"] = "" if "" in (self.terminated, self.truncated) else None
        for role, pattern in DEFAULT_TITLES.items():
            if given[role] is None:
                roles[role] = [c for c in get_free_columns() if re.fullmatch(pattern, titles[c])]
        # An index such as (batch, position) needs no default titles.
        if len(table.index_columns) > 1:
            *outer, inner = table.index_columns
            if self.episode is None:
                roles["episode"] += [c for c in outer if c in get_free_columns()]
            if self.step is None and inner in get_free_columns():
                roles["step"].append(inner)
        if self.step is None:
            clocks = [c for c in roles["step"] if _is_plausible_clock(table, c)]
            roles["step"] = sorted(
                clocks, key=lambda c: (not is_counter(table, c), titles[c] == "date")
            )


def split_names(names: Any) -> list[Name]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return [] if names is None else list(names) if np.ndim(names) else [names]


def is_counter(table: Table, column: int) -> bool:
    """Whether a clock counts steps, as opposed to measuring time."""
    return bool(re.fullmatch(COUNTER_TITLE, normalize_title(table.titles[column])))


def labels_episodes(table: Table, column: int) -> bool:
    """Whether a label is known to change at every reset, unlike one for a seed or a session."""
    return bool(re.match(EPISODE_TITLE, normalize_field(table.titles[column])))


def describe_roles(table: Table, roles: Roles, angles: Sequence[int]) -> list[tuple[str, str]]:
    """The title and the roles of each column."""
    roles = roles | {"angle": [roles["state"][index] for index in angles]}
    order = sorted(roles, key=lambda role: role != "state")
    return [
        (title, ", ".join(role for role in order if column in roles[role]) or "unused")
        for column, title in enumerate(table.titles)
        if title
    ]


def _is_plausible_clock(table: Table, column: int) -> bool:
    """A title such as T, Ts or k is as often a temperature or a parameter, so the values decide."""
    title = normalize_title(table.titles[column])
    if title not in ("t", "ts", "th", "tmin", "k", "date", "sample") or table.titles[column] == "t":
        return True
    intervals = np.abs(np.diff(table.parse_times(column)[0]))
    intervals = intervals[intervals != 0]
    if re.search("°|deg|^[ck]$", table.get_unit(column)) or 4 * len(intervals) < len(table):
        return False
    tolerance = 0.2 if table.get_unit(column) in ("s", "sec", "ms") else 0.01
    return bool(np.isclose(intervals, np.median(intervals), rtol=tolerance, atol=0).mean() > 0.7)
