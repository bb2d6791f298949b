"""A model and a policy from logs alone, with a measure of how far to trust them."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmarl_gp.buffer import get_capacity, is_finite_row, pack, select_rows
from jaxmarl_gp.io.atomic_write import escape_controls, open_atomic, write_csv
from jaxmarl_gp.io.log_reader import Log, read_log, validate_actions
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.io.run_directory import RunDirectory
from jaxmarl_gp.io.table_reader import Source
from jaxmarl_gp.learners.cpt import CPT
from jaxmarl_gp.learners.identification import Identification
from jaxmarl_gp.learners.team import Team
from jaxmarl_gp.models.outliers import mask_outliers
from jaxmarl_gp.objective import RewardFunction, TrackingReward, validate_reward
from jaxmarl_gp.protocols import Learner, ModelBased
from jaxmarl_gp.training import resources
from jaxmarl_gp.training.deployment import check_deployment
from jaxmarl_gp.training.fingerprint import observes_companions
from jaxmarl_gp.training.free_run import evaluate_free_run
from jaxmarl_gp.training.held_out import evaluate_one_step, select_held_out
from jaxmarl_gp.training.record_update import update_record
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.types import Spec, Status, Transitions, validate_integer

CAUTION = 0.5  # no later trial will correct a policy that trusts the model where it has no data
MIN_VALIDATION_ROWS = 10
LEGEND = (
    "relative_error: 0 is exact, and 1 is no better than always predicting the mean change.",
    "covered: the fraction inside the 95% interval. Far below 0.95, the model is overconfident.",
)


def fit(
    source: Source | Sequence[Source] | Transitions,
    *,
    learner: Learner | None = None,
    spec: Spec | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    validate: bool = True,
    **options: Any,
) -> Run:
    """Learn from logs. The run has one seed, whose policy and model come from every transition.

    If the log cannot support the policy, the run keeps it, with the status `insufficient_data`.

    Args:
        source: Files, data frames, dictionaries of arrays, or `Transitions`.
        learner: By default `CPT(caution=CAUTION)`, whose policy stays where the model is certain,
            or `Identification()` if there is no reward.
        spec: The task's specification, for `Transitions` only.
        seed: Of the learner's random draws.
        out: A directory in which to store the run, held_out.csv and the figures.
        validate: Whether to report the model's held-out error and calibration, which costs a
            second fit. `run.results` has the worst, as `held_out_error` and `held_out_covered`.
        **options: The columns and other arguments of `read_log`.
    """
    seed = validate_integer("seed", seed, 0)
    if out is not None:
        RunDirectory(Path(out)).validate_unused()
    log = _load_log(source, spec, _get_reward(learner), options)
    _print_lines(log.summary)
    learner = _specialize_learner(_select_learner(learner, log), log)
    resources.validate_update_memory(learner, log.spec, get_capacity(len(log.data.valid)))
    log = log._replace(data=_complete_transitions(learner, log))

    run = _fit_rows(learner, log, log.data, seed)
    record, table = run.record(seed), None
    figures: dict[str, Any] = {}
    if excluded := int(record.results.get("excluded_rows", [0])[-1]):
        print(f"transitions left out of the model: {excluded:,}, which hold a sensor glitch")
    if validate and isinstance(learner, ModelBased) and len(log.data.valid) >= MIN_VALIDATION_ROWS:
        table, figures = _validate_model(learner, log, seed)
        metrics = {"held_out_error": table.relative_error.max()}
        record = _add_results(record, metrics | {"held_out_covered": table.covered.min()})
    if isinstance(learner, CPT):
        check = check_deployment(run, seed, names=log.state_names)
        _print_lines(check.format_summary().splitlines())
        record, figures["closed-loop.png"] = _add_results(record, check.metrics), check.plot
        if not check.supported:
            cause = "; ".join(check.reasons)
            record = dataclasses.replace(record, status=Status.INSUFFICIENT_DATA, cause=cause)

    run = Run(learner, log.spec, {seed: record})
    if out is not None:
        run.save(out, state_columns=log.state_names)
        if table is not None:
            write_csv(Path(out, "held_out.csv"), table.reset_index(names="column"))
        for name, make_figure in figures.items():
            with open_atomic(Path(out, name)) as file:
                make_figure().savefig(file, format="png")
    return run


def _load_log(
    source: Any, spec: Spec | None, reward: RewardFunction | None, options: dict[str, Any]
) -> Log:
    if isinstance(source, Transitions) == (spec is None) or (spec is not None and options):
        raise ValueError("Transitions require spec and no other option; other sources take no spec")
    if spec is None:
        return read_log(source, reward_function=reward, **options)
    data = jax.tree.map(np.asarray, source)
    shapes = (data.obs.shape[1:], data.action.shape[1:])
    expected = (spec.state_dim, spec.action_dim)
    if shapes != tuple((size,) for size in expected):
        raise ValueError(f"spec has (state_dim, action_dim) = {expected}, and the rows {shapes}")
    row_count = int(data.valid.sum())
    data = select_rows(data, data.valid & is_finite_row(data))
    if not len(data.valid):
        raise ValueError("the Transitions hold no valid row of finite numbers")
    validate_actions(spec, np.asarray(data.action))
    exogenous = {*spec.exogenous, *(reward.setpoints if isinstance(reward, TrackingReward) else ())}
    spec = dataclasses.replace(spec, exogenous=sorted(exogenous), supports_set_state=False)
    names, dropped = [f"state[{i}]" for i in range(spec.state_dim)], row_count - len(data.valid)
    summary = [f"{len(data.valid):,} transitions; {dropped:,} left out for a non-finite number"]
    return Log(spec, data, names, dropped, reward is None, reward, summary)


def _get_reward(learner: Learner | None) -> RewardFunction | None:
    return getattr(learner.member if isinstance(learner, Team) else learner, "reward", None)


def _select_learner(learner: Learner | None, log: Log) -> Learner:
    """The given or the default learner, with the reward function that `track` defined."""
    if isinstance(learner, Identification):
        return learner
    if not log.has_rewards and log.reward_function is None:
        if learner is None:
            return Identification()
        raise ValueError(
            f"{type(learner).__name__} needs a reward: name a reward column, give a reward "
            "function or set-points to track, or learn a model alone with Identification"
        )
    if learner is None:
        observes = log.data.companion_action is not None
        return CPT(caution=CAUTION, reward=log.reward_function, observe_actions=observes)
    if log.reward_function is _get_reward(learner):
        return learner
    if not hasattr(learner, "reward"):
        raise ValueError(f"track requires a learner with a reward setting, got {learner}")
    return dataclasses.replace(learner, reward=log.reward_function)  # type: ignore[type-var]


def _specialize_learner(learner: Learner, log: Log) -> Learner:
    """A team that the learner forms by itself gets a window that spans every episode."""
    specialized = learner.specialize(log.spec)
    if isinstance(learner, Team) or not isinstance(specialized, Team):
        return specialized
    window = max(specialized.window, int(np.ptp(log.data.trial)) + 1)
    return dataclasses.replace(specialized, window=window)


def _complete_transitions(learner: Learner, log: Log) -> Transitions:
    """The transitions with the rewards and the companions' actions that the learner expects."""
    data = log.data
    if not observes_companions(learner, log.spec):
        data = dataclasses.replace(data, companion_action=None)
    elif data.companion_action is None:
        raise ValueError("observe_actions=True requires the companion_action columns")
    if log.has_rewards or log.reward_function is None:
        return data
    validate_reward(log.spec, log.reward_function)
    with jax.enable_x64(True):
        rewards = jax.vmap(log.reward_function)(data.obs, data.action, data.next_obs)
    # A glitch may overflow the function. The model masks that row, but needs it to be finite.
    return dataclasses.replace(data, reward=np.ravel(rewards).clip(-1e300, 1e300))  # type: ignore[arg-type]


def _fit_rows(learner: Learner, log: Log, data: Transitions, seed: int) -> Run:
    # A buffer for the whole log lets both fits share one compile.
    record = Record(seed, env_steps=len(data.valid), transitions=data)
    return Run(
        learner, log.spec, {seed: update_record(learner, log.spec, record, len(log.data.valid))}
    )


def _validate_model(learner: Learner, log: Log, seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Print the held-out errors. Returns them, and a function for each figure by file name."""
    spec, is_held_out = log.spec, select_held_out(log.data)
    with jax.enable_x64(True):
        is_clean = np.asarray(_mask_outliers(spec, pack(log.data)).valid)[: len(is_held_out)]
    run = _fit_rows(learner, log, select_rows(log.data, ~is_held_out), seed)
    train, test = (select_rows(log.data, mask & is_clean) for mask in (~is_held_out, is_held_out))
    agent = 0 if isinstance(learner, Team) else None  # every member models the same states
    if agent is not None:
        test = dataclasses.replace(test, action=test.action[:, spec.get_action_slice(agent)])
    model, figures = run.model(seed, agent), {}
    table = evaluate_one_step(model, spec, test, log.state_names)
    if isinstance(learner, Identification):
        report = evaluate_free_run(model, spec, train, test, log.state_names)
        table, figures["free-run.png"] = table.join(report.table), report.plot
    text = table.rename(index=escape_controls).rename_axis(columns="held out")
    _print_lines([*text.to_string(float_format="{:.3g}".format).splitlines(), *LEGEND])
    return table, figures


_mask_outliers = jax.jit(mask_outliers, static_argnums=0)


def _add_results(record: Record, metrics: dict[str, float]) -> Record:
    columns = {name: np.array([value], float) for name, value in metrics.items()}
    return dataclasses.replace(record, results=record.results | columns)


def _print_lines(lines: Sequence[str]) -> None:
    print("\n".join(map(escape_controls, lines)), flush=True)
