"""The trial loop of one seed: roll out, update, and evaluate.

On concrete values it runs in Python, calls separately compiled stages and grows its buffer. Under
tracing the same code becomes one program, whose buffer keeps the size that it was given.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmarl_gp.buffer import (
    concatenate,
    get_namespace,
    is_finite_row,
    make_empty,
    pack,
    select_rows,
)
from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.protocols import Incremental, Learner, Probing
from jaxmarl_gp.training import rollout
from jaxmarl_gp.training.evaluation import (
    count_violations,
    evaluate_policy,
    get_score_names,
)
from jaxmarl_gp.training.fingerprint import StaticTask
from jaxmarl_gp.training.host_rollout import HostRollout
from jaxmarl_gp.training.prng import PrngStream, derive_key
from jaxmarl_gp.training.update import init_learner, update_learner
from jaxmarl_gp.types import Spec, Status, Transitions

UNLIMITED_STEPS = 2**62


class TrialState(NamedTuple):
    """What one seed carries from trial to trial."""

    learner_state: Any  # after the last successful trial
    data: Transitions  # all transitions, or those of the last trial if it keeps no history
    env_steps: Any
    violations: Any
    status: Any


class TrialRequest(NamedTuple):
    """What is to be done in one trial of one seed."""

    root_key: Any  # (2,)
    trial: Any  # from 1
    update_steps: Any  # from `get_update_steps`
    evaluate: Any  # a trial that exhausts `max_steps` is evaluated regardless
    max_steps: Any = UNLIMITED_STEPS  # a seed that has taken as many is left unchanged


class _Progress(NamedTuple):
    state: TrialState
    episode: Any
    info: Any
    train_return: Any
    running: Any


def specialize_learner(learner: Any, env: Any) -> Learner:
    """The learner that trains on `env`, after validating both."""
    if not isinstance(learner, Learner):
        raise ValueError(f"the learner must be one such as CPT(), got {learner!r}")
    if not isinstance(env, Task):
        raise ValueError(f"the environment must come from jaxmarl_gp.envs, got {env!r}")
    learner = learner.specialize(env.spec)
    for leaf in jax.tree.leaves(learner):
        if not is_traced(leaf) and np.asarray(leaf).dtype.kind not in "biuf":
            raise ValueError(
                f"a learner must be a registered dataclass with numeric leaves, got {leaf!r}"
            )
    return learner


def init_state(task: StaticTask, learner: Learner, root_key: Any, buffer_size: int) -> TrialState:
    """The state before the first trial."""
    data, zero = make_empty(task.spec, buffer_size, task.has_companions), np.int64(0)
    return TrialState(init_learner(task.spec, learner, root_key), data, zero, zero, zero)


def get_update_steps(learner: Learner, spec: Spec, prior_steps: int) -> np.ndarray:
    """The steps at which a trial pauses to update, padded to a fixed length with `trial_steps`."""
    if not isinstance(learner, Incremental) or uses_probes(learner, spec):
        return np.array([spec.trial_steps])
    steps = {step for step in learner.get_update_steps(spec, prior_steps) if step > 0}
    return np.sort([*steps, *[spec.trial_steps] * spec.trial_steps])[: spec.trial_steps]


def uses_probes(learner: Learner, spec: Spec) -> bool:
    return isinstance(learner, Probing) and spec.supports_set_state


def runs_episode(learner: Any, spec: Spec) -> bool:
    return not uses_probes(learner, spec) or learner.runs_episode


def count_trial_rows(learner: Any, spec: Spec) -> int:
    """The maximum number of transitions in a trial, probes included."""
    if not uses_probes(learner, spec):
        return spec.trial_steps
    episode = make_empty(spec, spec.trial_steps) if learner.runs_episode else None

    def select_probes(episode: Transitions | None) -> Any:
        key = jax.random.key(0)
        return learner.select_probes(spec, learner.init(spec, key), episode, key)[1]

    with jax.enable_x64(True):
        probe_count = len(jax.eval_shape(select_probes, episode).valid)
    return learner.runs_episode * spec.trial_steps + probe_count


def advance_seed(
    task: StaticTask, learner: Learner, request: TrialRequest, state: TrialState
) -> tuple[TrialState, dict[str, Any]]:
    """The state after one trial, and the trial's row of results. Needs float64.

    A seed that fails keeps its previous learner state, and the transitions that it collected.
    """
    spec, (root_key, trial, *_) = task.spec, request
    traced = is_traced((learner, request, state))
    xp, while_loop = (jax.numpy, jax.lax.while_loop) if traced else (np, _loop_in_python)
    active = (state.status == Status.OK) & (state.env_steps < request.max_steps)
    info = None
    if traced:
        arguments = state.learner_state, state.data, root_key, (trial, state.env_steps)
        shapes = jax.eval_shape(lambda *rest: update_learner(spec, *rest), learner, *arguments)[1]
        info = {name: xp.zeros((), shape.dtype) for name, shape in shapes.items()}

    with HostRollout() as host:
        backend = host if task.is_host else rollout
        episode = None
        if runs_episode(learner, spec):
            episode = backend.start_trial(task, learner, state.learner_state, root_key, trial)
        progress = while_loop(
            lambda progress: progress.running,
            lambda progress: _run_segment(task, backend, learner, request, progress),
            _Progress(state, episode, info, np.float64(0 if episode else np.nan), active),
        )

    def evaluate(_: Any) -> tuple[Any, dict[str, Any]]:
        arguments = new.learner_state, root_key, trial, task.env.eval_episodes
        return np.False_, _fetch(evaluate_policy(task, learner, *arguments))

    new = progress.state
    due = request.evaluate | (new.env_steps >= request.max_steps)
    due &= active & (new.status == Status.OK)
    # A loop of at most one pass: unlike a cond, vmap skips it when no seed of the batch is due.
    unscored = dict.fromkeys(get_score_names(spec), np.float64(np.nan))
    _, scores = while_loop(lambda loop: loop[0], evaluate, (due, unscored))
    status = xp.where(due & xp.isnan(scores["eval_return"]), Status.NON_FINITE_DATA, new.status)
    failed = status != Status.OK
    if traced:
        kept = jax.tree.map(lambda *old_new: xp.where(failed, *old_new), state[0], new[0])
    else:
        kept = state.learner_state if failed else new.learner_state
    row = {
        **(progress.info or {}),
        **scores,
        "solved": xp.where(failed, 0.0, scores["solved"]),
        "train_return": xp.where(failed, np.nan, progress.train_return),
        "env_steps": new.env_steps,
        "status": status,
    }
    if spec.has_state_limits:
        row["violations"] = new.violations
    return new._replace(learner_state=kept, status=status), row


def _run_segment(
    task: StaticTask, backend: Any, learner: Any, request: TrialRequest, progress: _Progress
) -> _Progress:
    """Collect transitions up to the next update step or the end of the trial, and update."""
    spec, (root_key, trial, update_steps, _, max_steps) = task.spec, request
    (learner_state, data, env_steps, violations, _), episode, info, train_return, _ = progress
    xp, rows, running = get_namespace(env_steps), None, np.False_
    if episode:
        step = _fetch(episode.step)
        end = xp.minimum(spec.trial_steps, step + max_steps - env_steps)
        stop = xp.minimum(xp.where(update_steps > step, update_steps, end).min(), end)
        episode, rows = backend.advance_episode(
            task, learner, learner_state, root_key, trial, episode, stop, np.True_
        )
        rows = select_rows(_fetch(rows), slice(spec.trial_steps))
        running = _fetch(episode.running) & (stop < end)
        train_return += rows.reward.sum(where=rows.valid)
    if uses_probes(learner, spec):
        budget = max_steps - env_steps - (rows.valid.sum() if rows else 0)
        learner_state, probed = _probe(task, learner, learner_state, request, rows, budget)
        rows = concatenate(rows, _fetch(probed))
    assert rows is not None
    env_steps = env_steps + rows.valid.sum()
    violations = violations + count_violations(spec, rows)
    size = len(data.valid) if xp is not np else None if learner.keeps_history else len(rows.valid)
    if not learner.keeps_history:
        data = dataclasses.replace(data, valid=data.valid & (data.trial == trial))
    data = pack(concatenate(data, rows), size)
    finite = is_finite_row(rows).all()
    if xp is not np or finite:
        given = data if learner.keeps_history else pack(rows, size)
        learner_state, info = update_learner(
            spec, learner, learner_state, given, root_key, (trial, env_steps)
        )
        info = _fetch(info)
    status = xp.where(finite, info["status"] if info else 0, Status.NON_FINITE_DATA).astype(int)
    state = TrialState(learner_state, data, env_steps, violations, status)
    return _Progress(state, episode, info, train_return, running & (status == Status.OK))


@functools.partial(jax.jit, static_argnums=0)
def _probe(
    task: StaticTask, learner: Any, state: Any, request: TrialRequest, episode: Any, budget: Any
) -> tuple[Any, Transitions]:
    key = derive_key(request.root_key, PrngStream.PROBES, request.trial)
    state, probes = learner.select_probes(task.spec, state, episode, key)
    probes = probes._replace(valid=probes.valid & (probes.valid.cumsum() <= budget))
    return state, rollout.run_probes(task, request.root_key, request.trial, probes)


def _fetch(tree: Any) -> Any:
    """Concrete arrays in NumPy, where bookkeeping needs no compile. Tracers are unchanged."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def _loop_in_python(condition: Callable[[Any], Any], body: Callable[[Any], Any], value: Any) -> Any:
    while condition(value):
        value = body(value)
    return value
