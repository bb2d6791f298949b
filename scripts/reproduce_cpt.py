"""Check the claims of Chen et al. (2013), with 95% intervals. Tables are printed as Markdown."""

import math
from typing import Any

import jax
import numpy as np
import pandas as pd
from study import Study, get_trial_results, main, summarize_run

import jaxmarl_gp as mg
from jaxmarl_gp.app.plots.models import compute_errors
from jaxmarl_gp.app.statistics import bootstrap, compute_wilson_interval
from jaxmarl_gp.gp.precision import with_float64
from jaxmarl_gp.models.reward_filter import track_reward

ENV = mg.envs.MultiCartPole()
STATE_NAMES = ("θ", "θ′", "x1", "x1′", "x2", "x2′", "x3", "x3′")
MODEL_BASED = {"cpt": mg.CPT(), "cpt-paper": mg.PaperCPT()}
SNAPSHOT_TRIALS, DIL_TRIALS = (1, 2, 3, 6, 9, 12, 15), 200

# Each departure from the paper, and the settings that revert it.
DEPARTURES: dict[str, dict[str, Any]] = {
    "optimism about the reward": {"optimism": 0.0},
    "a logarithmic scale for the reward": {"warp": False},
    "planning to convergence": {"sweeps": 1, "rounds": 1},
    "a second choice of sample states": {"rounds": 1},
    "a bold first trial": {"boldness": 0.5},
    "imagined sample states": {"imagine": False},
    "relevance": {"relevance": False, "horizon": 1},
    "lookahead in place of GR_π": {"horizon": 0},
}


def train_snapshots(study: Study, name: str) -> dict[int, Any]:
    return study.train_snapshots(MODEL_BASED[name], ENV, (1, 2) if study.quick else SNAPSHOT_TRIALS)


def train_final_run(study: Study, name: str) -> Any:
    return [*train_snapshots(study, name).values()][-1]


def find_first_solved(run: Any) -> pd.DataFrame:
    """Each seed's `trial` and `env_steps` when it was first solved; infinite if it never was."""
    solved = run.results.query("solved == 1").groupby("seed")[["trial", "env_steps"]].min()
    return solved.reindex(run.seeds).fillna(np.inf)


def compute_upper_median(values: np.ndarray, axis: int) -> Any:
    """The upper median, which unlike an average of two is defined for infinite values."""
    return np.quantile(values, 0.5, axis=axis, method="higher")


def compute_median_ratio(numerators: np.ndarray, denominators: np.ndarray, axis: int) -> Any:
    with np.errstate(invalid="ignore"):
        return compute_upper_median(numerators, axis) / compute_upper_median(denominators, axis)


def measure_learning(study: Study) -> None:
    """Figure 7: trials and steps until solved, and the final returns."""
    runs = {name: train_final_run(study, name) for name in MODEL_BASED}
    runs["dil"] = study.train(mg.DIL(), ENV, 3 if study.quick else DIL_TRIALS)
    cpt_trials, rows = find_first_solved(runs["cpt"]).trial, []
    for name, run in runs.items():
        first, last = find_first_solved(run), get_trial_results(run)
        row = {
            "Learner": f"`{name}`",
            "Trials to solve": f"{bootstrap(first.trial, statistic=compute_upper_median):.0f}",
            "÷ `cpt`": f"{bootstrap(first.trial, cpt_trials, statistic=compute_median_ratio):.1f}",
            "Steps to solve": f"{bootstrap(first.env_steps, statistic=compute_upper_median):,.0f}",
            "Last trial (steps)": f"{run.trials} ({last.env_steps.max():,})",
            "Solved then": f"{compute_wilson_interval(last.solved):.0%}",
            "Return then": f"{bootstrap(last.eval_return, statistic=np.median):.2f}",
        }
        rows.append({key: cell.replace("inf", "∞") for key, cell in row.items()})
    study.write_table("learning", f"Medians of {study.seeds} seeds.", rows)
    results = {name: run.results for name, run in runs.items()}
    study.write_figure(
        "figure-7", mg.plots.learning_curves(results, metric="steps_to_goal", log=True)
    )
    study.write_figure("by-steps", mg.plots.learning_curves(results, by="env_steps", log=True))


def compute_model_errors(run: Any, source: Any) -> np.ndarray:
    """The signed mean, RMSE and coverage (3, seeds, state_dim) on the next seed's transitions."""
    statistics, successor = [], with_float64(jax.jit(ENV.successor))
    for seed, other in zip(run.seeds, np.roll(source.seeds, -1), strict=True):
        model, data = run.model(seed), source.transitions(other)
        mean, variance = model.predict(data.obs, data.action)
        error = compute_errors(model, mean, successor(data.obs, data.action))
        covered = np.abs(compute_errors(model, mean, data.next_obs)) <= 1.96 * np.sqrt(variance)
        statistics.append([error.mean(0), np.sqrt((error**2).mean(0)), covered.mean(0)])
    return np.swapaxes(statistics, 0, 1)


def measure_model(study: Study) -> None:
    """Table 1: one-step errors against the noise-free successor, and the intervals' coverage."""
    table_rows, summary_rows = [], []
    for name in MODEL_BASED:
        for trial, run in train_snapshots(study, name).items():
            signed, rmse, covered = compute_model_errors(run, train_final_run(study, "cpt"))
            label = {"Learner": f"`{name}`", "Trials": trial}
            cells = [
                f"{a:.4f} / {b:.4f}" for a, b in zip(signed.mean(0), rmse.mean(0), strict=True)
            ]
            table_rows.append(label | dict(zip(STATE_NAMES, cells, strict=True)))
            summary_rows.append(
                label
                | {"Steps": f"{get_trial_results(run).env_steps.max():,}"}
                | {
                    f"RMSE of {STATE_NAMES[dim]}": f"{bootstrap(rmse[:, dim]):.3f}"
                    for dim in (0, 1)
                }
                | {"Inside the 95% interval": f"{bootstrap(covered.mean(1)):.1%}"}
            )
    study.write_table(
        "table-1", f"Signed mean / RMSE, averaged over {study.seeds} seeds.", table_rows
    )
    study.write_table("model", f"Means of {study.seeds} seeds.", summary_rows)


def measure_control(study: Study) -> None:
    """Figures 3 to 6: the sample sets, the swing-up, and whether the carts come to rest."""
    rows = []
    for name in MODEL_BASED:
        run, shown = train_final_run(study, name), [*train_snapshots(study, name).items()][::2]
        measures = pd.DataFrame(summarize_behavior(run, seed) for seed in run.seeds)
        cells = {key: f"{bootstrap(measures[key], statistic=np.median):.2f}" for key in measures}
        rows.append({"Learner": f"`{name}`"} | cells)

        # The seed with the median return, so that the figures are typical.
        seed = get_trial_results(run).sort_values("eval_return").seed.iloc[study.seeds // 2]
        runs = {f"trial {trial}": snapshot for trial, snapshot in shown}
        episodes = {title: get_first_episode(snapshot, seed) for title, snapshot in runs.items()}
        study.write_figure(
            f"figure-3-{name}", mg.plots.sample_sets(runs, seed, (0, 1), names=STATE_NAMES)
        )
        study.write_figure(f"figure-4-{name}", mg.plots.pole_trajectories(episodes))
        study.write_figure(f"figure-5-{name}", mg.plots.speeds(get_first_episode(run, seed)))
        study.write_figure(f"figure-6-{name}", mg.plots.forces(ENV, get_first_episode(run, seed)))
    study.write_table("control", f"After the last trial; medians of {study.seeds} seeds.", rows)


def get_first_episode(run: Any, seed: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], run.episodes(seed))


def get_sample_angles(state: Any) -> np.ndarray:
    """The pole's angle in each distinct sample state of either learner."""
    if not hasattr(state, "plan"):
        return np.asarray(state.obs)[np.asarray(state.valid), 0]
    values = state.plan.values
    return np.unique(values.samples, axis=0)[:, list(values.subspace.dims).index(0)]


def summarize_behavior(run: Any, seed: int) -> dict[str, float]:
    episodes, settled_step = run.episodes(seed), round(6 / ENV.period)
    angles = get_sample_angles(run.ready(seed))
    return {
        "Upright from (s)": ENV.period
        * get_trial_results(run).set_index("seed").steps_to_goal[seed],
        "Speed of cart 1 at 6 s (m/s)": np.abs(episodes.obs[:, settled_step, 3]).mean(),
        "Force on it from 6 s (N)": np.abs(episodes.action[:, settled_step:]).mean(),
        "Fraction of samples within 30° of upright": np.mean(np.cos(angles) > np.cos(np.pi / 6)),
    }


def measure_reward(study: Study) -> None:
    """Eq. 12 at μ = 1 / t, as printed and as averages in series, on rewards drawn from N(1, 1)."""
    updates, rows = 100 if study.quick else 20_000, []
    rewards = np.random.default_rng(0).normal(1, 1, (updates, study.seeds))
    track = with_float64(jax.jit(track_reward))
    for agents in (3, 4, 5):
        lags, past = np.arange(1, agents), np.zeros((agents - 1, study.seeds))
        binomials, series = np.array([math.comb(agents - 1, lag) for lag in lags]), past
        for t, team in enumerate(rewards, start=1):
            newest = team / t ** (agents - 1) - binomials * (1 / t - 1) ** lags @ past
            past = np.vstack([newest, past[:-1]])
            series = track(series, team, 1 / t)
        estimates = {"As printed": past[0], "In series": series[-1]}
        rows.append(
            {"Agents": agents} | {k: f"{bootstrap(abs(v - 1)):.3f}" for k, v in estimates.items()}
        )
    study.write_table(
        "reward", f"Mean error of {study.seeds} runs after {updates:,} updates.", rows
    )


def measure_ablation(study: Study) -> None:
    """`cpt` without each of its departures from the paper."""
    removed = [("nothing", {}), *DEPARTURES.items()][: 2 if study.quick else None]
    rows = []
    for name, settings in removed:
        run = study.train(mg.CPT(**settings), ENV, 2 if study.quick else 3)
        row = {"Without": name, "Settings": ", ".join(f"`{k}={v}`" for k, v in settings.items())}
        rows.append(row | summarize_run(run, sorted({2, run.trials})))
    study.write_table("ablation", f"{study.seeds} seeds.", rows)


def tune_learner(study: Study, name: str, choices: dict, scored: range, draws: int) -> None:
    """Search for the highest mean return after the `scored` trials."""
    scored = range(1, 2) if study.quick else scored

    def score(learner: Any, seed: int) -> float:
        options: Any = {"seeds": 1, "first_seed": seed, "evaluate_after": scored}
        run = mg.train(learner, ENV, trials=scored[-1], **options)
        return float(np.mean([get_trial_results(run, trial).eval_return for trial in scored]))

    study.search_settings(name, mg.learners.LEARNERS[name](), choices, score, draws)


def search_dil(study: Study) -> None:
    """Tune `dil`, on seeds below 2000."""
    choices = {
        "smoothness": (0.35, 0.42),
        "action_scale": (1.0, 1.4),
        "ridge": (0.07, 0.15, 0.3, 0.6),
        "optimism": (0.04, 0.08, 0.13, 0.2),
        "epsilon": (0.0, 0.1),
        "jitter": (0.1, 0.2),
    }
    tune_learner(study, "dil", choices, range(10, 41, 5), draws=48)


def search_paper(study: Study) -> None:
    """Tune `cpt-paper`, on seeds below 2000."""
    choices = {
        "added": (5, 8, 12, 16),
        "alpha": (0.3, 1.0, 3.0, 10.0),
        "rate": (0.0, 0.5),
        "jitter": (0.1, 0.3, 0.6, 1.0),
        "discount": (0.85, 0.9, 0.96, 0.99),
    }
    tune_learner(study, "cpt-paper", choices, range(11, 16), draws=32)


if __name__ == "__main__":
    parts = [measure_learning, measure_model, measure_control, measure_reward, measure_ablation]
    main("cpt", __doc__, 20, parts, [search_dil, search_paper])
