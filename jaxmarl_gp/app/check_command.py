"""The `check` subcommand, and the loading of one seed that `export` shares."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

if TYPE_CHECKING:
    from jaxmarl_gp.training.load import StoredRun

Directory = Annotated[Path, Argument(help="What train, fit or an Agent wrote.")]
Seed = Annotated[int | None, Option(help="By default, the run's first.")]
OwnLearner = Annotated[str | None, Option(help="MODULE:FACTORY, if it is your own.")]
OwnSettings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="reward=MODULE:FUNCTION, if it is your own."),
]


def check(
    directory: Directory,
    seed: Seed = None,
    plot: Annotated[Path | None, Option(help="A PNG file for the predicted response.")] = None,
    learner: OwnLearner = None,
    settings: OwnSettings = None,
) -> None:
    """Predict a policy's closed loop. The exit status is 1 if the data does not support it."""
    from jaxmarl_gp.io.atomic_write import open_atomic
    from jaxmarl_gp.training.deployment import check_deployment

    result = check_deployment(*load_seed(directory, seed, learner, settings))
    print(result.format_summary())
    if plot is not None:
        with open_atomic(plot) as file:
            result.plot().savefig(file, format="png")
    raise Exit(0 if result.supported else 1)


def load_seed(
    directory: Path, seed: int | None, learner: str | None, assignments: list[str] | None
) -> tuple["StoredRun", int, list[str]]:
    """The run with the user's own code, the seed, and the names of the state columns."""
    from jaxmarl_gp.experiments.config import make_learner, parse_settings
    from jaxmarl_gp.training.load import load

    run, settings = load(directory), parse_settings(assignments or ())
    if learner is not None:
        run = load(directory, learner=make_learner(learner, settings, run.env))
    elif fixed := sorted(settings.keys() - {"reward"}):
        raise ValueError(f"{fixed[0]} is fixed by training: set only reward")
    elif settings:
        run = load(directory, reward=getattr(make_learner("cpt", settings, run.env), "reward"))  # noqa: B009
    names = run.metadata.get("state_columns")
    if not isinstance(names, list) or len(names) != run.spec.state_dim:
        names = []
    return run, run.seeds[0] if seed is None else seed, [str(name) for name in names]
