"""Stored values of a reward function, which identify it by its behavior instead of its code."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.io.named_arrays import NamedArrays
from jaxmarl_gp.objective import RewardFunction
from jaxmarl_gp.types import Transitions

SAMPLE_COUNT = 32  # of visited transitions, and again of perturbed ones
PREFIX, INPUTS = "reward_samples", ("obs", "action", "next_obs")
RELATIVE_TOLERANCE = 1e-6  # above the rounding differences between devices


def sample_reward(reward: RewardFunction | None, data: Transitions | None) -> NamedArrays:
    """Inputs and values of `reward` at visited transitions, and at distances of 0.01 to 100."""
    if reward is None or data is None or not len(data.valid):
        return {}
    rng = np.random.default_rng(0)
    rows = np.tile(np.linspace(0, len(data.valid) - 1, SAMPLE_COUNT).astype(int), 2)
    scales = np.append(np.zeros(SAMPLE_COUNT), np.geomspace(0.01, 100, SAMPLE_COUNT))[:, None]
    obs, action, next_obs = (np.asarray(getattr(data, name))[rows] for name in INPUTS)
    offset = scales * rng.normal(size=obs.shape)
    inputs = obs + offset, action, next_obs + offset
    # No exception in the user's function may prevent saving the data.
    with contextlib.suppress(Exception):
        columns = zip((*INPUTS, "value"), (*inputs, _evaluate(reward, inputs)), strict=True)
        return {f"{PREFIX}.{name}": column for name, column in columns}
    return {}


def find_reward_difference(reward: RewardFunction | None, arrays: NamedArrays) -> str:
    """A description of how `reward` differs from the stored samples; empty if it does not."""
    if reward is None or (stored := arrays.get(f"{PREFIX}.value")) is None:
        return ""
    given = _evaluate(reward, [arrays[f"{PREFIX}.{name}"] for name in INPUTS])
    scale = np.abs(stored[:SAMPLE_COUNT]).max(where=np.isfinite(stored[:SAMPLE_COUNT]), initial=0)
    same = np.isclose(given, stored, RELATIVE_TOLERANCE, 1e-9 * scale, equal_nan=True)
    if same.all():
        return ""
    row = same.argmin()
    return f"a value of learner.reward was {stored[row]:.7g}, not {given[row]:.7g}"


def _evaluate(reward: RewardFunction, inputs: Any) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(jax.vmap(reward)(*map(jax.numpy.asarray, inputs)), float).reshape(-1)
