"""The `fit` subcommand."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from jaxmarl_gp.app.options import LEARNER_HELP, Settings

COLUMN_OPTIONS = (
    *("state", "action", "reward", "next_state", "exogenous", "companion_action", "angles"),
    *("episode", "step", "terminated", "truncated"),
)
LIST_OPTIONS = ("action_low", "action_high", "max_action_change", "seats", "companion_seats")
Text = str | None


def fit(
    logs: Annotated[list[Path], Argument(help="Delimited text, Parquet, MAT or Excel files.")],
    state: Annotated[str, Option(help="The observed columns: names or indices, with commas.")],
    action: Annotated[str, Option(help="The action columns.")],
    out: Annotated[Path, Option(help="A directory for the policy and the model.")],
    reward: Annotated[Text, Option(help="The column of the reward that followed.")] = None,
    track: Annotated[
        list[str] | None,
        Option(metavar="OUTPUT=SETPOINT", help="Minimize the squared error of two columns."),
    ] = None,
    action_change_weight: Annotated[
        float, Option(help="With --track, the cost of the squared change of action.")
    ] = 0.0,
    exogenous: Annotated[Text, Option(help="Columns that the system does not produce.")] = None,
    episode: Annotated[Text, Option(help="The columns that label episodes.")] = None,
    step: Annotated[Text, Option(help="A counter or a clock, to find gaps.")] = None,
    terminated: Annotated[Text, Option(help="The column that marks terminations.")] = None,
    truncated: Annotated[Text, Option(help="The column that marks time limits.")] = None,
    next_state: Annotated[Text, Option(help="The columns of the state reached.")] = None,
    angles: Annotated[Text, Option(help="The state columns that are angles.")] = None,
    angle_unit: Annotated[Text, Option(help="radians, or degrees to convert them.")] = None,
    action_low: Annotated[Text, Option(help="Lower bounds of actions, with commas.")] = None,
    action_high: Annotated[Text, Option(help="Upper bounds. By default, the logged range.")] = None,
    max_action_change: Annotated[Text, Option(help="The rate limit, per step.")] = None,
    state_low: Annotated[Text, Option(help="Lower limits: COLUMN=VALUE, with commas.")] = None,
    state_high: Annotated[Text, Option(help="Upper limits: COLUMN=VALUE, with commas.")] = None,
    discrete: Annotated[bool, Option("--discrete", help="Actions are integers.")] = False,
    trial_steps: Annotated[int | None, Option(help="The length of an episode.")] = None,
    seats: Annotated[Text, Option(help="For a team, each agent's number of actions.")] = None,
    companion_action: Annotated[Text, Option(help="The other agents' action columns.")] = None,
    companion_seats: Annotated[Text, Option(help="Each companion's number of actions.")] = None,
    sheet: Annotated[Text, Option(help="The sheet of a workbook.")] = None,
    separator: Annotated[Text, Option(help="The cell separator of a text file.")] = None,
    decimal: Annotated[Text, Option(help="The decimal mark.")] = None,
    skip_rows: Annotated[int, Option(help="Lines to ignore at the top.")] = 0,
    encoding: Annotated[Text, Option(help="Of a text file that is not Unicode.")] = None,
    learner: Annotated[Text, Option(help=f"{LEARNER_HELP} By default, cpt given a reward.")] = None,
    settings: Settings = None,
    seed: Annotated[int, Option(help="Of the learner's random draws.")] = 0,
    validate: Annotated[bool, Option(help="Print held-out error and calibration.")] = True,
) -> None:
    """Learn a model from logs, and a policy if there is a reward or a set-point."""
    arguments = dict(locals())
    options = {name: arguments[name] for name in COLUMN_OPTIONS}
    options |= {name: _parse_numbers(name, arguments[name]) for name in LIST_OPTIONS}
    options |= {name: _parse_limits(name, arguments[name]) for name in ("state_low", "state_high")}
    setpoints = _parse_pairs("track", ",".join(track)) if track else None

    from jaxmarl_gp.io.table_reader import CsvFormat
    from jaxmarl_gp.training import offline

    run = offline.fit(
        logs,
        learner=_make_learner(learner, settings or [], has_reward=bool(reward or track)),
        seed=seed,
        out=out,
        validate=validate,
        track=setpoints,
        action_change_weight=action_change_weight,
        angle_unit=angle_unit,
        discrete=discrete,
        trial_steps=trial_steps,
        sheet=sheet,
        csv=CsvFormat(separator=separator, decimal=decimal, skip_rows=skip_rows, encoding=encoding),
        **options,
    )
    print(f"Saved in {out}")
    raise Exit(1 if len(run.failures) else 0)


def _make_learner(name: Text, assignments: list[str], has_reward: bool) -> Any:
    """The learner that the options describe, or None if the log's columns are to decide."""
    from jaxmarl_gp.experiments.config import make_learner, parse_settings
    from jaxmarl_gp.learners.identification import Identification
    from jaxmarl_gp.training.offline import CAUTION

    if not (settings := parse_settings(assignments)) and name is None:
        return None
    if name is None:
        is_model_only = not has_reward and settings.keys() <= vars(Identification()).keys()
        name = "identification" if is_model_only else "cpt"
    return make_learner(name, ({"caution": CAUTION} if name == "cpt" else {}) | settings)


def _parse_numbers(name: str, string: Text) -> list[float] | None:
    try:
        return [float(part) for part in string.split(",")] if string else None
    except ValueError:
        raise ValueError(
            f"--{name.replace('_', '-')} takes numbers separated by commas, got {string!r}"
        ) from None


def _parse_pairs(name: str, string: str) -> dict[str, str]:
    pairs = [[side.strip() for side in part.split("=")] for part in string.split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ValueError(f"--{name.replace('_', '-')} takes pairs such as a=b, got {string!r}")
    return {pair[0]: pair[1] for pair in pairs}


def _parse_limits(name: str, string: Text) -> Any:
    """A value for each named column, or a list with one for every column."""
    if not string or "=" not in string:
        return _parse_numbers(name, string)
    pairs = _parse_pairs(name, string)
    return dict(zip(pairs, _parse_numbers(name, ",".join(pairs.values())) or (), strict=True))
