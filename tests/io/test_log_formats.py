"""Each way to save a log gives the same transitions."""

import gzip

import numpy as np
import pandas as pd
import pytest
import scipy.io

from jaxmarl_gp.io.log_reader import read_log
from jaxmarl_gp.io.table_reader import CsvFormat
from tests.log_data import NAMES, assert_transitions, make_log

ROWS = make_log([10] * 3, noise=0.5)  # the noise hides the resets, so labels must be read
POSITIONS = {"state": 3, "action": "4", "reward": 5, "episode": 0}


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(tmp_path / name, **NAMES | options)

    return read


def format_csv(rows=ROWS, **options):
    return rows.to_csv(index=False, **options)


def insert_line(text, index, line):
    lines = text.splitlines()
    return "\n".join([*lines[:index], line, *lines[index:]])


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("title_separator", [" ", ",", ", "])
def test_savetxt_output(tmp_path, delimiter, title_separator):
    rows = ROWS[["x", "u", "r", "done"]]
    header = "Rig 2\n" + title_separator.join(rows)
    np.savetxt(tmp_path / "log.txt", rows, delimiter=delimiter, header=header, footer="end")
    assert_transitions(read_log(tmp_path / "log.txt", **NAMES), ROWS)


@pytest.mark.parametrize(
    "text",
    [
        format_csv(sep="|"),
        format_csv(decimal=","),
        format_csv(sep=";", decimal=",").replace("-", "−"),
        "sep=;\n" + format_csv(sep=";"),
        "Rig 2\n\nRate,50\ntime,12:00\n" + format_csv(),
        "Labels,,,Signals,,,\n" + format_csv(),
        insert_line(format_csv(), 1, "-,1,s,m,N,-,-"),
        insert_line(format_csv(), 5, "# valve opened, 3 bar"),
        format_csv() + "Total,135,2.7,1,2,3,\n",
        "".join(format_csv(part[["x", "u", "r"]]) for _, part in ROWS.groupby("episode")),
        format_csv().replace(",x,", ",X (m),"),
        ROWS.to_string(index=False, float_format="%.17g"),
        format_csv().replace("\n", "\r"),
        format_csv(sep="\t").encode("utf-16"),
        format_csv(ROWS.assign(unit="°C")).encode("cp1252"),
    ],
    ids=lambda _: "",
)
def test_text_layouts(read, text):
    assert_transitions(read(text), ROWS)


@pytest.mark.parametrize("preamble", ["", "Rig 2\n", "Log of rig 2 on 3 March\n"])
@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ","), (" ", "."), ("\t", ",")])
def test_columns_by_index_need_no_header(read, preamble, sep, decimal):
    for header in False, True, list("0123456"):
        text = preamble + format_csv(sep=sep, decimal=decimal, header=header)
        assert_transitions(read(text, truncated=-1, **POSITIONS), ROWS)


def test_layouts_of_published_data_sets(read, tmp_path):
    rows = make_log([30])
    padded = "".join(f"{u:25.17e}\t{x:25.17e}\t\n" for u, x in zip(rows.u, rows.x, strict=True))
    assert_transitions(read(padded, "log.dat", state="1", action="0", reward=None), rows)
    sparse = rows[["u", "x"]].assign(Ts=["4"] + [""] * 29, end="")
    text = format_csv(sparse).replace("u,x,Ts,end", '"u","x","Ts",') + "\n\n"
    assert_transitions(read(text, reward=None), rows)
    variables = {name: rows[[name]].to_numpy(">f8") for name in "xu"} | {"gain": 3.0}
    scipy.io.savemat(tmp_path / "log.mat", variables | {"t": rows.time + 1e-8 * rows.u})
    assert_transitions(read_log(tmp_path / "log.mat", state="x", action="u"), rows)


def test_mat_structures_and_matrices(tmp_path):
    columns, path = {name: ROWS[name].to_numpy() for name in ROWS}, tmp_path / "log.mat"
    scipy.io.savemat(path, {"log": columns, "spectrum": np.ones(512)})
    assert_transitions(read_log(path, **NAMES), ROWS)
    for matrix in ROWS.to_numpy(float), ROWS.to_numpy(float).T:
        scipy.io.savemat(path, {"data": matrix})
        assert_transitions(read_log(path, **POSITIONS | {"state": "data[3]"}), ROWS)


def test_list_and_duration_columns(read, tmp_path):
    rows = ROWS[["u", "r"]].assign(time=pd.to_timedelta(ROWS.time, unit="s"))
    rows["x"] = [[x, -x] for x in ROWS.x]
    rows.to_parquet(tmp_path / "log.parquet")
    for log in read_log(tmp_path / "log.parquet", **NAMES), read(format_csv(rows)):
        assert_transitions(log, ROWS)
        assert log.state_names == ["x[0]", "x[1]"]


def test_workbook_sheet_is_found_by_its_header(tmp_path):
    def write_workbook(*sheets):
        with pd.ExcelWriter(tmp_path / "log.xlsx") as writer:
            pd.DataFrame({"notes": ["Rig 2", 5]}).to_excel(writer, sheet_name="notes")
            for sheet in sheets:
                ROWS.to_excel(writer, sheet_name=sheet, startrow=2, startcol=1, index=False)
        return tmp_path / "log.xlsx"

    assert_transitions(read_log(write_workbook("raw"), **NAMES), ROWS, rtol=1e-14)
    with pytest.raises(ValueError, match=r"\['raw', 'filtered'\] could each hold the log"):
        read_log(path := write_workbook("raw", "filtered"), **NAMES)
    assert_transitions(read_log(path, sheet="filtered", **NAMES), ROWS, rtol=1e-14)


@pytest.mark.parametrize(
    "pattern", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S", "%Y-%m-%dT%X+02"]
)
def test_timestamps_continue_past_midnight(read, pattern):
    rows = make_log([30]).drop(index=20)
    times = pd.Timestamp("2024-02-01 23:58") + pd.to_timedelta(15 * rows.step, unit="s")
    log = read(format_csv(rows[["x", "u", "r"]].assign(time=times.dt.strftime(pattern))))
    assert_transitions(log, rows)
    assert log.summary[0].endswith("every 15 s")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "(2.5)", "3.5-", "1.0D+02"], [1234.5, -2.5, -3.5, 100]),
        (["1.234,5", "1\xa0234,5", "1.234", "0,5"], [1234.5, 1234.5, 1234, 0.5]),
        (["1.234", "2", "TRUE", "1'000"], [1.234, 2, 1, 1000]),
    ],
)
def test_number_notations(read, cells, expected):
    text = "x;u;r\n" + "".join(f"{cell};{u};0\n" for u, cell in enumerate([*cells, "0"]))
    assert read(text).data.obs[:, 0].tolist() == expected


def test_ambiguous_comma_raises_value_error(read):
    text = "x;u;r\n1,234;1;0\n2,345;2;0\n3,456;3;0\n"
    with pytest.raises(ValueError, match="'1,234' may be a decimal mark"):
        read(text)
    assert read(text, csv=CsvFormat(decimal=",")).data.obs[0, 0] == 1.234
    assert read(text, csv=CsvFormat(decimal=".")).data.obs[0, 0] == 1234


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet", "log.mat", "log.xlsx"])
def test_truncated_file_raises_value_error(read, tmp_path, name):
    write_table(ROWS, tmp_path / name, np.random.default_rng(0))
    content = (tmp_path / name).read_bytes()
    with pytest.raises(ValueError, match=f"{name} is corrupt"):
        read(content[: len(content) // 2], name)


def test_compressed_file_is_limited_by_its_content(read, monkeypatch):
    monkeypatch.setattr("jaxmarl_gp.io.table_reader.get_host_memory", lambda: 10**8)
    with pytest.raises(ValueError, match="would need about"):
        read(gzip.compress(b"0" * 20_000_000), "log.csv.gz")


def write_table(table, path, rng):
    """Write the table in the format of the suffix, with a random layout."""
    if path.suffix == ".parquet":
        table.to_parquet(path, index=False)
    elif path.suffix == ".mat":
        arrays = {title: table[title].to_numpy() for title in table}
        scipy.io.savemat(path, arrays, oned_as=rng.choice(["row", "column"]))
    elif path.suffix == ".xlsx":
        table.to_excel(path, index=False, startrow=rng.integers(3), startcol=rng.integers(3))
    else:
        sep, decimal = rng.choice(list(",;|\t ")), rng.choice(list(".,"))
        float_format = rng.choice([None, "%.17e"])
        text = format_csv(table, sep=str(sep), decimal=str(decimal), float_format=float_format)
        if rng.random() < 0.3:
            text = insert_line(text, 1, sep.join(["[-]"] * table.shape[1]))
        text = rng.choice(["", "# ", "Rig 2\n\n", f"Operator{sep}3\n"]) + text
        text = text.replace("\n", rng.choice(["\n", "\r\n"]))
        content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("seed", range(100))
def test_random_episodes_in_random_layouts(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = make_log(rng.integers(6, 30, rng.integers(1, 6)), seed, rng.choice([0, 0.02]), 0.1)
    labels = [["episode"], ["done"], ["step"], ["time"], ["episode", "time"], ["episode", "step"]]
    labels = labels[rng.integers(len(labels))]
    has_clock = labels[-1] in ("step", "time")
    if has_clock:
        rows = rows[(rng.random(len(rows)) > rng.choice([0, 0.1])) | (rows.step < 2)]
    table = rows.assign(time=rows.time + rng.normal(0, 0.002, len(rows)))[["x", "u", "r", *labels]]
    if len(labels) == 2 and rng.random() < 0.5:
        table = table.iloc[np.argsort(rows.step.to_numpy(), kind="stable")]
    elif has_clock and rng.random() < 0.5:
        table = table[::-1]
    titles = {"episode": ["episode", "Episode_ID", "run"], "time": ["t", "Time_s", "timestamp"]}
    table = table.rename(columns={title: rng.choice(titles[title]) for title in titles})
    table = table.assign(temperature=rng.normal(size=len(table)))
    suffix = rng.choice([".csv", ".csv", ".dat", ".csv.gz", ".parquet", ".mat", ".xlsx"])
    write_table(table[rng.permutation(table.columns)], tmp_path / f"log{suffix}", rng)
    options = {"truncated": "done"} if "done" in labels else {}
    log = read_log(tmp_path / f"log{suffix}", **NAMES | options)
    assert_transitions(log, rows, rtol=1e-14 if suffix == ".xlsx" else 0)
