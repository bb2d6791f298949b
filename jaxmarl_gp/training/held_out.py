"""The one-step error and calibration of a model on rows that it was not fitted to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmarl_gp.types import Spec, Transitions

HELD_OUT_PERIOD = 5  # one part in so many is held out


def select_held_out(data: Transitions) -> np.ndarray:
    """A mask (n,) of whole episodes, or else of the last rows, because adjacent rows are alike."""
    mask = np.asarray(data.trial % HELD_OUT_PERIOD == 0)
    if 0.5 <= HELD_OUT_PERIOD * mask.mean() <= 2:
        return mask
    return np.arange(len(mask)) >= len(mask) * (HELD_OUT_PERIOD - 1) // HELD_OUT_PERIOD


def evaluate_one_step(
    model: Any, spec: Spec, test: Transitions, names: Sequence[str]
) -> pd.DataFrame:
    """A row for each state column that is not exogenous.

    Columns:
        rmse: In the column's own units.
        relative_error: The RMSE over that of always predicting the mean change.
        covered: The fraction of transitions inside the 95% interval.
    """
    if hasattr(model, "predict_transitions"):
        mean, variance = model.predict_transitions(test)
    else:
        mean, variance = model.predict(test.obs, test.action)
    error, change = differences = np.stack([test.next_obs - mean, test.next_obs - test.obs])
    angles = list(spec.angles)
    differences[..., angles] = np.angle(np.exp(1j * differences[..., angles]))
    rmse, change_std = np.sqrt(np.mean(error**2, axis=0)), change.std(axis=0)
    columns = {
        "rmse": rmse,
        "relative_error": rmse / np.where(change_std > 0, change_std, np.nan),
        "covered": np.mean(error**2 <= 1.96**2 * variance, axis=0),
    }
    return pd.DataFrame(columns, index=names).iloc[np.setdiff1d(range(len(names)), spec.exogenous)]
