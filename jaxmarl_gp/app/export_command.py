"""The `export` subcommand."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxmarl_gp.app.check_command import Directory, OwnLearner, OwnSettings, Seed, load_seed


class Format(enum.StrEnum):
    C = "c"
    JAX = "jax"


def export(
    directory: Directory,
    out: Annotated[Path, Option(help="A directory for policy.h and policy.c, or policy.jax.")],
    file_format: Annotated[Format, Option("--format", help="C99, or jax.export.")] = Format.C,
    seed: Seed = None,
    rounds: Annotated[int, Option(help="For C, the rounds of distillation.")] = 4,
    stateful: Annotated[
        bool, Option("--stateful", help="For JAX, return a carry and a status with any policy.")
    ] = False,
    learner: OwnLearner = None,
    settings: OwnSettings = None,
) -> None:
    """Write a policy as C source, distilled into a policy GP, or unchanged as a JAX program."""
    from jaxmarl_gp.io.atomic_write import escape_controls
    from jaxmarl_gp.training.export import export_c, export_policy
    from jaxmarl_gp.types import Status

    run, seed, names = load_seed(directory, seed, learner, settings)
    policy = run.policy(seed)
    if (record := run.record(seed)).status == Status.INSUFFICIENT_DATA:
        print(f"Warning: the data does not support this policy: {escape_controls(record.cause)}")
    out.mkdir(parents=True, exist_ok=True)
    if file_format == Format.C:
        print(export_c(run, out, seed=seed, rounds=rounds, names=names).format_summary())
        print(f"Wrote {out / 'policy.h'} and {out / 'policy.c'}")
    else:
        stateful = export_policy(policy, out / "policy.jax", stateful=stateful)
        usage = "action, carry, status = call(obs, carry)" if stateful else "action = call(obs)"
        print(f"Wrote {out / 'policy.jax'}: {usage}")
