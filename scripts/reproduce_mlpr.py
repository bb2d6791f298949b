"""Check the claims of Wang and Han (2008), with 95% intervals. Tables are written as Markdown."""

import dataclasses
import time
from typing import Any

import numpy as np
import pandas as pd
from study import FIRST_REPORTED_SEED, Study, get_trial_results, main

import jaxmarl_gp as mg
from jaxmarl_gp.app.statistics import bootstrap, compute_wilson_interval
from jaxmarl_gp.envs import Gridworld
from jaxmarl_gp.learners import LEARNERS

COMPARED_LEARNERS: dict[str, Any] = {
    name: LEARNERS[name]() for name in ("mlpr", "q-average", "q-learning")
}
TRIALS = 5

# The settings that differ from the defaults, and the trials.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "defaults": ({}, TRIALS),
    "3 trials": ({}, 3),
    "1 trial": ({}, 1),
    "offline": ({"pairs": 500}, 1),
    "members alone": ({"cooperate": False, "optimism": 0.3}, TRIALS),
}


def compute_mean_ratio(numerator: np.ndarray, denominator: np.ndarray, axis: int) -> Any:
    return numerator.mean(axis) / denominator.mean(axis)


def returns(study: Study) -> None:
    """Returns and goal rates on the reference maze, the learning curves, and Figure 2."""
    rows = []
    for case, (settings, trials) in [*CASES.items()][: 1 if study.quick else None]:
        finals = {
            name: get_trial_results(
                study.train(dataclasses.replace(learner, **settings), Gridworld(), trials)
            )
            for name, learner in COMPARED_LEARNERS.items()
        }
        for name, final in finals.items():
            pair = final.eval_return, finals["q-average"].eval_return
            ratio = bootstrap(*pair, statistic=compute_mean_ratio, paired=True)
            rows.append(
                {
                    "Case": case,
                    "Learner": f"`{name}`",
                    "Steps": final.env_steps.max(),
                    "Goal reached": f"{compute_wilson_interval(final.solved):.0%}",
                    "Mean return": f"{bootstrap(final.eval_return):.1f}",
                    "÷ `q-average`": f"{ratio:.2f}",
                }
            )
    study.write_table("returns", f"The reference maze, {study.seeds} seeds.", rows)
    results = {
        name: study.train(learner, Gridworld(), 12).results
        for name, learner in COMPARED_LEARNERS.items()
    }
    study.write_figure("curves", mg.plots.learning_curves(results, by="env_steps"))
    study.write_figure(
        "figure-2", mg.plots.maze(study.train(COMPARED_LEARNERS["mlpr"], Gridworld(), TRIALS))
    )


def mazes(study: Study) -> None:
    """The three learners on 20 generated mazes."""
    count, rows = 1 if study.quick else 20, []
    envs = [Gridworld.generate(10, 10, FIRST_REPORTED_SEED + number) for number in range(count)]
    for trial in (TRIALS, 3):
        means = {
            name: pd.DataFrame(
                get_trial_results(study.train(learner, env, TRIALS), trial)[
                    ["solved", "eval_return"]
                ].mean()
                for env in envs
            )
            for name, learner in COMPARED_LEARNERS.items()
        }
        rows += [
            {
                "Learner": f"`{name}`",
                "Trials": trial,
                "Goal reached": f"{bootstrap(table.solved):.0%}",
                "Mean return": f"{bootstrap(table.eval_return):.1f}",
                "− `q-average`": f"{bootstrap((table - means['q-average']).eval_return):.1f}",
            }
            for name, table in means.items()
        ]
    caption = f"{count} generated mazes of 10 × 10, {study.seeds} seeds each; intervals over mazes."
    study.write_table("mazes", caption, rows)


def speed(study: Study) -> None:
    """The time for 1,000 seeds, and for a 100 × 100 maze with 16 members."""
    seeds, side = (study.seeds, 12) if study.quick else (1000, 100)
    large = Gridworld.generate(side, side, FIRST_REPORTED_SEED)
    jobs = {
        f"reference maze, {seeds:,} seeds": (mg.MLPR(), Gridworld(), seeds),
        f"{side} × {side} maze, 16 members, 8 seeds": (mg.MLPR(members=16), large, 8),
    }
    rows = []
    for name, (learner, env, count) in jobs.items():
        start = time.perf_counter()
        run = mg.train(learner, env, trials=TRIALS, seeds=count, first_seed=FIRST_REPORTED_SEED)
        seconds, reached = time.perf_counter() - start, get_trial_results(run).solved.mean()
        rows.append({"Job": name, "Time": f"{seconds:.0f} s", "Goal reached": f"{reached:.0%}"})
    study.write_table("speed", f"`mg.train` for {TRIALS} trials, including compilation.", rows)


def search(study: Study) -> None:
    """Tune each learner's return on the reference maze and three others, on unreported seeds."""
    envs = [Gridworld(), *(Gridworld.generate(10, 10, n) for n in range(0 if study.quick else 3))]

    def compute_score(learner: Any, seed: int) -> float:
        runs = [mg.train(learner, env, trials=TRIALS, seeds=2, first_seed=2 * seed) for env in envs]
        return float(np.mean([get_trial_results(run).eval_return for run in runs]))

    choices = {"optimism": (0.0, 0.1, 0.2, 0.3, 0.5, 1.0), "discount": (0.99, 0.9, 0.97, 0.999)}
    for name, learner in COMPARED_LEARNERS.items():
        study.search_settings(name, learner, choices, compute_score, draws=48)


if __name__ == "__main__":
    main("mlpr", __doc__, seeds=100, default_parts=[returns, mazes], optional_parts=[speed, search])
