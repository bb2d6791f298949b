"""Spaces of Gymnasium, gymnax and JaxMARL as flat vectors. All three use the same class names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmarl_gp.types import Spec

MAX_OBSERVATION_SIZE = 256  # per agent; beyond that a GP needs too many trials

# The fields of `Spec` that no space determines, so that every adapter takes them as keywords
SPEC_OPTIONS = (
    *("angles", "trial_steps", "exogenous"),
    *("state_low", "state_high", "max_action_change"),
)


class ArraySpace(NamedTuple):
    """The shape and type of one array, with flattened inclusive bounds."""

    shape: tuple[int, ...]
    dtype: Any
    low: np.ndarray
    high: np.ndarray

    @property
    def discrete(self) -> bool:
        return not np.issubdtype(self.dtype, np.floating)


def read_space(space: Any) -> ArraySpace:
    class_names = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in class_names:
        low, high = space.low, space.high
    elif "MultiBinary" in class_names:
        low, high = 0, 1
    elif class_names & {"Discrete", "MultiDiscrete"}:
        counts = next(
            getattr(space, n) for n in ("n", "nvec", "num_categories") if hasattr(space, n)
        )
        low = getattr(space, "start", 0)
        high = low + np.asarray(counts) - 1
    else:
        raise ValueError(
            f"{type(space).__name__} spaces are not supported here: convert this one to a Box, "
            "Discrete, MultiDiscrete or MultiBinary"
        )
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    low, high = (np.broadcast_to(np.asarray(bound, float), shape).ravel() for bound in (low, high))
    return ArraySpace(shape, space.dtype, low, high)


def select_leaves(space: Any, value: Any = None) -> list[Any]:
    """The arrays of a nested `value` in the order of its space; without a value, their spaces.

    The space determines the order, since a dictionary's own may differ between steps.
    """
    children = getattr(space, "spaces", None)
    if children is None or type(space).__name__ == "OneOf":
        return [space if value is None else value]
    keys = children if isinstance(children, Mapping) else range(len(children))
    return [
        leaf
        for key in keys
        for leaf in select_leaves(children[key], None if value is None else value[key])
    ]


def infer_spec_fields(
    observation_spaces: Sequence[Any], action_spaces: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of a `Spec` for agents with these spaces, concatenated in order, and `options`."""
    if unknown := options.keys() - SPEC_OPTIONS:
        raise ValueError(f"unknown option {min(unknown)!r}: choose from {', '.join(SPEC_OPTIONS)}")
    observations = []
    for agent_space in observation_spaces:
        leaves = [read_space(leaf) for leaf in select_leaves(agent_space)]
        shapes = [leaf.shape for leaf in leaves]
        if max(map(len, shapes)) > 2 or sum(map(math.prod, shapes)) > MAX_OBSERVATION_SIZE:
            raise ValueError(
                f"observations of shape {', '.join(map(str, shapes))} are images or too large: "
                f"give a vector of at most {MAX_OBSERVATION_SIZE} values"
            )
        observations += leaves
    actions = [read_space(space) for space in action_spaces]
    if len({space.discrete for space in actions}) > 1:
        raise ValueError("the agents' actions must be all discrete or all continuous")
    low, high = np.hstack([s.low for s in observations]), np.hstack([s.high for s in observations])
    tabular = all(s.discrete for s in observations) and low.min() >= 0 and high.max() < 2**31
    return {
        "state_dim": len(low),
        "action_low": np.hstack([space.low for space in actions]),
        "action_high": np.hstack([space.high for space in actions]),
        "discrete": actions[0].discrete,
        "seats": [len(space.low) for space in actions] if len(actions) > 1 else (),
        "state_sizes": high + 1 if tabular else (),
        **options,
    }


def split_action(spec: Spec, spaces: Sequence[ArraySpace], joint_action: Any) -> list[Any]:
    """Each agent's part of a joint action (NumPy or JAX), within its bounds and in its shape."""
    clipped = joint_action.clip(np.array(spec.action_low), np.array(spec.action_high))
    parts = [
        (clipped[spec.get_action_slice(i)].reshape(s.shape), s.dtype) for i, s in enumerate(spaces)
    ]
    return [part.round().astype(dtype) if spec.discrete else part for part, dtype in parts]
