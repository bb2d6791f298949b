"""Random keys come from (seed, trial) alone, so a seed's draws ignore its batch and any resume."""

import enum
from typing import Any

import jax
import numpy as np
from jax import Array


class PrngStream(enum.IntEnum):
    """What a key is for. The numbers determine every result, so they never change."""

    INIT = 0
    ENVIRONMENT = 1
    EXPLORE = 2
    PROBES = 3
    UPDATE = 4
    EVALUATION = 5


def make_root_key(seed: int) -> np.ndarray:
    """The data (2,) of `jax.random.key(seed)`, computed without a compile."""
    return np.array(divmod(seed, 2**32), np.uint32)


@jax.jit
def derive_key(root_key: Any, stream: Any, index: Any = 0) -> Array:
    """The key of one stream of one seed. `index` is usually the trial, from 1."""
    key = jax.random.wrap_key_data(root_key, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, stream), index)


def derive_reset_seed(seed: int, trial: int) -> int:
    """A host simulator's seed for a trial, far above those of evaluation, which count from 0."""
    return 2**30 + int(np.random.SeedSequence([seed, trial]).generate_state(1)[0]) % 2**30
