"""The hyperparameters that `CPT` stored with algorithm version 2, in the current layout."""

import re

import numpy as np

from jaxmarl_gp.io.named_arrays import NamedArrays
from jaxmarl_gp.models.dynamics import IGNORED_INPUT_STD

VERSION_2_NAME = re.compile(r"(.*\.estimates\.(?:dynamics|companions))\.(\w+)")
REFITTED = re.compile(r"\.plan\.|\.estimates\.reward\.")  # they serve only the policy


def has_version_2_estimates(arrays: NamedArrays) -> bool:
    return any(map(VERSION_2_NAME.fullmatch, arrays))


def migrate_estimates(arrays: NamedArrays, initial: NamedArrays) -> NamedArrays:
    """A state with the stored dynamics and companions, and otherwise the `initial` arrays.

    The basis has gained products of inputs, which are switched off.
    """
    state = {name: arrays[name] for name in arrays if name in initial and not REFITTED.search(name)}
    for match in filter(None, map(VERSION_2_NAME.fullmatch, arrays)):
        (prefix, field), array = match.groups(), arrays[match[0]]
        stored_count = arrays[f"{prefix}.std"].shape[1]  # the inputs, the basis and the target
        count = initial[f"{prefix}.gp.std"].shape[1] - stored_count
        insertions = {
            "vector": (stored_count // 2, 0),
            "mean": (-1, 0),
            "std": (-1, IGNORED_INPUT_STD),
        }
        if field in insertions:
            index, value = insertions[field]
            array = np.insert(array, np.full(count, index), value, axis=1)
        state[f"{prefix}.gp.{field}"] = array
    return initial | state
