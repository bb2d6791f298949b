"""Detect an edited environment by replaying a stored run's actions through it."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.buffer import pack, select_rows
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.protocols import Probes
from jaxmarl_gp.training import rollout
from jaxmarl_gp.training.fingerprint import StaticTask, Workload
from jaxmarl_gp.training.host_rollout import HostRollout
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.trial import count_trial_rows, runs_episode
from jaxmarl_gp.types import Transitions

MAX_REPLAY_STEPS, MAX_REPLAY_SECONDS = 20_000, 30
MAX_ERROR_GROWTH = 1e3  # of a rounding error, in one step of an unstable system
NOISE_MARGIN = 10
COLUMNS = ("obs", "next_obs", "reward", "terminated", "valid")


def find_replay_difference(workload: Workload, records: Iterable[Record]) -> str:
    """The first stored step that the environment no longer reproduces; empty if there is none."""
    replays, step_count, deadline = [], 0, time.monotonic() + MAX_REPLAY_SECONDS
    with jax.enable_x64(True):
        for seed, stored, replay in _iterate_replays(workload, records):
            replays.append((seed, stored, replay(), replay))
            step_count += len(stored.valid)
            if step_count >= MAX_REPLAY_STEPS or time.monotonic() > deadline:
                break
        if not any(compare_rows(stored, replayed) for _, stored, replayed, _ in replays):
            return ""
        # A simulator with unseeded noise differs from itself, and that much proves no edit.
        noise = np.max([_get_errors(first, replay()).max(0) for *_, first, replay in replays], 0)
    for seed, stored, replayed, _ in replays:
        if difference := compare_rows(stored, replayed, noise):
            return f"the environment gives another {difference} of seed {seed}"
    return ""


def compare_rows(stored: Transitions, replayed: Transitions, noise: Any = 0.0) -> str:
    """The first difference too sudden for amplified rounding, and too large for `noise` (5,)."""
    is_float32 = any((v == v.astype(np.float32)).all() for v in (stored.next_obs, stored.reward))
    errors = _get_errors(stored, replayed)
    drift = np.append(0, np.maximum.accumulate(errors[:, 0])[1:])[:, None]
    tolerance = (1e-5 if is_float32 else 1e-9) + MAX_ERROR_GROWTH * drift + NOISE_MARGIN * noise
    for step, column in np.argwhere(errors > tolerance)[:1]:
        return f"{COLUMNS[column]} at step {step} of trial {stored.trial[0]}"
    return ""


def _get_errors(expected: Transitions, actual: Transitions) -> np.ndarray:
    """The relative error (n, 5) of each row in each of `COLUMNS`."""
    errors = []
    for name in COLUMNS:
        first, second = (np.c_[getattr(rows, name)].astype(float) for rows in (expected, actual))
        errors.append(np.nan_to_num(abs(first - second) / (1 + abs(first)), nan=1e100).max(1))
    return np.stack(errors, axis=1)


def _iterate_replays(
    workload: Workload, records: Iterable[Record]
) -> Iterator[tuple[int, Transitions, Callable[[], Transitions]]]:
    """The seed, the stored rows and a function to replay them, for each episode and probe set."""
    task, learner = workload.task, workload.learner
    max_rows = count_trial_rows(learner, task.spec)
    for record in records:
        data: Any = record.transitions
        # The last trials come first, since they reach the states that matter most.
        for trial in np.unique(data.trial[data.trial <= record.trials])[::-1]:
            rows, end = select_rows(data, data.trial == trial), 0
            if runs_episode(learner, task.spec):
                end = min([task.spec.trial_steps, *np.flatnonzero(rows.terminated)[:1] + 1])
            for is_episode, part in (True, slice(end)), (False, slice(end, None)):
                if len((stored := select_rows(rows, part)).valid):
                    padded = pack(stored, task.spec.trial_steps if is_episode else max_rows)
                    replay = functools.partial(_replay, task, record.seed, padded, is_episode)
                    yield record.seed, stored, replay


def _replay(task: StaticTask, seed: int, stored: Transitions, is_episode: bool) -> Transitions:
    arguments, row_count = (task, make_root_key(seed), stored.trial[0]), stored.valid.sum()
    if is_episode:
        backend: Any = HostRollout() if task.is_host else rollout
        rows = backend.replay_trial(*arguments, stored.action, row_count)
    else:
        rows = rollout.run_probes(*arguments, Probes(stored.obs, stored.action, stored.valid))
    return select_rows(jax.device_get(rows), slice(row_count))
