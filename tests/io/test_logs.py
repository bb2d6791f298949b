import numpy as np
import pandas as pd
import pytest

from jaxmarl_gp.io.log_reader import read_log
from jaxmarl_gp.io.table_reader import CsvFormat

NAMES = {"state": "x,y", "action": "u", "reward": "r"}


def make_table():
    """Three episodes of four rows, in which x grows by 1 a step and jumps between episodes."""
    episode, step = np.divmod(np.arange(12), 4)
    y, u, r = np.random.default_rng(0).normal(size=(3, 12))
    x = 100.0 * episode + step
    return pd.DataFrame({"episode": episode, "step": step, "x": x, "y": y, "u": u, "r": r})


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        text = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_log(tmp_path / "log.csv", **NAMES | options)

    return read


def assert_clean(log):
    rows = make_table()
    first_rows, next_rows = rows[rows.step < 3], rows[rows.step > 0]
    np.testing.assert_array_equal(log.data.obs, first_rows[["x", "y"]])
    np.testing.assert_array_equal(log.data.next_obs, next_rows[["x", "y"]])
    np.testing.assert_array_equal(np.c_[log.data.action, log.data.reward], first_rows[["u", "r"]])
    assert log.data.trial.tolist() == [1, 1, 1, 2, 2, 2, 3, 3, 3] and not log.spec.terminates


def test_clean_log_is_read_exactly(read):
    log = read(make_table(), angles="Y")
    assert_clean(log)
    assert (log.dropped, log.spec.trial_steps, log.spec.angles) == (3, 3, (1,))
    assert log.spec.action_low + log.spec.action_high == (
        log.data.action.min(),
        log.data.action.max(),
    )
    assert read(make_table(), action_low=-3, action_high=[4]).spec.action_high == (4,)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.sort_values("step", kind="stable"),
        lambda t: t.drop(columns="episode"),
        lambda t: t.assign(episode=t.episode.map({0: "9", 1: "NA", 2: "09"})).drop(columns="step"),
        lambda t: t.assign(done=t.step == 3).drop(columns=["episode", "step"]),
        lambda t: t.assign(done=1.0 * (t.step == 3)).drop(columns=["episode", "step"]),
        lambda t: t.assign(terminated=False, truncated=0.0),
        lambda t: t.assign(time=pd.to_datetime(t.x, unit="s")).drop(columns=["episode", "step"]),
        lambda t: t.assign(u=t.u.where(t.step < 3), r=t.r.where(t.step < 3)),
        lambda t: t.rename(columns=lambda name: f" {name.upper()}"),
        lambda t: t.to_csv(),
        lambda t: t.to_csv(index=False, sep=";"),
        lambda t: t.to_csv(index=False, sep="\t"),
        lambda t: "\ufeff" + t.to_csv(index=False, lineterminator="\r\n"),
        lambda t: t.to_csv(index=False).replace("\n", "\n\n,,,,,\n"),
    ],
)
def test_equivalent_layouts_give_the_same_transitions(read, change):
    assert_clean(read(change(make_table())))


def test_csv_format_overrides_inference(read):
    rows = make_table()
    for text, csv_format in [
        (rows.to_csv(index=False, sep=";", decimal=","), CsvFormat(decimal=",")),
        ("Rig 2\n" + rows.to_csv(), CsvFormat(skip_rows=1)),
        (rows.to_csv().encode("utf-16"), CsvFormat(encoding="utf-16")),
    ]:
        assert_clean(read(text, csv=csv_format))
        assert_clean(read(text))
    assert_clean(read(rows.to_csv(sep="^"), csv=CsvFormat(separator="^")))
    with pytest.raises(ValueError, match="decimal mark is ','"):
        read(rows, csv=CsvFormat(decimal=","))
    legacy = rows.rename(columns={"x": "Höhe"}).to_csv().encode("cp1252")
    assert_clean(read(legacy, state="Höhe,y", csv=CsvFormat(encoding="cp1252")))
    with pytest.raises(ValueError, match="set the encoding"):
        read(legacy, state="Höhe,y")


def test_parquet_frames_arrays_and_several_files(tmp_path):
    rows = make_table()
    rows.set_index(["episode", "step"]).to_parquet(tmp_path / "log.parquet")
    assert_clean(read_log(tmp_path / "log.parquet", **NAMES))
    assert_clean(read_log([part[list("xyur")] for _, part in rows.groupby("episode")], **NAMES))
    arrays = {"state": rows[["x", "y"]].to_numpy(), "action": rows.u, "episode": rows.episode}
    assert_clean(read_log(arrays | {"reward": rows[["r"]].to_numpy()}))
    with pytest.raises(ValueError, match=r"'reward': \(1, 12\)"):
        read_log(arrays | {"reward": rows.r.to_numpy()[None]})
    with pytest.raises(ValueError, match=r"got \(12, 2\)"):
        read_log(arrays | {"reward": arrays["state"]})


def test_next_state_columns_keep_every_row(read):
    rows = make_table().assign(x2=lambda t: t.x + 1, y=0, y2=0).drop(columns=["episode", "step"])
    log = read(rows, next_state=["x2", "y2"])
    assert (log.dropped, log.data.trial.tolist()) == (0, [1] * 4 + [2] * 4 + [3] * 4)


def test_discrete_actions_must_be_integers_within_bounds(read):
    rows = make_table().assign(u=lambda t: t.step - 1)
    spec = read(rows, discrete=True, terminates=True).spec
    assert (spec.action_low, spec.action_high, spec.terminates) == ((-1,), (1,), True)
    for log, bounds, found in (rows.assign(u=rows.u / 2), {}, -0.5), (rows, {"action_low": 0}, -1):
        with pytest.raises(ValueError, match=f"integers .* found {found}"):
            read(log, discrete=True, **bounds)


def test_file_too_large_for_memory_raises_with_an_estimate(read, monkeypatch):
    monkeypatch.setattr("jaxmarl_gp.io.table_reader.get_host_memory", lambda: 10**8)
    with pytest.raises(ValueError, match=r"about 0\.3 GB.*Parquet"):
        read(b"0" * 20_000_000)


def test_rows_lost_at_random_are_never_bridged():
    rng = np.random.default_rng(0)
    for _ in range(20):
        episode, step = np.divmod(np.arange(90), 30)
        rows = pd.DataFrame({"episode": episode, "time": 0.1 * step + rng.normal(0, 0.005, 90)})
        rows = rows.assign(x=100 * episode + step, y=0, u=step, r=0)[rng.random(90) > 0.15]
        log = read_log(rows.sort_values("time"), **NAMES)
        np.testing.assert_array_equal((log.data.next_obs - log.data.obs)[:, 0], 1)
        assert len(rows) - log.dropped == len(log.data.obs) == (rows.x.diff() == 1).sum()


@pytest.mark.parametrize("labels", [[], ["episode", "step"]])
def test_termination_reaches_the_learner(read, labels):
    rows, last = make_table().assign(r=1.0), [False, False, True] * 3
    # The last state has a row of its own, with no action.
    closed = rows.assign(terminated=rows.step == 2, u=rows.u.where(rows.step < 3))
    data = read(closed.drop(columns=labels)).data
    assert (data.terminated.tolist(), data.reward.tolist()) == (last, [1] * 9)
    # It has none, so the previous step takes the termination and its reward.
    log = read(rows.assign(terminated=rows.step == 3).drop(columns=labels))
    assert (log.data.terminated.tolist(), log.data.reward.tolist()) == (last, [1, 1, 2] * 3)
    assert log.spec.terminates and np.all((log.data.next_obs - log.data.obs)[:, 0] == 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,u,r\n1,2,3,4\n1,,3,4\n", "data row 2, column 'y'.*no value"),
        ("x,y,u,r\n1,2,nan,4\n1,2,3,4\n", "data row 1, column 'u'.*'nan'"),
        ("x,y,u,r\n1,2,3,inf\n1,2,3,4\n", "data row 1, column 'r'"),
        ("x,y,u,r,note\n1,2,3,4,a\n1,3,4,5\n", "data row 2 is short.*'note'"),
        ("x,y,u,r\n0,1,2,3,4\n0,1,2,3,4\n", "line 2: data row 1 has 5 cells, expected 4"),
        ("x,y,u,r\n", "header but no rows"),
        ("", "log.csv is empty"),
        ("x,y,u,r,time\n1,2,3,4,early\n1,2,4,4,late\n", "column 'time'.*set step to"),
        ("x,y,u,r\n1,2,3,4\n", "no row is followed"),
        ("x,y,u\n1,2,3\n", "no column 'r'"),
        ("x,y,u,r,r\n1,2,3,4,5\n", "more than one column is called 'r'"),
        ("x,y,u,r,done\n1,2,3,4,maybe\n", "column 'done'.*'maybe'"),
        ("x,y,u,r,step\n1,2,3,4,3\n1,2,4,4,3\n1,2,3,4,3\n", "does not rise in even steps"),
        ("x,y,u,r\n1,2,3,4\n2,3,3,4\n3,4,3,4\n", "never varies"),
    ],
)
def test_invalid_log_raises_value_error_with_its_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)
