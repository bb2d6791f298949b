"""Logs of the system x' = x + 0.5 u, whose true transitions are known."""

import numpy as np
import pandas as pd

NAMES = {"state": "x", "action": "u", "reward": "r"}


def make_log(lengths, seed=0, noise=0.0, period=0.02):
    """Episodes of these lengths, with uniform actions and initial states."""
    rng, parts = np.random.default_rng(seed), []
    for episode, length in enumerate(lengths):
        u, step = rng.uniform(-1, 1, length), np.arange(length)
        changes = 0.5 * u + noise * rng.normal(size=length)
        x = rng.uniform(-1, 1) + np.append(0, changes[:-1]).cumsum()
        columns = {"episode": episode, "step": step, "time": period * step, "x": x, "u": u}
        parts.append(pd.DataFrame(columns | {"r": -(x**2), "done": step == length - 1}))
    return pd.concat(parts, ignore_index=True)


def make_survival_log(episodes, seed=0, time_limit=20):
    """Reward 1 a step, and `done` once |x| exceeds 1 or at the time limit."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        x = rng.uniform(-0.5, 0.5)
        for step in range(1, time_limit + 1):
            u = rng.uniform(-1, 1)
            failed = abs(x + 0.5 * u) > 1
            rows.append((episode, x, u, 1.0, x + 0.5 * u, failed or step == time_limit, failed))
            x += 0.5 * u
            if failed:
                break
    return pd.DataFrame(rows, columns=["episode", "x", "u", "r", "x2", "done", "failed"])


def assert_transitions(log, rows, rtol=0.0):
    """`log` holds exactly the pairs of `rows` that are one step apart in one episode."""
    starts = np.flatnonzero((rows.step.diff(-1) == -1) & (rows.episode.diff(-1) == 0))
    actual = np.c_[log.data.obs[:, 0], log.data.action, log.data.next_obs[:, 0]]
    expected = np.c_[rows[["x", "u"]].iloc[starts], rows.x.iloc[starts + 1]]
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=0)
    np.testing.assert_array_equal(log.data.trial, pd.factorize(rows.episode.iloc[starts])[0] + 1)
    assert log.dropped == len(rows) - len(starts)
