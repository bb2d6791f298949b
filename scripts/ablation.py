"""What each setting of the default learner earns: the suite with one setting changed at a time.

Each task is scored at its first budget. Running it again resumes.
"""

import argparse
import dataclasses
from pathlib import Path

from study import FIRST_REPORTED_SEED, write_table
from suite import BENCHMARKS, QUICK_TASKS, measure_benchmark

from jaxmarl_gp.experiments.config import parse_settings

ABLATIONS = [
    "optimism=0.0",
    "boldness=0.3",
    "jitter=0.0",
    "alpha=0.0",
    "margin=0.0",
    "smoothness=1.8",
    "action_damping=0.0",
    "update_growth=None",
    "warp=false",
    "relevance=false",
    "sparsity=0.0",
    "horizon=1",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=BENCHMARKS, default=QUICK_TASKS)
    parser.add_argument("--changes", nargs="+", metavar="KEY=VALUE", default=ABLATIONS)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("results", "ablation"))
    args = parser.parse_args()
    seeds = range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + args.seeds)

    rows = []
    for changes in [], *([change] for change in args.changes):
        row = {"Change": f"`{changes[0]}`" if changes else "none"}
        for name in args.tasks:
            benchmark = dataclasses.replace(BENCHMARKS[name], budgets=BENCHMARKS[name].budgets[:1])
            settings = parse_settings(changes)
            table = measure_benchmark(name, benchmark, "cpt", settings, seeds, args.out)
            row[f"`{name}`"] = f"{table.passed.sum()}, {table.score.median():.4g}"
        rows.append(row)
    write_table(args.out / "ablation.md", f"Of {args.seeds} seeds: passed, median score.", rows)


if __name__ == "__main__":
    main()
