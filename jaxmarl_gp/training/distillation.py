"""Distilling a planner into a policy GP by DAgger (Ross, Gordon and Bagnell, 2011) on the model."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxmarl_gp.action_encoding import encode_action
from jaxmarl_gp.gp.threads import limit_blas_threads
from jaxmarl_gp.learners.distilled_policy import (
    DistilledPolicy,
    InputFilter,
    InputLayout,
    Observer,
    get_action_range,
)
from jaxmarl_gp.learners.disturbance import GAIN_THRESHOLD, MAX_GAIN, MIN_GAIN
from jaxmarl_gp.models.identification.series import select_evenly
from jaxmarl_gp.planning.policy_gp import fit_policy_gp
from jaxmarl_gp.training.closed_loop import (
    EPISODE_COUNT,
    BatchController,
    ClosedLoop,
    Episodes,
    Scenarios,
    make_batch_controller,
)
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.types import validate_integer

ROUNDS = 4
POLICY_CENTERS, OBSERVER_CENTERS = 128, 32
POLICY_ITERATIONS, OBSERVER_ITERATIONS = 15, 5
MAX_SAMPLES = 8192
ACTION_NOISE = 0.1  # the largest, in half ranges; it shows the planner's corrections
DISTURBANCE_SCALES = (0.0, 0.2, 0.6, 1.5)  # relative to the typical logged change
SETPOINT_STEPS = 20


@dataclasses.dataclass(frozen=True)
class Distillation:
    """A distilled policy, and its closed loop on the model from the logged starts and set-points.

    Attributes:
        policy: The result.
        original_cost: Minus the mean return of the run's own policy.
        distilled_cost: The same for `policy`, with the same noise.
        original_violations: The episodes, of 16, in which the run's policy crosses a state limit.
        distilled_violations: The same for `policy`.
    """

    policy: DistilledPolicy
    original_cost: float
    distilled_cost: float
    original_violations: int
    distilled_violations: int

    def format_summary(self) -> str:
        change = (self.distilled_cost - self.original_cost) / max(abs(self.original_cost), 1e-300)
        summary = (
            f"Cost on the model: {self.original_cost:.4g} for the original controller and "
            f"{self.distilled_cost:.4g} for the distilled one ({change:+.1%})."
        )
        if self.policy.layout.spec.has_state_limits:
            summary += (
                f"\nEpisodes that cross a state limit, of {EPISODE_COUNT}: "
                f"{self.original_violations} and {self.distilled_violations}."
            )
        return summary


class _Labeled(NamedTuple):
    episodes: Episodes
    previous_action: np.ndarray  # (t, b, action_dim)
    labels: np.ndarray  # (t, b, action_dim) the planner's actions


def distill_policy(run: Run, seed: int = 0, rounds: int = ROUNDS) -> Distillation:
    """Fit a policy GP to the planner's actions in the states that the GP itself reaches.

    Args:
        run: A run with a `CPT` learner.
        seed: The seed's number.
        rounds: How often to simulate 16 episodes and fit again. The best fit is returned.
    """
    rounds, loop = validate_integer("rounds", rounds), ClosedLoop(run, seed)
    spec, rng, lags = loop.spec, np.random.default_rng(0), int(loop.model.history_length)
    uses_previous_action = bool(spec.max_action_change or loop.objective.action_change_weight)
    layout = InputLayout(spec, lags, max(lags, uses_previous_action), bool(spec.exogenous))
    windows = np.resize(select_evenly(loop.scenarios.obs.shape[1], EPISODE_COUNT), EPISODE_COUNT)
    logged = loop.scenarios.select(windows)
    validation = _sample_scenarios(loop, rng), _sample_disturbances(loop, rng)

    def evaluate(
        controller: BatchController, scenarios: Scenarios, offsets: np.ndarray | float, seed: int
    ) -> tuple[float, int]:
        episodes = loop.simulate(controller, scenarios, np.random.default_rng(seed), 0.0, offsets)
        cost = (episodes.cost * episodes.survival).sum(0).mean()
        return float(np.nan_to_num(cost, nan=np.inf)), loop.count_crossings(episodes)

    def score(policy: DistilledPolicy) -> tuple[int, float]:
        cost, violations = evaluate(make_distilled_controller(policy), logged, 0.0, 1)
        return violations, cost + evaluate(make_distilled_controller(policy), *validation, 1)[0]

    batches: list[_Labeled] = []
    policies: list[DistilledPolicy] = []
    with limit_blas_threads():  # the matrices are too small for threads
        for _ in range(rounds):
            batches.append(_collect_labels(loop, policies[-1] if policies else None, rng))
            policies.append(_fit_policy(loop, layout, batches))
    best = min(policies, key=score)
    controllers = make_batch_controller(loop.policy), make_distilled_controller(best)
    costs, violations = zip(*(evaluate(c, logged, 0.0, 2) for c in controllers), strict=True)
    return Distillation(best, *costs, *violations)


def make_distilled_controller(policy: DistilledPolicy) -> BatchController:
    """The distilled policy for one batch of episodes."""
    history = InputFilter(policy.layout, policy.observer)
    return lambda obs, previous: policy.compute_action(history.update(obs, previous), previous)


def _sample_scenarios(loop: ClosedLoop, rng: np.random.Generator) -> Scenarios:
    """Logged windows. Half start at any logged state, and half get other set-points."""
    spec, data = loop.spec, loop.data
    scenarios = loop.scenarios.select(rng.integers(loop.scenarios.obs.shape[1], size=EPISODE_COUNT))
    obs, outputs = scenarios.obs, np.setdiff1d(range(spec.state_dim), spec.exogenous)
    moved = np.flatnonzero(rng.random(EPISODE_COUNT) < 0.5)
    obs[0, moved[:, None], outputs] = rng.choice(data.obs, len(moved))[:, outputs]
    changed = np.flatnonzero(rng.random(EPISODE_COUNT) < 0.5)
    intervals, reward = np.arange(len(obs)) // SETPOINT_STEPS, loop.objective.reward
    pairs = zip(getattr(reward, "outputs", ()), getattr(reward, "setpoints", ()), strict=True)
    for output, setpoint in pairs:
        low, high = np.quantile(data.obs[:, [output, setpoint]], [0.02, 0.98], axis=0)
        values = rng.uniform(low.min(), high.max(), (intervals[-1] + 1, len(changed)))
        obs[:, changed, setpoint] = values[intervals]
    return scenarios


def _sample_disturbances(loop: ClosedLoop, rng: np.random.Generator) -> np.ndarray:
    """Constant loads (b, state_dim). The planner estimates them only if there are set-points."""
    scales = np.resize(DISTURBANCE_SCALES, (EPISODE_COUNT, 1)) * bool(loop.spec.exogenous)
    return scales * loop.increment_std * rng.standard_normal((EPISODE_COUNT, loop.spec.state_dim))


def _collect_labels(
    loop: ClosedLoop, student: DistilledPolicy | None, rng: np.random.Generator
) -> _Labeled:
    """Episodes under the student, or else the planner, with the planner's action at each step."""
    spec, steps = loop.spec, []
    teacher = make_batch_controller(loop.policy)
    actor = student and make_distilled_controller(student)
    radius = np.subtract(spec.action_high, spec.action_low) / 2 * (not spec.discrete)
    noise_std = ACTION_NOISE * radius * rng.random((EPISODE_COUNT, 1)) ** 3

    def select_actions(obs: np.ndarray, previous: np.ndarray) -> np.ndarray:
        steps.append((previous, label := teacher(obs, previous)))
        action = actor(obs, previous) if actor else label
        action = action + noise_std * rng.standard_normal(action.shape)
        return np.clip(action, *get_action_range(spec, previous))

    scenarios, disturbances = _sample_scenarios(loop, rng), _sample_disturbances(loop, rng)
    episodes = loop.simulate(select_actions, scenarios, rng, 0.0, disturbances)
    return _Labeled(episodes, *np.stack(steps, axis=1))


def _fit_policy(loop: ClosedLoop, layout: InputLayout, batches: list[_Labeled]) -> DistilledPolicy:
    episodes, previous, labels = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *batches)
    # Episodes that diverge far from the data would dominate the scaling of the inputs.
    low, high = np.quantile(loop.data.obs, [0, 1], axis=0)
    is_near = np.abs(episodes.obs - (low + high) / 2) <= 2 * (high - low)
    is_near = is_near[..., layout.outputs[loop.is_relevant[layout.outputs]]].all(-1)
    is_valid = np.logical_and.accumulate(is_near & np.isfinite(labels + episodes.action).all(-1))
    indices = np.argwhere(is_valid & (episodes.survival > 0.05))
    rows = tuple(np.random.default_rng(0).permutation(indices)[:MAX_SAMPLES].T)

    def compute_inputs(observer: Observer | None) -> np.ndarray:
        history = InputFilter(layout, observer)
        return np.stack(list(map(history.update, episodes.obs, previous)))[rows]

    observer = None
    if layout.has_disturbance:
        samples = Episodes(*(field[rows] for field in episodes))
        observer = _fit_observer(loop, layout, compute_inputs(None), samples)
    labels, (low, high) = labels[rows], get_action_range(loop.spec, previous[rows])
    with loop.policy.scope():
        targets = np.asarray(encode_action(loop.spec, labels))
    if loop.spec.discrete:
        saturation = 2 * targets - 1
    else:
        margin = 1e-3 * (high - low)
        saturation = 1.0 * (labels >= high - margin) - (labels <= low + margin)
    inputs, is_used = compute_inputs(observer), layout.expand_mask(loop.is_relevant)
    gp = fit_policy_gp(inputs, targets, is_used, POLICY_CENTERS, POLICY_ITERATIONS, saturation)
    return DistilledPolicy(layout, gp, observer)


def _fit_observer(
    loop: ClosedLoop, layout: InputLayout, inputs: np.ndarray, samples: Episodes
) -> Observer:
    """A small copy of the model's mean, so that the export needs none of the model's kernels."""
    is_used = np.ones(loop.spec.state_dim, bool)
    is_used[list(getattr(loop.objective.reward, "setpoints", ()))] = False
    is_used = np.append(layout.expand_mask(is_used, False), np.ones(loop.spec.action_dim, bool))
    changes = loop.subtract(samples.mean_next_obs, samples.obs)[:, layout.outputs]
    inputs, scale = np.hstack([inputs, samples.action]), changes.std(0) + 1e-100
    gp = fit_policy_gp(inputs, changes / scale, is_used, OBSERVER_CENTERS, OBSERVER_ITERATIONS)
    gp = gp._replace(
        bias=scale * gp.bias, linear=scale[:, None] * gp.linear, weights=scale[:, None] * gp.weights
    )
    variance = np.median(samples.epistemic_std**2 + samples.noise_std**2, axis=0)[layout.outputs]
    return Observer(gp, GAIN_THRESHOLD * variance + 1e-300, MIN_GAIN, MAX_GAIN)
