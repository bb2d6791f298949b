"""Option types that several subcommands share."""

from typing import Annotated

from typer import Option

LEARNER_HELP = (
    "cpt, cpt-paper, dil, identification, lqr, mlpr, q-average, q-learning or MODULE:FACTORY."
)
ENV_HELP = (
    "A built-in task, gymnasium:ID, gymnax:ID, jaxmarl:ID, pettingzoo:MODULE or MODULE:FACTORY."
)

Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="A learner's setting, reward=known, reward=MODULE:FUNCTION, or env.OPTION=VALUE.",
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers do the training.")
]
Chunk = Annotated[
    int | None, Option(help="The batch size, in seeds. By default, what suits the device.")
]
