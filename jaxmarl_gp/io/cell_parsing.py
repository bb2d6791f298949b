"""Numbers and timestamps in the notations of loggers and spreadsheets."""

import contextlib
import functools
import re
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

BOOLEANS = dict.fromkeys(("true", "yes", "on", "wahr", "vrai"), 1.0)
BOOLEANS |= dict.fromkeys(("false", "no", "off", "falsch", "faux"), 0.0)
# For each decimal mark, a number whose digits may be grouped by the other mark, a space or "'".
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{grouping} '’]\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)"
        r"([ed][-+]?\d+)?"
    )
    for mark, grouping in ((".", ","), (",", "."))
}
LIST_PATTERN = re.compile(r"\[\s*-?\d[-+\d.e,\s]*]")
DURATION_PATTERN = r"\d+(:\d\d){1,2}([.,]\d+)?"


def to_string(cell: Any) -> str:
    """The cell without padding, or "" if it is missing."""
    if isinstance(cell, str):
        return cell.strip(" \t\r\n\0\xa0")
    return "" if np.ndim(cell) == 0 and pd.isna(cell) else str(cell)


def is_number(cell: Any) -> bool:
    """Whether the cell is a finite number or a boolean, with either decimal mark."""
    return any(parse_number(cell, mark) is not None for mark in ".,")


def holds_numbers(cell: Any) -> bool:
    """Whether the cell is a number, or a list of numbers written as a string."""
    return is_number(cell) or bool(LIST_PATTERN.fullmatch(to_string(cell)))


def parse_number(cell: Any, decimal: str) -> float | None:
    """The cell's value, or None if it is no finite number with this decimal mark."""
    if isinstance(cell, int | float | np.number | np.bool_):
        return float(cell) if np.isfinite(cell) else None
    return _parse_string(to_string(cell), decimal)


@functools.lru_cache(4096)
def _parse_string(string: str, decimal: str) -> float | None:
    string = unicodedata.normalize("NFKC", string).lower().replace("−", "-")
    if string.endswith("-") or (string.startswith("(") and string.endswith(")")):
        string = "-" + string.removesuffix("-").strip("()")
    if not NUMBER_PATTERNS[decimal].fullmatch(string):
        return BOOLEANS.get(string)
    return float(re.sub(rf"[^-+\ded{decimal}]", "", string).replace(",", ".").replace("d", "e"))


def infer_decimal(cells: Iterable[Any]) -> str | None:
    """The decimal mark that more cells require, or None for cells such as 12 and 1,234."""
    balance = sum(
        (parse_number(cell, ".") is None) - (parse_number(cell, ",") is None) for cell in cells
    )
    return None if not balance else "," if balance > 0 else "."


def parse_numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    """Cells (n,) as float64, exactly. A cell that is no number gives NaN."""
    if decimal == ".":
        with contextlib.suppress(ValueError, TypeError):  # twenty times faster, where it applies
            return cells.astype(float)
    return np.array([parse_number(cell, decimal) for cell in cells], float)


def parse_timestamps(strings: pd.Series) -> np.ndarray:
    """Dates, times of day or durations (n,) in seconds. Any other cell gives NaN."""
    if strings.str.fullmatch(DURATION_PATTERN).mean() > 0.5:
        valid = strings.where(strings.str.fullmatch(DURATION_PATTERN), "nan")
        fields = valid.str.replace(",", ".").str.split(":")
        return np.array([np.polyval(np.array(parts, float), 60) for parts in fields])
    if strings.str.fullmatch(r"(\d+ days?,? )[\d:.]+|[\d.]+ ?[a-z]{1,7}(?<![ap]m)").mean() > 0.5:
        return pd.to_timedelta(strings, errors="coerce").dt.total_seconds().to_numpy()

    def parse_dates(**options: Any) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(strings, utc=True, errors="coerce", **options)
        return (dates - dates.min()).dt.total_seconds().to_numpy()

    if strings.str.match(r"\d{4}-\d\d-\d\d").mean() > 0.5:
        return parse_dates(format="ISO8601")
    # Reading 01/02 in the wrong order turns each midnight into a jump of a month.
    candidates = [parse_dates(format="mixed", dayfirst=first) for first in (False, True)]
    return min(candidates, key=lambda seconds: np.nansum(np.abs(np.diff(seconds))))
