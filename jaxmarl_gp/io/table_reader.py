"""Tables from delimited text, Parquet, MAT and Excel files, data frames and arrays."""

import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from jaxmarl_gp.io.atomic_write import wrap_parse_errors
from jaxmarl_gp.io.cell_parsing import LIST_PATTERN, holds_numbers, is_number, to_string
from jaxmarl_gp.io.host_resources import get_host_memory, validate_memory
from jaxmarl_gp.io.table import Table, normalize_field, normalize_title
from jaxmarl_gp.io.table_layout import MAX_PREAMBLE_ROWS, build_table, find_header

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any] | np.ndarray

BYTES_PER_CHARACTER = 15  # of memory, while cells are Python strings
SEPARATORS = ("\t", ";", "|", ",", " ")  # in order of precedence; " " is any run of whitespace
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CsvFormat:
    """Overrides for reading delimited text. `decimal` and `skip_rows` also apply to sheets.

    Attributes:
        separator: One character. By default, the usual one that yields the most numbers.
        decimal: The decimal mark, "." or ",". By default, the one that the cells require.
        skip_rows: The number of lines to ignore at the top.
        encoding: By default UTF-8, or the Unicode encoding of the byte-order mark.
    """

    separator: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}")
        if self.separator not in (None, r"\t", r"\s+") and len(self.separator or "") != 1:
            raise ValueError(f"separator must be one character, got {self.separator!r}")
        if self.skip_rows < 0:
            raise ValueError(f"skip_rows must be at least 0, got {self.skip_rows}")


def read_table(
    source: Source, titles: Collection[str], csv_format: CsvFormat, sheet: str | None = None
) -> Table:
    """The table of one source.

    Args:
        titles: Normalized titles that the table is expected to have. They identify the header, the
            sheet of a workbook and the variables of a MAT file.
    """
    if isinstance(source, pd.DataFrame | np.ndarray):
        table = _convert_frame("the table", pd.DataFrame(source))
    elif isinstance(source, Mapping):
        table = _convert_arrays("the arrays", source)
    elif not isinstance(source, str | os.PathLike):
        raise ValueError(f"a log must be a path, a data frame or arrays, got {type(source)}")
    elif not (path := Path(source)).stat().st_size and path.is_file():
        raise ValueError(f"{path} is empty")
    elif (suffix := path.suffix.lower()) in (".parquet", ".pq"):
        table = _read_parquet(path)
    elif suffix == ".mat":
        table = _read_mat(path, titles)
    elif suffix in EXCEL_SUFFIXES:
        table = _read_excel(path, titles, csv_format.skip_rows, sheet)
    else:
        table = _read_text(path, titles, csv_format)
    return _expand_lists(dataclasses.replace(table, decimal=csv_format.decimal))


def _read_text(path: Path, titles: Collection[str], csv_format: CsvFormat) -> Table:
    available = get_host_memory()
    with (
        wrap_parse_errors(path),
        get_handle(path, "rb", compression="infer", is_text=False) as file,
    ):
        # Reading in blocks bounds the memory that a compressed file can take.
        blocks = iter(lambda: file.handle.read(2**20), b"")
        content = b"".join(itertools.islice(blocks, available // BYTES_PER_CHARACTER // 2**20 + 2))
    needed = BYTES_PER_CHARACTER * max(len(content), path.stat().st_size)
    validate_memory(f"reading {path}", needed, available, "split it, or use Parquet")
    encoding = csv_format.encoding or json.detect_encoding(content)

    def split_rows(separator: str) -> Iterator[tuple[int, Any]]:
        # Numbers are ASCII, so an undecodable byte in a comment or a unit does no harm.
        text = io.TextIOWrapper(io.BytesIO(content), encoding, "backslashreplace")
        lines: Iterable[str] = itertools.islice(text, csv_format.skip_rows, None)
        lines = (line.lstrip("\ufeff") for line in lines)
        if separator == " ":  # a unit in brackets stays with its title
            lines = (re.sub(r"(?<=[^\W\d]) (?=[(\[])", "", " ".join(x.split())) for x in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for row in reader:
            if any(map(to_string, row)):
                yield reader.line_num + csv_format.skip_rows, row

    def score_separator(separator: str) -> int:
        """The digits in cells that are numbers, in a sample of rows below any preamble."""
        rows = [row for _, row in itertools.islice(split_rows(separator), MAX_PREAMBLE_ROWS)]
        cells = [cell for row in rows[len(rows) // 2 :][-30:] for cell in row]
        digit_count = sum(map(str.isdigit, "".join(filter(holds_numbers, cells))))
        # Commas and spaces also occur within cells, so they need stronger evidence.
        return digit_count * (1 if separator in ", " else 2)

    try:
        given = {r"\t": "\t", r"\s+": " "}.get(csv_format.separator or "", csv_format.separator)
        numbered = list(split_rows(given or max(SEPARATORS, key=score_separator)))
    except (csv.Error, LookupError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as delimited text: {error}") from error
    return build_table(str(path), [row for _, row in numbered], [n for n, _ in numbered], titles)


def _read_excel(path: Path, titles: Collection[str], skip_rows: int, sheet: str | None) -> Table:
    from python_calamine import CalamineWorkbook

    with wrap_parse_errors(path), CalamineWorkbook.from_path(path) as workbook:
        grids = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in workbook.sheet_names
        }
    if sheet is not None and sheet not in grids:
        raise ValueError(f"{path}: no sheet {sheet!r} in {list(grids)}")
    lines = {
        name: [i for i in range(skip_rows, len(grid)) if any(map(to_string, grid[i]))]
        for name, grid in grids.items()
        if sheet in (None, name)
    }
    rows = {name: [grids[name][i] for i in indices] for name, indices in lines.items()}

    def score_sheet(name: str) -> tuple[int, bool]:
        header = find_header(rows[name], titles)
        cells = [] if header is None else map(to_string, rows[name][header])
        has_data = sum(any(map(is_number, row)) for row in rows[name][-5:]) > 2
        return len({*map(normalize_title, cells)} & {*titles}), has_data

    best = max(rows, key=score_sheet)
    tied = [name for name in rows if score_sheet(name) == score_sheet(best)]
    if len(tied) > 1 and score_sheet(best)[1]:
        raise ValueError(f"{path}: the sheets {tied} could each hold the log: set sheet")
    return build_table(f"{path}, sheet {best!r}", rows[best], [i + 1 for i in lines[best]], titles)


def _read_parquet(path: Path) -> Table:
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise ModuleNotFoundError("Parquet needs: pip install 'jaxmarl-gp[parquet]'") from error
    with wrap_parse_errors(path):
        frame = parquet.read_table(path).flatten().to_pandas()
    return _convert_frame(str(path), frame)


def _read_mat(path: Path, titles: Collection[str]) -> Table:
    import scipy.io

    with wrap_parse_errors(path, ". Save a MAT file with -v7, and a table with writetable"):
        variables = pd.json_normalize(scipy.io.loadmat(path, simplify_cells=True)).iloc[0]
    arrays = {
        name: values.T if len(values) < values.shape[-1] else values
        for name, values in variables.items()
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.ndim in (1, 2)
    }
    if not any(map(len, arrays.values())):
        raise ValueError(f"{path} holds no numeric vector or matrix: save a table with writetable")
    # Variables of another length than the signals are parameters.
    weights: Counter[int] = Counter()
    for name, values in arrays.items():
        is_expected = bool({normalize_title(name), normalize_field(name)} & {*titles})
        weights[len(values)] += is_expected
    length = max(weights, key=lambda length: (weights[length], length))
    signals = {name: values for name, values in arrays.items() if len(values) == length}
    return _convert_arrays(str(path), signals)


def _convert_arrays(name: str, arrays: Mapping[str, Any]) -> Table:
    shapes = {key: np.shape(values) for key, values in arrays.items()}
    if len({s[:1] for s in shapes.values()}) != 1 or {len(s) for s in shapes.values()} - {1, 2}:
        raise ValueError(f"{name} must have shape (n,) or (n, d), with the same n, got {shapes}")
    parts = [_make_columns(str(key), np.asarray(values)) for key, values in arrays.items()]
    return Table(name, pd.concat(parts, axis=1))


def _convert_frame(name: str, frame: pd.DataFrame) -> Table:
    """The levels of a meaningful index become the last columns, so other indices do not change."""
    levels, width = frame.index.to_frame(index=False), frame.shape[1]
    if levels.shape[1] == 1 and frame.index.name is None:
        levels = levels.set_axis(["time"], axis=1).iloc[:, : int(frame.index.dtype.kind in "mMf")]
    titles = [title if isinstance(title, str) else f"level_{title}" for title in levels.columns]
    levels = levels.set_axis(titles, axis=1).loc[:, [title not in [*frame] for title in titles]]
    cells = pd.concat([frame.reset_index(drop=True), levels], axis=1)
    return Table(name, cells, index_columns=range(width, cells.shape[1]))


def _expand_lists(table: Table) -> Table:
    """The table with a column for each element of a column of lists, or of their strings."""
    parts, sources = [], []
    for column, title in enumerate(table.titles):
        part = table.cells.iloc[:, [column]]
        first = part.iloc[0, 0] if len(part) else ""
        if np.ndim(first) == 1 or LIST_PATTERN.fullmatch(to_string(first)):
            lists = [
                re.findall(r"[^][,\s]+", cell) if isinstance(cell, str) else np.ravel(cell)
                for cell in part.iloc[:, 0]
            ]
            part = _make_columns(title, pd.DataFrame(lists).to_numpy())
        parts.append(part)
        sources += [column] * part.shape[1]
    return dataclasses.replace(
        table,
        cells=pd.concat(parts, axis=1) if parts else table.cells,
        units=[table.units[column] for column in sources] if table.units else (),
        index_columns=[i for i, column in enumerate(sources) if column in table.index_columns],
    )


def _make_columns(title: str, values: np.ndarray) -> pd.DataFrame:
    frame = pd.DataFrame(values.astype(values.dtype.newbyteorder("="), copy=False))
    titles = [title] if frame.shape[1] == 1 else [f"{title}[{i}]" for i in range(frame.shape[1])]
    return frame.set_axis(titles, axis=1)
