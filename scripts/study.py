"""What the reproduction scripts share: their options, their output, and a search of settings."""

import argparse
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxmarl_gp as mg
from jaxmarl_gp.app.statistics import bootstrap, compute_wilson_interval, get_scores

FIRST_REPORTED_SEED = 2000  # settings are tuned on the seeds below it


@dataclasses.dataclass(frozen=True)
class Study:
    out: Path
    seeds: int
    quick: bool

    @functools.cache  # noqa: B019  (parts share runs, and a script has one study)
    def train(self, learner: Any, env: Any, trials: int, **options: Any) -> Any:
        """A run on the reported seeds, unless the options name others."""
        options = {"seeds": self.seeds, "first_seed": FIRST_REPORTED_SEED} | options
        run = mg.train(learner, env, trials=trials, progress=True, **options)
        if len(run.failures):
            print(f"\nThese seeds failed, and count with the worst score:\n{run.failures}")
        return run

    @functools.cache  # noqa: B019
    def train_snapshots(self, learner: Any, env: Any, trials: tuple[int, ...]) -> dict[int, Any]:
        """Snapshots of one run after each of these trials."""
        runs = {}
        with tempfile.TemporaryDirectory() as directory:
            for count in trials:
                run = self.train(learner, env, count, out=directory)  # resumes
                records = {seed: run.record(seed) for seed in run.seeds}
                runs[count] = mg.Run(learner, env.spec, records, count, env)
        return runs

    def write_table(self, name: str, caption: str, rows: Sequence[Mapping[str, object]]) -> None:
        write_table(self.out / f"{name}.md", caption, rows)

    def write_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=130)
        print(f"Wrote {self.out / name}.png", flush=True)

    def search_settings(
        self,
        name: str,
        start: Any,
        choices: Mapping[str, Sequence],
        score: Callable[[Any, int], float],
        draws: int,
    ) -> None:
        """Successive halving of each setting's choices, by mean score over random combinations.

        All settings vary at once, so each of a round's `draws` runs informs all of them. A run is
        `score(learner, seed)`, on a distinct seed below those that are reported.
        """
        draws, rng = 2 if self.quick else draws, np.random.default_rng(0)
        remaining = {setting: list(values) for setting, values in choices.items()}
        rows = {setting: {"Setting": f"`{setting}`"} for setting in choices}
        for round_index in range(math.ceil(math.log2(max(map(len, remaining.values()))))):
            indices = {s: rng.permutation(np.arange(draws) % len(remaining[s])) for s in remaining}
            learners = [
                dataclasses.replace(start, **{s: remaining[s][indices[s][draw]] for s in remaining})
                for draw in range(draws)
            ]
            draw_scores = pd.Series(
                map(score, learners, range(round_index * draws, FIRST_REPORTED_SEED))
            )
            for setting, values in remaining.items():
                means = draw_scores.groupby(indices[setting]).mean()
                summary = ", ".join(f"{values[i]}: {mean:.1f}" for i, mean in means.items())
                rows[setting][f"Round {round_index + 1}"] = summary
                remaining[setting] = [values[i] for i in means.nlargest(-(-len(means) // 2)).index]
        best = ", ".join(f"`{setting}={values[0]}`" for setting, values in remaining.items())
        self.write_table(
            f"search-{name}", f"The search for `{name}` ends at {best}.", [*rows.values()]
        )


def write_table(path: Path, caption: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Print a Markdown table, and save it."""
    frame = pd.DataFrame(rows, dtype=object).fillna("")
    cells = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
    markdown = f"{caption}\n\n" + "".join(f"| {' | '.join(map(str, row))} |\n" for row in cells)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(markdown, encoding="utf-8")
    print(f"\n{markdown}", flush=True)


def make_learner_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """The options of a script that measures any learner."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--learner", default="cpt")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, help="the number of seeds")
    parser.add_argument("--first-seed", type=int, default=FIRST_REPORTED_SEED)
    parser.add_argument("--quick", action="store_true", help="2 seeds, and fewer tasks or episodes")
    parser.add_argument("--out", type=Path, default=Path("results", name))
    return parser


def get_trial_results(run: Any, trial: int | None = None) -> pd.DataFrame:
    """Each seed's row for a trial, by default the last. A failed seed has the worst return."""
    results = run.results.assign(eval_return=get_scores(run.results))
    return results[results.trial == (trial or run.trials)]


def summarize_run(run: Any, trials: Sequence[int]) -> dict[str, str]:
    """The fraction solved after each of these trials, and the median return after the last."""
    results = {trial: get_trial_results(run, trial) for trial in trials}
    solved = {
        f"Solved after {trial}": f"{compute_wilson_interval(table.solved):.0%}"
        for trial, table in results.items()
    }
    returns = bootstrap(results[trials[-1]].eval_return, statistic=np.median)
    return solved | {"Median return then": f"{returns:.1f}"}


def main(
    name: str,
    description: str | None,
    seeds: int,
    default_parts: Sequence[Callable[[Study], None]],
    optional_parts: Sequence[Callable[[Study], None]],
) -> None:
    """Run the parts named on the command line, or else the default ones."""
    parts = {
        part.__name__.removeprefix("measure_").replace("_", "-"): part
        for part in (*default_parts, *optional_parts)
    }
    listing = "\n".join(
        f"  {key:14}{part.__doc__}{'' if part in default_parts else ' Only if named.'}"
        for key, part in parts.items()
    )
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"parts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--seeds", type=int, help=f"how many to report (default {seeds})")
    parser.add_argument("--out", type=Path, help=f"default results/{name}, or results/{name}-quick")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)}: choose from {', '.join(parts)}")
    if options.seeds is not None and options.seeds < 2:
        parser.error("--seeds must be at least 2")
    out = options.out or Path("results", name + "-quick" * options.quick)
    out.mkdir(parents=True, exist_ok=True)
    study = Study(out, options.seeds or (2 if options.quick else seeds), options.quick)
    for part in [parts[key] for key in options.parts] or default_parts:
        part(study)
