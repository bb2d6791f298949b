"""Benchmark a learner beside `lqr` on the standard tasks, regulators and the built-in tasks.

Running it again resumes. Results are reused only for the same source code, settings and seeds.
"""

import dataclasses
import functools
import hashlib
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from study import make_learner_parser, write_table
from suite_tasks import REGULATORS, PermutedMultiCartPole

import jaxmarl_gp as mg
from jaxmarl_gp.experiments.config import make_learner, parse_settings
from jaxmarl_gp.types import wrap_angle


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A task and its scoring rule.

    Attributes:
        group: `standard`: a seed passes if its mean return reaches `target`. `regulators`: if its
            cost over the optimum is at most `target`. `built-in`: if it is solved.
        env: A name for `mg.envs.make`, or a task.
        budgets: The step counts after which the learner is scored.
        seed_count: The default number of seeds. Each seed of `linear-system` is another system.
    """

    group: str
    env: Any
    budgets: tuple[int, ...]
    target: float = np.nan
    seed_count: int = 8
    known_reward: bool = False


STANDARD_TASKS = {  # the target return and the step budget
    "Pendulum-v1": (-160, 200),
    "CartPole-v1": (475, 500),
    "MountainCarContinuous-v0": (90, 1000),
    "Acrobot-v1": (-100, 2000),
    "InvertedPendulum-v5": (950, 200),
    "InvertedDoublePendulum-v5": (9100, 1000),
    "Reacher-v5": (-5, 500),
    "dm_control/cartpole-swingup-v0": (800, 3000),
    "Swimmer-v5": (np.nan, 5000),
    "Hopper-v5": (np.nan, 5000),
}
BENCHMARKS = {
    **{
        name: Benchmark("standard", f"gymnasium:{name}", (budget,), target)
        for name, (target, budget) in STANDARD_TASKS.items()
    },
    "linear-system": Benchmark("regulators", "linear-system", (200,), 1.15, seed_count=20),
    **{name: Benchmark("regulators", env, (200,), 1.1) for name, env in REGULATORS.items()},
    **{
        name: Benchmark("built-in", name, budgets, seed_count=seed_count, known_reward=known_reward)
        for name, budgets, seed_count, known_reward in [
            ("multi-cart-pole", (50, 75, 125), 100, False),
            ("multi-cart-pole-weak", (125,), 20, False),
            ("multi-cart-pole-rest", (150,), 20, False),
            ("cart-pole", (90,), 20, True),
            ("double-pendulum", (180,), 20, True),
        ]
    },
    "multi-cart-pole-permuted": Benchmark("built-in", PermutedMultiCartPole(), (75,), np.nan, 20),
}
QUICK_TASKS = ["Pendulum-v1", "InvertedPendulum-v5", "linear-system", "multi-cart-pole"]
CAPTIONS = {
    "standard": "Mean return. A seed passes if it reaches the target.",
    "regulators": "Cost over the optimum on the true model. A seed passes up to the target.",
    "built-in": "Mean return. A seed passes if at least 90% of its episodes succeed.",
}


def compute_coverage(run: Any, seed: int, other_seed: int) -> float:
    """The fraction of another seed's next observations within the model's 95% intervals."""
    data, spec = run.transitions(other_seed), run.spec
    try:
        model = run.model(seed)
    except ValueError:  # the learner is model-free
        return np.nan
    if hasattr(model, "predict_transitions"):  # which supplies each row's history
        mean, variance = model.predict_transitions(data)
    else:
        mean, variance = model.predict(data.obs, data.action)
    error: Any = np.array(data.next_obs - mean)
    error[:, list(spec.angles)] = wrap_angle(error[:, list(spec.angles)])
    varies = (data.next_obs != data.obs).any(0)  # constants, such as a target, would inflate it
    return float((error**2 <= 1.96**2 * np.asarray(variance))[:, varies].mean())


def compute_cost_ratio(run: Any, seed: int) -> float:
    """The cost of a seed's evaluation episodes over the optimum from the same initial states."""
    episodes, env = run.episodes(seed), run.env
    is_linear = isinstance(env, mg.envs.LinearSystem)
    optimum = (env.compute_lqr_return if is_linear else env.compute_optimal_return)(
        np.asarray(episodes.obs)[:, 0]
    )
    return float(np.nan_to_num(np.sum(episodes.reward) / optimum.sum(), nan=np.inf))


def score_run(run: Any, benchmark: Benchmark) -> pd.DataFrame:
    """A row for each seed. A failed seed has the worst score and does not pass."""
    final = run.results.groupby("seed").tail(1).set_index("seed")
    seeds = list(final.index[final.status == "ok"])
    table = final[["status", "env_steps"]].assign(score=-np.inf, coverage=np.nan)
    if benchmark.group == "regulators":
        table["score"] = [compute_cost_ratio(run, s) if s in seeds else np.inf for s in table.index]
        table["passed"] = table.score <= benchmark.target
    else:
        table.loc[seeds, "score"] = final.eval_return[seeds]
        is_built_in = benchmark.group == "built-in"
        table["passed"] = final.solved == 1 if is_built_in else table.score >= benchmark.target
    if len(seeds) > 1:
        for seed, other_seed in zip(seeds, np.roll(seeds, 1).tolist(), strict=True):
            table.loc[seed, "coverage"] = compute_coverage(run, seed, other_seed)
    if "change_noticed" in run.results:  # no task of the suite changes
        table["false_alarm"] = run.results.groupby("seed").change_noticed.max()
    return table.reset_index()


def measure_task(
    benchmark: Benchmark, env: Any, learner: Any, seeds: range, directory: Path
) -> pd.DataFrame:
    """A row for each budget and seed. A run of whole trials is resumed for the next budget."""
    directory.mkdir(parents=True, exist_ok=True)
    for budget in benchmark.budgets:
        if (path := directory / f"{budget}.csv").exists():
            continue
        limit: Any = {"trials": budget, "max_steps": budget, "evaluate_after": []}
        out = directory / f"run-{budget}"
        if not env.spec.terminates and budget % env.spec.trial_steps == 0:
            trials = budget // env.spec.trial_steps
            limit, out = {"trials": trials, "evaluate_after": [trials]}, directory / "run"
        time_file = out.with_suffix(".cpu-seconds")
        seconds = float(time_file.read_text()) if time_file.exists() else 0.0
        start = time.process_time()
        try:
            options: Any = {"seeds": len(seeds), "first_seed": seeds[0], "out": out}
            run = mg.train(learner, env, **limit, **options)
        finally:
            seconds += time.process_time() - start
            time_file.write_text(str(seconds))
        table = score_run(run, benchmark).assign(budget=budget, cpu_seconds=seconds / len(seeds))
        table.to_csv(temporary := path.with_suffix(".partial"), index=False)
        temporary.replace(path)
    return pd.concat(pd.read_csv(directory / f"{budget}.csv") for budget in benchmark.budgets)


def measure_benchmark(
    name: str, benchmark: Benchmark, learner_name: str, settings: dict, seeds: range, out: Path
) -> pd.DataFrame:
    jobs: list[tuple[Any, range]]
    if name == "linear-system":
        jobs = [(mg.envs.LinearSystem(seed), range(seed, seed + 1)) for seed in seeds]
    else:
        env = benchmark.env
        jobs = [(mg.envs.make(env) if isinstance(env, str) else env, seeds)]
    if benchmark.known_reward:
        settings = {"reward": "known"} | settings
    tables = []
    for env, job_seeds in jobs:
        identity = repr((compute_source_digest(), settings, job_seeds, benchmark.budgets))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        directory = out / name.replace("/", "-") / f"{learner_name.replace(':', '-')}-{digest}"
        learner = make_learner(learner_name, settings, env)
        tables.append(measure_task(benchmark, env, learner, job_seeds, directory))
    return pd.concat(tables)


@functools.cache
def compute_source_digest() -> str:
    paths = [*Path(mg.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("suite*")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def summarize_seeds(learner_name: str, benchmark: Benchmark, table: pd.DataFrame) -> dict[str, str]:
    is_scored = benchmark.group == "built-in" or not np.isnan(benchmark.target)
    return {
        f"`{learner_name}` passed": f"{table.passed.sum()} of {len(table)}" if is_scored else "",
        f"`{learner_name}` median": f"{table.score.median():.4g}",
    }


def main() -> None:
    parser = make_learner_parser("suite", __doc__)
    choices = [*CAPTIONS, *BENCHMARKS]
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of: {', '.join(choices)}")
    parser.add_argument(
        "--budget-factor", type=int, default=1, help="also score at this multiple of the budget"
    )
    parser.add_argument("--no-baseline", action="store_true", help="omit `lqr`")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(choices):
        parser.error(f"unknown task {min(unknown)}: choose from {', '.join(choices)}")
    if args.budget_factor < 1:
        parser.error(f"--budget-factor must be at least 1, got {args.budget_factor}")
    selected = args.tasks or (QUICK_TASKS if args.quick else choices)
    learners = {args.learner: parse_settings(args.set)}
    if not args.no_baseline:
        learners.setdefault("lqr", {})

    rows: dict[str, list[dict]] = {}
    for name, benchmark in BENCHMARKS.items():
        if name not in selected and benchmark.group not in selected:
            continue
        budgets = tuple(sorted({*benchmark.budgets, args.budget_factor * benchmark.budgets[-1]}))
        benchmark = dataclasses.replace(benchmark, budgets=budgets)
        seed_count = args.seeds or (2 if args.quick else benchmark.seed_count)
        seeds = range(args.first_seed, args.first_seed + seed_count)
        tables = {
            learner: measure_benchmark(name, benchmark, learner, settings, seeds, args.out)
            for learner, settings in learners.items()
        }
        for budget in budgets:
            row = {"Task": f"`{name}`" + ", reward given" * benchmark.known_reward, "Steps": budget}
            if not np.isnan(benchmark.target):
                row["Target"] = f"{benchmark.target:g}"
            for learner, table in tables.items():
                row |= summarize_seeds(learner, benchmark, table[table.budget == budget])
                scores = " ".join(f"{score:.4g}" for score in table.score[table.budget == budget])
                print(f"{name}, {learner}, {budget} steps: {scores}", flush=True)
            table = tables[args.learner].query("budget == @budget")
            coverage = table.coverage.mean()
            row["Failed"] = (table.status != "ok").sum()
            if "false_alarm" in table:
                row["False alarms"] = f"{table.false_alarm.sum():.0f}"
            row["95% coverage"] = "" if np.isnan(coverage) else f"{coverage:.1%}"
            row["CPU s per seed"] = f"{table.cpu_seconds.mean():.1f}"
            rows.setdefault(benchmark.group, []).append(row)
    for group, group_rows in rows.items():
        write_table(args.out / f"{group}.md", CAPTIONS[group], group_rows)


if __name__ == "__main__":
    main()
