"""Compile a learner's updates ahead of need, by running them on synthetic transitions."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmarl_gp.buffer import get_capacity, make_empty, pack
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.fingerprint import observes_companions, to_arrays
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.resources import validate_update_memory
from jaxmarl_gp.training.update import update_learner
from jaxmarl_gp.types import Spec, Transitions


def precompile_updates(
    learner: Learner, spec: Spec, state: Any, min_rows: int, max_rows: int
) -> Iterator[Any]:
    """Update at each buffer size for these row counts, and yield the states. Needs a scope."""
    validate_update_memory(learner, spec, get_capacity(max_rows))
    row_count = min_rows
    while row_count <= max_rows:
        size = get_capacity(row_count)
        data = pack(_make_synthetic_data(learner, spec, min(size, max_rows)), size)
        counts, costs = (np.int64(1), np.int64(size)), -data.reward
        # A learner may choose its planner by the reward: constant, saturating or quadratic.
        rewards: Any = 0 * costs, np.exp(-10 * costs / costs[data.valid].mean()), -costs
        for reward in rewards:
            arguments = dataclasses.replace(data, reward=reward), make_root_key(0), counts
            yield update_learner(spec, to_arrays(learner), state, *arguments)[0]
        row_count = size + 1


def _make_synthetic_data(learner: Learner, spec: Spec, row_count: int) -> Transitions:
    """Random actions in a stable nonlinear system whose dimensions all affect the reward."""
    rng = np.random.default_rng(0)
    data = make_empty(spec, row_count, observes_companions(learner, spec))
    action = rng.uniform(spec.action_low, spec.action_high, data.action.shape)
    action = action.round() if spec.discrete else action
    weights = rng.normal(size=(spec.state_dim + spec.action_dim, spec.state_dim))
    states = np.zeros((row_count + 1, spec.state_dim))
    for step in range(row_count):
        states[step + 1] = 0.8 * states[step] + 0.3 * np.sin(
            np.r_[states[step], action[step]] @ weights
        )
    columns: dict[str, Any] = {"obs": states[:-1], "action": action, "next_obs": states[1:]}
    columns |= {"reward": -(states[1:] ** 2).sum(1), "valid": ~data.valid}
    columns["trial"] = 1 + np.arange(row_count) // spec.trial_steps
    return dataclasses.replace(data, **columns)
