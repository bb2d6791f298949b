"""Actions as features: scaled to [−1, 1] if continuous, and one-hot if discrete."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.types import Spec


def get_choice_counts(spec: Spec) -> list[int]:
    """The number of values of each dimension of a discrete action."""
    return [int(b - a) + 1 for a, b in zip(spec.action_low, spec.action_high, strict=True)]


def get_action_feature_count(spec: Spec) -> int:
    return sum(get_choice_counts(spec)) if spec.discrete else spec.action_dim


def encode_action(spec: Spec, action: Array) -> Array:
    """Features (..., a) of actions (..., action_dim)."""
    low, high = np.array(spec.action_low), np.array(spec.action_high)
    if not spec.discrete:
        return (2 * action - low - high) / np.where(high > low, high - low, 1.0)
    index = jnp.round(action - low).astype(int)
    parts = [jax.nn.one_hot(index[..., i], n) for i, n in enumerate(get_choice_counts(spec))]
    return jnp.concatenate(parts, -1)


def decode_action(spec: Spec, features: Array) -> Array:
    """The actions (..., action_dim) of features (..., a). Continuous ones are not clipped."""
    low, high = np.array(spec.action_low), np.array(spec.action_high)
    if not spec.discrete:
        return (features * (high - low) + low + high) / 2
    parts = jnp.split(features, np.cumsum(get_choice_counts(spec))[:-1], -1)
    return low + jnp.stack([part.argmax(-1) for part in parts], -1)


def enumerate_actions(spec: Spec) -> Array:
    """The features (k, a) of every discrete action."""
    choices = np.array(list(itertools.product(*map(range, get_choice_counts(spec)))))
    return encode_action(spec, jnp.asarray(choices + np.array(spec.action_low)))
