"""Exploration noise, and the schedule of updates within a trial."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.action_encoding import encode_action, get_action_feature_count
from jaxmarl_gp.types import Spec, StepContext

MIN_UPDATE_INTERVAL, MAX_UPDATE_INTERVAL = 12, 200  # steps
INITIAL_AMPLITUDE, AMPLITUDE_GROWTH = 0.1, 1.8  # of random actions in an episode, per step
SAFE_AMPLITUDE = 0.1  # of random actions on a system with limits, before there is a model
DISCRETE_JITTER_FACTOR = 6.0  # one-hot features differ by 1, so small noise changes no action
ROWS_PER_DOUBLING = 12  # of the trust region


class Exploration(NamedTuple):
    """For one step, as action features (a,)."""

    random_action: Array  # the action without a plan
    noise: Array  # on a planned action
    low: Array  # the bounds of both
    high: Array


def sample_exploration(
    spec: Spec,
    context: StepContext,
    key: Array,
    explore: Any,
    row_count: Array,
    boldness: float,
    jitter: float,
    must_survive: Array | bool,
) -> Exploration:
    """With state limits or a baseline action, exploration stays in a trust region."""
    ones, baseline = jnp.ones(get_action_feature_count(spec)), context.baseline_action
    if explore is False:
        return Exploration(ones, 0 * ones, -ones, ones)
    noise = sample_pink_noise(key, context.step, spec.trial_steps, len(ones))
    if not spec.discrete and (spec.has_state_limits or baseline is not None):
        center = encode_action(
            spec, jnp.asarray(spec.neutral_action) if baseline is None else baseline
        )
        radius = jnp.where(explore, get_trust_radius(row_count), 2.0)
        low, high = (jnp.clip(center + sign * radius, -1, 1) for sign in (-1, 1))
        random_action = center + sample_doublet(key, context.step, len(ones))
        return Exploration(random_action, explore * jitter * noise, low, high)
    jittered = jitter * (DISCRETE_JITTER_FACTOR if spec.discrete else 1.0) * noise
    if baseline is None:
        random_action = ramp_amplitude(context.step, boldness) * noise
    else:
        random_action = encode_action(spec, baseline) + jittered
    gain = jnp.where(must_survive, get_survival_gain(context.step), 1.0)
    return Exploration(random_action, explore * gain * jittered, -ones, ones)


def sample_pink_noise(key: Array, step: Array, trial_steps: int, size: int) -> Array:
    """Standard normal noise (size,) at a step: equal parts held for 1, 2, 4, ... steps.

    Correlation in time excites slow systems as well as fast ones.
    """
    durations = 2 ** jnp.arange(max(1, (trial_steps // 6).bit_length()))

    def sample(duration: Array) -> Array:
        index = duration * (1 + 2 * (step // duration))
        return jax.random.normal(jax.random.fold_in(key, index), (size,))

    return jax.vmap(sample)(durations).sum(0) / len(durations) ** 0.5


def ramp_amplitude(step: Array, maximum: Array | float) -> Array:
    """The amplitude of random actions grows with each step that an episode survives."""
    return jnp.minimum(INITIAL_AMPLITUDE * AMPLITUDE_GROWTH ** jnp.minimum(step, 20), maximum)


def get_survival_gain(step: Array) -> Array:
    """A factor on the noise that grows as an episode survives, since rest teaches little."""
    return jnp.minimum(1 + step / (2 * MIN_UPDATE_INTERVAL), 8.0)


def sample_doublet(key: Array, step: Array, size: int) -> Array:
    """Small actions (size,) that sum to zero every four steps, so integrators do not drift."""
    pulses = jax.random.uniform(jax.random.fold_in(key, step // 4), (2, size), minval=-1, maxval=1)
    pulses = jnp.sign(pulses) * (0.5 + 0.5 * jnp.abs(pulses))
    return SAFE_AMPLITUDE * pulses[step % 2] * jnp.where(step % 4 < 2, 1, -1)


def get_trust_radius(row_count: Array) -> Array:
    """How far, in half ranges, safe exploration may depart from the baseline action."""
    return SAFE_AMPLITUDE * 2 ** jnp.minimum(row_count / ROWS_PER_DOUBLING, 5.0)


def schedule_updates(spec: Spec, prior_steps: int, growth: float) -> tuple[int, ...]:
    """The steps of a trial at which the data has grown by the fraction `growth`."""
    steps = [0]
    while True:
        interval = int(growth * (prior_steps + steps[-1]))
        interval = min(max(interval, MIN_UPDATE_INTERVAL), MAX_UPDATE_INTERVAL)
        if steps[-1] + 1.5 * interval > spec.trial_steps:  # the trial's own update is near
            return tuple(steps[1:])
        steps.append(steps[-1] + interval)
