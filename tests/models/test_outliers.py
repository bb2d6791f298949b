import dataclasses

import jax
import numpy as np
import pytest

from jaxmarl_gp.models.outliers import mask_outliers
from tests.transitions import GUIDE_SPEC, build_transitions, simulate_first_order

pytestmark = pytest.mark.usefixtures("x64")
SPEC, ROW_COUNT = dataclasses.replace(GUIDE_SPEC, state_dim=2, exogenous=1), 100
STEPS = np.arange(ROW_COUNT + 1)
NOISE = 1e-3 * np.random.default_rng(0).normal(size=ROW_COUNT + 1)
OUTPUT = simulate_first_order(ROW_COUNT + 1).obs[:, 0]
jitted_mask_outliers = jax.jit(mask_outliers, static_argnums=0)


def find_masked_rows(output=OUTPUT, setpoint=1.0, reward=OUTPUT):
    obs = np.column_stack(np.broadcast_arrays(output, setpoint))
    data = build_transitions(obs[:-1], 0 * STEPS[1:], reward[:-1], obs[1:])
    return np.flatnonzero(~np.array(jitted_mask_outliers(SPEC, data).valid)).tolist()


@pytest.mark.parametrize("value", [65535, -9999, 1e200])
def test_glitch_masks_exactly_the_rows_that_hold_it(value):
    corrupt = np.where(STEPS == 40, value, OUTPUT)
    assert find_masked_rows(output=corrupt) == [39, 40]
    assert find_masked_rows(setpoint=corrupt) == [39, 40]
    assert find_masked_rows(reward=corrupt) == [40]


def test_spike_within_the_range_of_the_signal_is_masked():
    assert find_masked_rows(output=np.sin(STEPS / 20) - (STEPS == 40)) == [39, 40]


@pytest.mark.parametrize(
    "signals",
    [
        {},
        {"output": 100 * 0.5**STEPS + NOISE},
        {"output": NOISE + (STEPS > 50)},
        {"reward": 100.0 * (STEPS == 40)},
        {"reward": np.exp(-((STEPS - 40.0) ** 2) * 5)},
        {"setpoint": 1000.0 * (STEPS > 97)},
        {"setpoint": 1000.0 * (STEPS > 50) + STEPS // 10},
    ],
    ids=["random", "transient", "step", "sparse", "bell", "last-setpoint", "setpoint-jumps"],
)
def test_legitimate_signals_are_not_masked(signals):
    assert find_masked_rows(**signals) == []
