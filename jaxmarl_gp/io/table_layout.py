"""Locating the header and the data among the rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmarl_gp.io.cell_parsing import holds_numbers, is_number, to_string
from jaxmarl_gp.io.table import Table, normalize_title

Row = Sequence[Any]
MAX_PREAMBLE_ROWS = 500
COMMENT_MARK = re.compile(r"(#(?!N/A|[A-Z/0]+[!?])|%|//)+\s*")  # but no spreadsheet error
SUMMARY_LABEL = re.compile(r"(?i)(grand )?(totals?|sum|summe|mean|average):?")


def find_header(rows: Sequence[Row], titles: Collection[str]) -> int | None:
    """The index of the row that holds the most of the normalized `titles`, if any does."""
    scores = []
    for row in rows[:MAX_PREAMBLE_ROWS]:
        cells = _split_header(row)
        # "time,12:00" in a list of properties is no header, and "time,1,2,3" is one.
        is_property = len(cells) < 2 + sum(cell[:1].isdigit() or not cell for cell in cells)
        matches = len({normalize_title(cell) for cell in cells} & {*titles})
        scores.append(matches - 0.5 * is_property if matches else 0)
    return int(np.argmax(scores)) if any(scores) else None


def build_table(
    name: str, rows: Sequence[Row], line_numbers: Sequence[int], titles: Collection[str]
) -> Table:
    """The table in these nonblank rows, without titles, units, comments and summary rows.

    Args:
        titles: Normalized titles that the header is expected to hold.
    """
    if not rows:
        raise ValueError(f"{name} is empty")
    header_index = find_header(rows, titles)
    first = 0 if header_index is None else header_index + 1
    counts = np.array([_count_numbers(row) for row in rows[first : first + MAX_PREAMBLE_ROWS]])
    if not counts.any():
        raise ValueError(f"{name}: there is a header but no rows of numbers")
    # Weighting each row by its count keeps a long preamble from setting the typical count.
    min_count = np.median(np.repeat(counts, counts)) / 2
    start = first + int(np.argmax(counts > min_count))
    if header_index is None and start + 1 < len(rows) and _is_enumeration(rows[start]):
        header_index, start = start, start + 1
    stop = len(rows)
    while stop > start + 1 and _is_footer(rows[stop - 1], min_count):
        stop -= 1

    width = len(rows[start])
    if header_index is None:
        header_index = _guess_header(rows[:start], width)
    filled_width = max(map(_count_filled, rows[start : min(stop, start + MAX_PREAMBLE_ROWS)]))
    header, units, header_row = [str(column) for column in range(filled_width)], [], None
    if header_index is not None:
        header_row = rows[header_index]
        header = _split_header(header_row, width)
        if header_index + 1 < start:
            units = (_split_header(rows[header_index + 1], width) + [""] * width)[: len(header)]

    is_header = np.array([row == header_row for row in rows[start:stop]])
    is_data = ~is_header & np.array([not _is_comment(row) for row in rows[start:stop]])
    kept = (start + np.flatnonzero(is_data)).tolist()
    while len(header) > width and not header[-1]:
        header.pop()
    table = Table(
        name,
        pd.DataFrame(
            [[*rows[i], *[""] * len(header)][: len(header)] for i in kept], None, header, object
        ),
        units=units if len(units) >= len(header) else (),
        line_numbers=[line_numbers[i] for i in kept],
        sections=np.cumsum(is_header)[is_data],
        skipped_lines=Counter(
            {
                "above the data, such as a title or units": start - (header_row is not None),
                "a comment or a repeated header": int((~is_data).sum()),
                "below the data, such as a total": len(rows) - stop,
            }
        ),
    )
    _validate_lengths(table, [rows[i] for i in kept])
    return table


def _validate_lengths(table: Table, rows: Sequence[Row]) -> None:
    """A missing or extra cell shifts the others into wrong columns."""
    width = len(table.titles)
    for index, row in enumerate(rows):
        if len(row) < width and any(table.titles[len(row) :]):
            raise ValueError(
                f"{table.describe_row(index)} is short: it ends before column "
                f"{table.titles[len(row)]!r}"
            )
        if any(map(to_string, row[width:])):
            raise ValueError(
                f"{table.describe_row(index)} has {len(row)} cells, expected {width}. A cell that "
                "holds the separator, such as a decimal comma, must be quoted"
            )


def _split_header(row: Row, width: int | None = None) -> list[str]:
    cells = [to_string(cell) for cell in row]
    if not _is_comment(row) or (cells[0] == "#" and len(cells) == width):
        return cells
    cells[0] = COMMENT_MARK.sub("", cells[0], count=1)
    cells = cells if cells[0] else cells[1:]
    # `numpy.savetxt` writes its header as given, so it may have another separator than the data.
    if len(cells) == 1 or (width and len(cells) != width):
        line = " ".join(cells)
        return re.split(r"\s*[,;|\t]\s*" if re.search(r"[,;|\t]", line) else r"\s+(?![(\[])", line)
    return [cell.rstrip(",;") for cell in cells]


def _guess_header(preamble: Sequence[Row], width: int) -> int | None:
    """The index of the first row with the most distinct titles, if it covers the columns."""
    scores = []
    for row in preamble:
        cells = _split_header(row, width)
        is_header = len(cells) >= width >= _count_filled(cells)
        is_header &= not any(map(is_number, cells)) and 2 * sum(map(bool, cells)) > width
        scores.append(len({*cells} - {""}) * is_header)
    return int(np.argmax(scores)) if any(scores) else None


def _is_enumeration(row: Row) -> bool:
    """Whether the row is the header 0, 1, 2, ... of a data frame without titles."""
    cells = [string for cell in row if (string := to_string(cell))]
    return len(cells) > 1 and cells == [str(index) for index in range(len(cells))]


def _is_comment(row: Row) -> bool:
    return isinstance(row[0], str) and bool(COMMENT_MARK.match(row[0]))


def _is_footer(row: Row, min_count: float) -> bool:
    strings = [string for cell in row if (string := to_string(cell))]
    is_text = _count_numbers(row) <= min_count and not re.match(r"[-+−.]?\d", strings[0])
    return is_text or bool(SUMMARY_LABEL.fullmatch(strings[0]))


def _count_filled(row: Row) -> int:
    """The length of the row without its trailing empty cells."""
    return max((index + 1 for index, cell in enumerate(row) if to_string(cell)), default=0)


def _count_numbers(row: Row) -> int:
    return 0 if _is_comment(row) else sum(map(holds_numbers, row))
