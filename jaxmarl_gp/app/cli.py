"""The `jaxmarl-gp` command. Each subcommand imports what it needs, so `--help` loads no JAX."""

import gc
import importlib.metadata
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxmarl_gp.app.check_command import check
from jaxmarl_gp.app.export_command import export
from jaxmarl_gp.app.fit_command import fit
from jaxmarl_gp.app.options import ENV_HELP, LEARNER_HELP, Chunk, Scheduler, Settings

EXIT_FAILED, EXIT_INVALID = 1, 2  # Ctrl-C gives 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback()
def parse_global_options(
    traceback: Annotated[bool, Option("--traceback", help="Show where an error arose.")] = False,
) -> None:
    """Gaussian-process model-based reinforcement learning in JAX."""


@app.command()
def train(
    context: typer.Context,
    env: Annotated[str, Argument(help=ENV_HELP)] = "multi-cart-pole",
    learner: Annotated[str, Option(help=LEARNER_HELP)] = "cpt",
    seeds: Annotated[int, Option(help="The number of seeds.")] = 8,
    first_seed: Annotated[int, Option(help="The first seed.")] = 0,
    trials: Annotated[int, Option(help="The number of trials of each seed.")] = 5,
    max_steps: Annotated[
        int | None, Option(help="A budget of environment steps for each seed.")
    ] = None,
    settings: Settings = None,
    out: Annotated[
        Path | None, Option(help="The run's directory. By default, one in runs/.")
    ] = None,
    name: Annotated[str, Option(help="What reports call this run.")] = "",
    evaluate_every: Annotated[int, Option(help="The trials between evaluations.")] = 1,
    chunk: Chunk = None,
    scheduler: Scheduler = None,
) -> None:
    """Train many seeds of a learner. The same command continues a stopped run."""
    from jaxmarl_gp.app import console_output
    from jaxmarl_gp.experiments.config import parse_settings
    from jaxmarl_gp.experiments.parameter_grid import get_directory_name, make_job
    from jaxmarl_gp.training.train import run_job, run_job_in_unused_directory

    request = {"name": name, "env": env, "learner": learner, "set": parse_settings(settings or ())}
    counts = {"trials": trials, "seeds": seeds, "first_seed": first_seed, "max_steps": max_steps}
    job = make_job({**request, **counts, "evaluate_every": evaluate_every})
    job.notes["command"] = context.obj
    if out is None:
        run = run_job_in_unused_directory(
            job, Path("runs", get_directory_name(job)), chunk, scheduler, True
        )
    else:
        run = run_job(job, out, chunk, scheduler, progress=True)
    console_output.print_run(run)
    raise typer.Exit(EXIT_FAILED if len(run.failures) else 0)


app.command()(fit)
app.command()(check)
app.command()(export)


@app.command()
def evaluate(
    directory: Annotated[Path, Argument(help="What train or fit wrote.")],
    episodes: Annotated[int | None, Option(help="For each seed. By default, the task's.")] = None,
    env: Annotated[str | None, Option(help=f"Replaces the stored environment. {ENV_HELP}")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="env.OPTION=VALUE, or reward=MODULE:FUNCTION."),
    ] = None,
    learner: Annotated[str | None, Option(help="MODULE:FACTORY, if it is your own.")] = None,
) -> None:
    """Evaluate each seed's last policy again. The directory is left as it is."""
    from jaxmarl_gp.app import console_output
    from jaxmarl_gp.experiments.config import load_for_evaluation, parse_settings

    run, task = load_for_evaluation(directory, env, learner, parse_settings(settings or ()))
    scores = run.evaluate(episodes, task)
    console_output.print_evaluation(run, scores)
    raise typer.Exit(EXIT_FAILED if (scores.status != "ok").any() else 0)


@app.command()
def sweep(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A TOML file with the grid.")],
    out: Annotated[
        Path | None, Option(help="The sweep's directory. By default, runs/FILE.")
    ] = None,
    scheduler: Scheduler = None,
    chunk: Chunk = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and their memory.")] = False,
) -> None:
    """Train a grid of tasks, learners and settings. The same command continues a stopped sweep."""
    from jaxmarl_gp.app import console_output
    from jaxmarl_gp.experiments import sweep as sweeps

    if dry_run:
        return console_output.print_table(
            sweeps.describe_sweep(file, chunk, local=scheduler is None)
        )
    out = out or Path("runs", file.stem)
    done = sweeps.sweep(
        file, out, scheduler=scheduler, chunk=chunk, progress=True, command=context.obj
    )
    console_output.print_sweep(done, out)
    raise typer.Exit(EXIT_FAILED if done.errors or (done.results.status != "ok").any() else 0)


@app.command()
def report(
    directories: Annotated[list[Path], Argument(help="Runs or sweeps, finished or not.")],
    out: Annotated[Path | None, Option(help="By default, report/ in the first directory.")] = None,
    animate: Annotated[bool, Option(help="Show a greedy episode of each task.")] = True,
    env: Annotated[str | None, Option(help="MODULE:FACTORY, if the task is your own.")] = None,
) -> None:
    """Compare runs on one HTML page. Also saves its figures as PDF and its table as CSV."""
    from jaxmarl_gp.app.report import report
    from jaxmarl_gp.experiments.config import make_env

    task = make_env(env, {}) if env else None
    print(f"Wrote {report(*directories, out=out, animate=animate, env=task)}")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # importing and tracing make many objects that stay alive
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle_stop_signal)
    if sys.argv[1:] and "--help" not in sys.argv:
        _configure_compiler()
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: list[str]) -> int:
    """The exit status of a command. Bad input gives one line on standard error."""
    try:
        app(arguments, prog_name="jaxmarl-gp", obj=shlex.join(["jaxmarl-gp", *arguments]))
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        if "--traceback" in arguments:
            raise
        from jaxmarl_gp.io.atomic_write import escape_controls

        print(f"jaxmarl-gp: {escape_controls(str(error))}", file=sys.stderr)
    return EXIT_INVALID


def _configure_compiler() -> None:
    # XLA's older CPU emitters, which later releases lack, compile a third faster in less memory.
    if importlib.metadata.version("jax").startswith("0.10."):
        flags = os.environ.get("XLA_FLAGS", "")  # the user's own come last, so they take precedence
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"
    from jaxmarl_gp.training.compilation import enable_compilation_cache

    enable_compilation_cache()


def _handle_stop_signal(number: int, frame: Any) -> None:
    signal.signal(number, signal.SIG_DFL)  # writes are atomic, so a kill is safe too
    os.write(2, b"\nStopping. Finished trials are kept. Press Ctrl-C again to stop at once.\n")
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
