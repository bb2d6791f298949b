"""A table of logged values, whose errors name the row and the column."""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmarl_gp.io import cell_parsing

Name = str | int  # a column's title, or its index from 0
UNIT_PATTERN = re.compile(r"\s*(?:[(\[]\s*([^\d\s][^)\]]*)[)\]]|\s/\s*(\S+))$")
SAMPLE_ROWS = 200  # from which a notation is inferred


def normalize_title(title: str) -> str:
    """The title without its unit, case and punctuation: "Episode ID" gives "episodeid"."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", UNIT_PATTERN.sub("", title)).lower())


def normalize_field(title: str) -> str:
    """The normalized title of a field such as `log.x`, without the name of its structure."""
    return normalize_title(title.rpartition(".")[2])


@dataclasses.dataclass
class Table:
    """Titled columns. An array `x` of shape (n, d) gives the columns `x[0]` to `x[d-1]`.

    Attributes:
        name: The source, for messages.
        cells: Strings or typed values, with the titles as column labels.
        decimal: The decimal mark, if the user gave it.
        units: For each column, the cell of a row of units, if there is one.
        line_numbers: For each row, its line in the file, if it has lines.
        sections: For each row, how often the header was repeated above it.
        index_columns: The columns that come from a data frame's `MultiIndex`.
        skipped_lines: The number of lines that are no data, by cause.
    """

    name: str
    cells: pd.DataFrame
    decimal: str | None = None
    units: Sequence[str] = ()
    line_numbers: Sequence[int] = ()
    sections: np.ndarray | int = 0
    index_columns: Sequence[int] = ()
    skipped_lines: Counter[str] = dataclasses.field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.titles = [str(title).strip() for title in self.cells.columns]

    def __len__(self) -> int:
        return len(self.cells)

    def find_columns(self, names: Sequence[Name]) -> list[int]:
        """The indices of the columns with these titles, array names or indices."""
        return [column for name in names for column in self._match_name(name)]

    def get_unit(self, column: int) -> str:
        """The column's unit in lowercase, from a row of units or from its title; else ""."""
        title, unit = self.titles[column], self.units[column] if self.units else ""
        match = UNIT_PATTERN.search(title) or re.search(r"[_ ]([A-Za-z°µ]+)$", title)
        return (unit.strip("()[] ") or (match[match.lastindex or 0] if match else "")).lower()

    def get_strings(self, column: int) -> pd.Series:
        return pd.Series(map(cell_parsing.to_string, self.cells.iloc[:, column]), dtype=object)

    def parse_numbers(self, columns: Sequence[int]) -> np.ndarray:
        """The columns as float64 (n, len(columns)), with NaN for a cell that is no number."""
        return np.column_stack([np.empty((len(self), 0)), *map(self._parse_column, columns)])

    def parse_times(self, column: int) -> tuple[np.ndarray, bool]:
        """A clock (n,) with NaN for invalid cells, and whether it holds timestamps, in seconds."""
        values = self.cells.iloc[:, column]
        if values.dtype.kind in "mM":
            return (values - values.min()).dt.total_seconds().to_numpy(), True
        if values[:SAMPLE_ROWS].map(cell_parsing.is_number).mean() >= 0.5:
            return self._parse_column(column), False
        return cell_parsing.parse_timestamps(self.get_strings(column)), True

    def parse_flags(self, column: int) -> np.ndarray:
        """A column of booleans (n,). An empty cell is false."""
        values = self._parse_column(column)
        valid = np.isin(values, (0, 1)) | (self.get_strings(column) == "").to_numpy()
        self.validate_cells(valid[:, None], [column], "true, false, 1 or 0")
        return values == 1

    def validate_cells(self, valid: np.ndarray, columns: Sequence[int], expected: str) -> None:
        """Raise a ValueError for the first cell where `valid` (n, len(columns)) is false."""
        if valid.all():
            return
        row, index = np.argwhere(~valid)[0]
        cell = cell_parsing.to_string(self.cells.iloc[row, columns[index]])
        if cell_parsing.is_number(cell) and np.isnan(self._parse_column(columns[index])[row]):
            expected += f" (the decimal mark is {self._get_decimal(columns[index])!r})"
        raise ValueError(
            f"{self.describe_row(row)}, column {self.titles[columns[index]]!r}: "
            f"expected {expected}, found {repr(cell[:60]) if cell else 'no value'}"
        )

    def describe_row(self, row: int) -> str:
        line = f", line {self.line_numbers[row]}" if len(self.line_numbers) else ""
        return f"{self.name}{line}: data row {row + 1}"

    def _match_name(self, name: Name) -> list[int]:
        if isinstance(name, str) and (name in self.titles or not re.fullmatch(r"-?\d+", name)):
            for normalize in (str, str.lower, normalize_title, normalize_field):
                titles, target = [normalize(title) for title in self.titles], normalize(name)
                if titles.count(target) > 1:
                    raise ValueError(
                        f"{self.name}: more than one column is called {name!r}: give its index"
                    )
                arrays = [normalize(re.sub(r"\[\d+]$", "", title)) for title in self.titles]
                for candidates in (titles, arrays):
                    if target and target in candidates:
                        return [i for i, title in enumerate(candidates) if title == target]
        if re.fullmatch(r"-?\d+", str(name)) and -len(self.titles) <= int(name) < len(self.titles):
            return [int(name) % len(self.titles)]
        is_undecoded = any("\\x" in title for title in self.titles)
        raise ValueError(
            f"{self.name}: no column {name!r} in {[title[:40] for title in self.titles[:30]]}: "
            f"give a title, or an index from 0 to {len(self.titles) - 1}"
            + (". The header is not UTF-8: set the encoding" if is_undecoded else "")
        )

    def _parse_column(self, column: int) -> np.ndarray:
        values = self.cells.iloc[:, column]
        if values.dtype.kind in "biuf":
            return values.to_numpy(float, na_value=np.nan)
        if values.dtype.kind == "m":
            return values.dt.total_seconds().to_numpy()
        return cell_parsing.parse_numbers(values.to_numpy(object), self._get_decimal(column))

    def _get_decimal(self, column: int) -> str:
        """The mark that the column's own cells require, or else those of the other columns."""
        if self.decimal:
            return self.decimal
        cells = self.cells.iloc[:, column].to_numpy(object)
        with_comma = [cell for cell in cells if isinstance(cell, str) and "," in cell]
        stride = len(self) // SAMPLE_ROWS + 1
        decimal = cell_parsing.infer_decimal([*cells[::stride], *with_comma[:SAMPLE_ROWS:stride]])
        decimal = decimal or cell_parsing.infer_decimal(self.cells[::stride].to_numpy(object).flat)
        if ambiguous := [] if decimal else list(filter(cell_parsing.is_number, with_comma)):
            raise ValueError(
                f"{self.name}: column {self.titles[column]!r}: the comma in {ambiguous[0]!r} may "
                'be a decimal mark or a thousands separator: set decimal to "," or "."'
            )
        return decimal or "."
