"""Teams, changing companions and many carts, with 95% intervals, as Markdown tables."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np
from study import Study, main, summarize_run

import jaxmarl_gp as mg
from jaxmarl_gp.app.statistics import bootstrap, compute_wilson_interval

LAST_TRIAL_BEFORE_SWITCH = 6
OBSERVATION_SETTINGS = {
    "actions not observed": mg.CPT(),
    "actions observed": mg.CPT(observe_actions=True),
}


def format_alarm_rate(results: Any) -> str:
    """The fraction of seeds that detected a change in any of these rows."""
    alarms = results.reindex(columns=["seed", "change_noticed"]).fillna(0).groupby("seed").max()
    return f"{compute_wilson_interval(alarms.change_noticed):.0%}"


def compare_learners(study: Study, name: str, learners: dict[str, Any]) -> None:
    env, trials = mg.envs.make("multi-cart-pole-team"), (1,) if study.quick else (3, 5, 10, 15)
    runs = {
        label: study.train(learner, env, trials[-1], evaluate_after=trials)
        for label, learner in learners.items()
    }
    rows = [{"Learner": label} | summarize_run(run, trials) for label, run in runs.items()]
    study.write_table(name, f"`multi-cart-pole-team`, {study.seeds} seeds.", rows)
    results = {label: run.results for label, run in runs.items()}
    study.write_figure(name, mg.plots.learning_curves(results, statistic=np.median))


def measure_team(study: Study) -> None:
    """Every cart learns, with and without observing the others' actions."""
    compare_learners(study, "team", OBSERVATION_SETTINGS)


def measure_schedules(study: Study) -> None:
    """Simultaneous updates against turns, and `dil` as every member."""
    team: Any = mg.CPT().specialize(mg.envs.make("multi-cart-pole-team").spec)
    learners = {
        "all at once": dataclasses.replace(team, turns=False),
        "turns after trial 6": dataclasses.replace(team, turns=True, opening=6),
        "turns from the start": dataclasses.replace(team, turns=True, opening=1),
        "`dil`": mg.DIL(),
    }
    compare_learners(study, "schedules", learners)


def measure_tracking(study: Study) -> None:
    """Cart 2 changes its policy after trial 6."""
    env, switch = mg.envs.make("multi-cart-pole-switch"), LAST_TRIAL_BEFORE_SWITCH
    trials = tuple(range(switch, switch + (2 if study.quick else 4)))
    learners = OBSERVATION_SETTINGS | {"not observed, `tracking=False`": mg.CPT(tracking=False)}
    rows, results = [], {}
    for label, learner in learners.items():
        run = study.train(learner, env, trials[-1], evaluate_after=trials)
        detected = format_alarm_rate(run.results[run.results.trial == switch + 1])
        row = {"Learner": label, f"Detected in trial {switch + 1}": detected}
        rows.append(row | summarize_run(run, trials))
        results[label] = run.results
    study.write_table("tracking", f"`multi-cart-pole-switch`, {study.seeds} seeds.", rows)
    study.write_figure("tracking", mg.plots.learning_curves(results, metric="solved"))


def measure_alarms(study: Study) -> None:
    """False alarms of change detection, beside companions that never change."""
    trials, rows = 2 if study.quick else 15, []
    for label, learner in [*OBSERVATION_SETTINGS.items()][: 1 if study.quick else None]:
        results = study.train(learner, mg.envs.MultiCartPole(), trials, evaluate_after=()).results
        rows.append(
            {
                "Learner": label,
                "Seeds with a false alarm": format_alarm_rate(results),
                "Maximum surprise": f"{results.surprise.max():.1f}",
            }
        )
    study.write_table("alarms", f"`multi-cart-pole`, {study.seeds} seeds, {trials} trials.", rows)


def measure_tug(study: Study) -> None:
    """What the averaging of eq. 12 and the companion model each contribute on `tug`."""
    env, trials = mg.envs.Tug(), (1,) if study.quick else (1, 3, 10)
    paper = mg.PaperCPT(samples=32, agents=2)
    learners = {
        "`cpt-paper`, the last team reward (μ = 1)": dataclasses.replace(paper, rate=1.0),
        "`cpt-paper`, eq. 12 at μ = 0.5": dataclasses.replace(paper, rate=0.5),
        "`cpt-paper`, eq. 12 at μ = 1 / t": dataclasses.replace(paper, rate=0.0),
        **{f"`cpt`, {label}": learner for label, learner in OBSERVATION_SETTINGS.items()},
    }

    def compute_regret(run: Any, seed: int) -> float:
        if seed in run.failures.seed.tolist():
            return np.inf
        episodes = run.episodes(seed)
        with jax.enable_x64(True):
            rewards = env.expected_reward(episodes.obs, episodes.action)
            return float((-env.variance - rewards).sum(1).mean())

    rows = []
    for label, learner in learners.items():
        row = {"Learner": label}
        for trial, run in study.train_snapshots(learner, env, trials).items():
            regret = bootstrap([compute_regret(run, s) for s in run.seeds], statistic=np.median)
            row[f"After trial {trial}"] = f"{regret:.3f}"
        rows.append(row | {"Steps then": f"{run.results.env_steps.max():,}"})
    caption = f"`tug`: the exact expected regret of an episode, median of {study.seeds} seeds."
    study.write_table("tug", caption, rows)


def measure_carts(study: Study) -> None:
    """One learner among 3, 6 and 12 carts, and its CPU time."""
    trials, rows = (1,) if study.quick else (6,), []
    for cart_count in (3,) if study.quick else (3, 6, 12):
        env = mg.envs.MultiCartPole(carts=cart_count)
        mg.train(mg.CPT(), env, trials=trials[-1], seeds=1, evaluate_after=trials)  # compiles
        start = time.process_time()
        run = study.train(mg.CPT(), env, trials[-1], evaluate_after=trials)
        seconds = (time.process_time() - start) / study.seeds / trials[-1]
        timing = {"CPU time per trial": f"{seconds:.2f} s"}
        rows.append({"Carts": cart_count} | summarize_run(run, trials) | timing)
    study.write_table("carts", f"{study.seeds} seeds.", rows)


if __name__ == "__main__":
    default_parts = [measure_team, measure_tracking, measure_alarms, measure_tug, measure_carts]
    main("teams", __doc__, 20, default_parts, [measure_schedules])
