"""Episode boundaries, clocks, flags and units are checked against the data."""

import numpy as np
import pandas as pd
import pytest

from jaxmarl_gp.io.log_reader import read_log
from jaxmarl_gp.objective import TrackingReward
from tests.log_data import NAMES, assert_transitions, make_log, make_survival_log

SIGNALS = ["x", "u", "r"]


def read(source, **options):
    return read_log(source, **NAMES | options)


@pytest.mark.parametrize(
    "flags",
    [
        lambda t: {"done": t.done, "truncated": False},
        lambda t: {"done": t.done, "truncated": t.done},
        lambda t: {"done": t.done, "terminated": False},
        lambda t: {"done": t.done & (t.episode < 3), "truncated": t.done & (t.episode >= 3)},
        lambda t: {"terminals": t.done & (t.episode < 3), "timeouts": t.done & (t.episode >= 3)},
        lambda t: {"Is Done": t.done},
        lambda t: {"episode_start": t.step == 0},
    ],
)
def test_every_flag_column_ends_episodes(flags):
    rows = make_log([10] * 6, noise=0.5)  # the noise hides the resets
    assert_transitions(read(rows[SIGNALS].assign(**flags(rows))), rows)


def test_done_is_what_the_other_flag_is_not():
    rows = make_log([10] * 6)
    for flags in {"truncated": rows.done & (rows.episode > 1)}, {"terminated": rows.index == 9}:
        terminated = read(rows.assign(**flags)).data.terminated
        assert terminated.sum() == (2 if "truncated" in flags else 1)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("next_state", ["x2", ""])
def test_done_marks_terminations_where_episodes_end_in_extreme_states(seed, next_state):
    rows = make_survival_log(15, seed)
    log = read(rows, next_state=next_state)
    expected = read(rows.drop(columns="done"), next_state=next_state, terminated="failed")
    np.testing.assert_array_equal(log.data.terminated, expected.data.terminated)
    files = [part.drop(columns="episode") for _, part in rows.groupby("episode") if len(part) > 1]
    assert read(files, next_state=next_state).spec.terminates


def test_done_marks_time_limits_where_episodes_have_one_length():
    assert not read(make_log([10] * 6)).spec.terminates
    assert not read(make_log([10] * 6)[4:]).spec.terminates
    assert not read(make_log([10] * 6)[:-4]).spec.terminates


@pytest.mark.parametrize(
    "rows", [make_log([7, 12, 9, 15, 5, 11, 8]), make_log([10] * 6).assign(r=1.0)]
)
def test_ambiguous_done_raises_value_error(rows):
    with pytest.raises(
        ValueError, match=r"terminations or time limits.*terminated or as truncated"
    ):
        read(rows)
    assert read(rows, terminated="done").spec.terminates
    assert not read(rows, truncated="done").spec.terminates
    assert_transitions(read(rows, reward=""), rows)  # a model alone does not depend on it


@pytest.mark.parametrize("names", [["episode", "step"], [None, None], ["batch", "position"]])
def test_multi_index_labels_episodes(names, tmp_path):
    rows = make_log([4] * 3)
    frame = rows.set_index(["episode", "step"])[SIGNALS].rename_axis(names)
    frame.to_parquet(tmp_path / "log.parquet")
    for source in frame, tmp_path / "log.parquet", frame.sort_index(level=1):
        assert_transitions(read(source), rows)


def test_time_index_reveals_gaps():
    rows = make_log([40]).drop(index=[7, 20])
    for convert in pd.to_datetime, pd.to_timedelta:
        index = convert(rows.time.to_numpy(), unit="s")
        assert_transitions(read(rows[SIGNALS].set_axis(index)), rows)


@pytest.mark.parametrize(
    ("column", "title"),
    [("episode", title) for title in ("episode_id", "Episode ID", "Run #", "trajIdx", "EP")]
    + [("time", title) for title in ("timestamp", "Time (s)", "t [ms]", "time_s", "T", "t / s")],
)
def test_title_variants_are_recognized(column, title):
    rows = make_log([10] * 6, noise=0.5)
    log = read(rows[SIGNALS].assign(**{title: rows[column]}))
    assert_transitions(log, rows)
    assert log.summary[4].split()[-1] == {"time": "step"}.get(column, column)


def test_several_labels_identify_an_episode_together():
    rows = make_log([10] * 6, noise=0.5)
    labeled = rows[SIGNALS].assign(seed=rows.episode // 2, episode=rows.episode % 2)
    assert_transitions(read(labeled), rows)
    assert_transitions(read(labeled.drop(columns="seed")), rows)


@pytest.mark.parametrize("title", ["T", "T (°C)", "Ts", "K"])
def test_temperature_is_no_clock(title):
    rows = make_log([60])
    for values in 20 + rows.x, 80 - 60 * 0.9**rows.step, 4.0:
        log = read(rows[SIGNALS].assign(**{title: values}))
        assert_transitions(log, rows)
        assert log.summary[4].endswith("unused")


@pytest.mark.parametrize("labels", [["episode", "time"], ["time"], ["step"]])
def test_newest_row_first_is_reversed(labels):
    rows = make_log([10] * 6)
    assert_transitions(read(rows[SIGNALS + labels][::-1]), rows)


def test_action_of_the_wrong_row_raises_value_error():
    rows = make_log([20] * 3, noise=0.02)[["episode", *SIGNALS]]
    for table in rows[::-1], rows.assign(u=np.roll(rows.u, 1)):
        with pytest.raises(ValueError, match="follows from the action of the next row"):
            read(table)
        assert read(table, step="").dropped == 3


def test_derivative_feedback_is_not_taken_for_reversed_rows():
    rng, x, u, speed = np.random.default_rng(0), [1.0, 1.0], [0.0], 0.0
    for _ in range(200):
        u.append(-0.5 * x[-1] - 2 * (x[-1] - x[-2]))
        speed += 0.1 * u[-1] + 0.02 * rng.normal()
        x.append(x[-1] + speed)
    assert read_log({"state": x[:-1], "action": u}).dropped == 1


def test_label_of_several_episodes_does_not_hide_resets():
    rows = make_log([10] * 6)
    assert_transitions(read(rows[SIGNALS].assign(seed=rows.episode // 3)), rows)


def test_shuffled_rows_are_sorted():
    rows = make_log([50])
    assert_transitions(read(rows.drop(columns="done").sample(frac=1, random_state=0)), rows)


def test_countdown_raises_value_error():
    rows = make_log([30])
    with pytest.raises(ValueError, match="'time' runs backward"):
        read(rows[SIGNALS].assign(time=-rows.time))
    assert_transitions(read(rows[SIGNALS].assign(time=-rows.time), step=""), rows)


@pytest.mark.parametrize("clock", ["step", "time"])
def test_interleaved_episodes_without_labels_raise_value_error(clock):
    rows = make_log([20] * 3).sort_values("step", kind="stable")
    with pytest.raises(ValueError, match="name the episode column"):
        read(rows[[*SIGNALS, clock]])


@pytest.mark.parametrize("labels", [["time"], ["episode", "time"], ["step", "time"]])
def test_different_sample_periods_raise_value_error(labels):
    fast, slow = (make_log([30], period=period)[SIGNALS + labels] for period in (0.02, 0.1))
    with pytest.raises(ValueError, match=r"periods differ: 0\.02 in .* 0\.1 in"):
        read([fast, slow])
    in_ms = fast.assign(time=1000 * fast.time).rename(columns={"time": "Time (ms)"})
    assert len(read([fast.rename(columns={"time": "Time (s)"}), in_ms]).data.obs) == 58


@pytest.mark.parametrize("lengths", [(30, 30), (200, 30), (30, 200)])
def test_sample_period_that_changes_within_a_table_raises_value_error(lengths):
    rows = make_log(lengths)
    intervals = np.where(rows.episode == 0, 0.02, 0.1)
    for table in (
        rows.assign(time=rows.step * intervals),
        rows[SIGNALS].assign(t=intervals.cumsum()),
    ):
        with pytest.raises(ValueError, match=r"two sample periods, (0.02 and 0.1|0.1 and 0.02)"):
            read(table.drop(columns="step", errors="ignore"))


@pytest.mark.parametrize("noise", [0.0, 0.05])
@pytest.mark.parametrize(
    ("period", "tick"),
    [
        *((period, 0.0156) for period in (0.01, 0.015, 1 / 60, 0.02, 0.025, 0.035, 0.05)),
        *((0.02, 0.015625), (0.1, 1), (0.0125, 0.01)),
    ],
)
def test_clock_tick_drops_no_rows(period, tick, noise):
    rows = make_log([1000], period=period, noise=noise)
    log = read(rows[SIGNALS].assign(time=np.floor(rows.time / tick + 0.3) * tick))
    assert_transitions(log, rows)
    assert log.spec.trial_steps == 999


def test_late_timestamps_drop_no_rows():
    rows, rng = make_log([1000]), np.random.default_rng(0)
    for delay in rng.uniform(0, 0.015, 1000), 0.018 * (rng.random(1000) < 0.05):
        assert_transitions(read(rows[SIGNALS].assign(time=rows.time + delay)), rows)


@pytest.mark.parametrize("noise", [0.0, 0.05])
@pytest.mark.parametrize("interval", [50, 10, 4])
@pytest.mark.parametrize("clock", ["time", "step"])
def test_periodically_lost_rows_leave_one_episode(clock, interval, noise):
    rows = make_log([1001], noise=noise).query(f"step % {interval} != {interval - 1}")
    log = read(rows[[*SIGNALS, clock]])
    assert_transitions(log, rows)
    assert log.spec.trial_steps == 1000 and "before a gap in the clock" in log.summary[-2]


def test_lost_rows_are_found_under_a_clock_tick():
    rows = make_log([1000]).query("step % 50 != 49")
    data = read(rows[SIGNALS].assign(time=np.floor(rows.time / 0.0156) * 0.0156)).data
    np.testing.assert_allclose(data.next_obs, data.obs + 0.5 * data.action)
    assert len(data.obs) > 850


def test_gap_between_equal_states_starts_a_trial():
    rows = make_log([20]).assign(x=1.0).drop(index=10)
    assert read(rows).data.trial.tolist() == [1] * 9 + [2] * 8


def test_duplicated_rows_are_read_once():
    rows = make_log([30])
    log = read(pd.concat([rows, rows[5:7]]).sort_index()[[*SIGNALS, "time"]])
    np.testing.assert_array_equal(log.data.obs[:, 0], rows.x[:-1])
    assert log.data.trial.max() == 1 and "2, a duplicate" in log.summary[-2]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("lengths", "noise"), [([10] * 6, 0.02), ([7, 19, 12, 25, 9, 14], 0.0)])
def test_unlabeled_resets_are_found_from_jumps(lengths, noise, seed):
    rows = make_log(lengths, seed, noise)
    for table in rows[SIGNALS], rows[SIGNALS].assign(time=0.02 * rows.index):
        assert_transitions(read(table), rows)
    assert read(rows[SIGNALS], episode="").data.trial.max() == 1


@pytest.mark.parametrize("value", [65535, -1e200, 8])
def test_glitch_is_no_episode_boundary(value):
    rows = make_log([50])
    rows.loc[20, "x"] = value
    assert_transitions(read(rows[SIGNALS]), rows)
    rows = make_log([10] * 6)
    rows.loc[24, "x"] = value
    assert_transitions(read(rows[SIGNALS]), rows)


def test_action_glitch_is_left_out_and_sets_no_bound():
    rows = make_log([50])
    rows.loc[20, "u"] = 65535
    log = read(rows[SIGNALS])
    assert (len(log.data.obs), log.data.trial.max(), log.spec.trial_steps) == (48, 1, 49)
    assert log.spec.action_high[0] < 1 and "glitch in the action (data rows 21)" in log.summary[-2]


def test_impacts_set_points_and_step_responses_are_no_resets():
    rng, ball = np.random.default_rng(0), [(1.0, 0.0)]
    u = rng.uniform(-1, 1, 400)
    for force in u[:-1]:
        height, speed = ball[-1]
        ball.append(
            (height + 0.02 * speed, (speed if height > 0 else abs(speed)) - 0.2 + force / 50)
        )
    steps = np.repeat(rng.uniform(-1, 1, 10), 40)
    for state, action in [
        (np.array(ball), u),
        (np.c_[make_log([400]).x, steps], make_log([400]).u),
        (np.roll(steps, 2) + 0.01 * rng.normal(size=400), steps),
    ]:
        assert read_log({"state": state, "action": action}).dropped == 1


def make_pendulum_log():
    """A driven pendulum whose unwrapped angle makes several revolutions."""
    u, states = np.random.default_rng(0).uniform(0, 8, 200), [(0.0, 6.0)]
    for torque in u[:-1]:
        angle, speed = states[-1]
        states.append((angle + 0.05 * speed, 0.97 * speed + 0.05 * (torque - 5 * np.sin(angle))))
    return pd.DataFrame(states, columns=["x", "v"]).assign(u=u, r=0.0)


def test_angle_in_degrees_raises_value_error_or_is_converted():
    rows, options = make_pendulum_log(), {"state": "x,v", "angles": "x"}
    assert np.ptp(rows.x) > 4 * np.pi and read(rows, **options).dropped == 1
    for degrees in np.degrees(rows.x), np.degrees(rows.x) % 360, 20 * np.sin(rows.x):
        with pytest.raises(ValueError, match=r"'x' ranges .* in degrees: set angle_unit"):
            read(rows.assign(x=degrees), **options)
    log = read(rows.assign(x=np.degrees(rows.x)), angle_unit="degrees", **options)
    np.testing.assert_allclose(log.data.obs, rows[["x", "v"]][:-1])
    with pytest.raises(ValueError, match="in degrees"):
        read(rows.assign(x=np.sin(rows.x)).rename(columns={"x": "x [deg]"}), **options)
    rows.loc[50, "x"] = 65535
    assert read(rows.assign(x=rows.x.where(rows.x > 999, rows.x % 6)), **options).spec.angles == (
        0,
    )


def test_set_points_limits_and_agents_enter_the_spec():
    rows = make_log([10] * 3).assign(goal=lambda t: 1.0 * (t.step > 4), load=0.5, v=lambda t: -t.u)
    limits = {"state_high": {"x": 9}, "max_action_change": 0.2}
    log = read(rows, reward="", track={"x": "goal"}, exogenous="load", **limits)
    assert (log.state_names, log.spec.exogenous) == (["x", "load", "goal"], (1, 2))
    assert (log.spec.state_high, log.spec.max_action_change) == ((9, np.inf, np.inf), (0.2,))
    assert log.reward_function == TrackingReward(0, 2) and not log.has_rewards
    assert log.data.next_obs[4, 2] == 1 and log.data.obs[4, 2] == 0
    assert read(rows, state="x,goal", reward_function=TrackingReward(0, 1)).spec.exogenous == (1,)
    assert read(rows, action="u,v", seats=[1, 1]).spec.agent_count == 2
    log = read(rows, companion_action="v")
    assert (
        log.spec.companion_seats == (1,) and (log.data.companion_action == -log.data.action).all()
    )


def test_discrete_companion_bounds_are_the_logged_range():
    steps = np.arange(12)
    rows = pd.DataFrame({"x": np.sin(steps), "u": steps % 2, "v": 1 + steps % 3, "reward": -1.0})
    options = {"state": "x", "action": "u", "companion_action": "v", "discrete": True}
    spec = read_log(rows, **options).spec
    assert (spec.companion_low, spec.companion_high) == ((1,), (3,))
    with pytest.raises(ValueError, match=r"companion_action must be integers, found 0\.5"):
        read_log(rows.assign(v=rows.v / 2), **options)
