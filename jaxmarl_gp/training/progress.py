"""A progress bar on a terminal, and an occasional line in a log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import rich.console
import rich.progress

LINE_INTERVAL_SECONDS = 10


@contextlib.contextmanager
def open_progress_bar(enabled: bool, total: int, done: int) -> Iterator[Callable[[int], None]]:
    """A function that any thread may call with the number of trials that it has just finished."""
    if not enabled:
        yield lambda trial_count: None
        return
    console, lock = rich.console.Console(stderr=True, highlight=False), threading.Lock()
    start = time.monotonic()
    next_line = [start, start]  # for a compile, and for a trial
    compile_depth = 0  # tracing, lowering and compiling, in all threads
    bar = rich.progress.Progress(
        "{task.description:9}",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
    )
    task = bar.add_task("trials", total=total, completed=done)
    if done:
        console.print(f"{done}/{total} trials were done before")

    def report(trial_count: int, compile_change: int = 0) -> None:
        nonlocal done, compile_depth
        with lock:
            done, compile_depth = done + trial_count, max(0, compile_depth + compile_change)
            if not bar.disable:
                activity = "compiling" if compile_depth else "trials"
                bar.update(task, completed=done, description=activity)
            elif (now := time.monotonic()) >= next_line[is_trial := trial_count > 0]:
                console.print(
                    f"{done}/{total} trials in {now - start:.0f} s" if is_trial else "compiling"
                )
                next_line[is_trial] = now + LINE_INTERVAL_SECONDS

    def make_listener(compile_change: int) -> Any:
        def listen(event: str, value: float, **details: Any) -> None:
            if event.startswith("/jax/core/compile/"):
                report(0, compile_change)

        return listen

    with contextlib.ExitStack() as stack:
        jax.monitoring.register_scalar_listener(on_start := make_listener(1))
        stack.callback(jax.monitoring.unregister_scalar_listener, on_start)
        jax.monitoring.register_event_duration_secs_listener(on_end := make_listener(-1))
        stack.callback(jax.monitoring.unregister_event_duration_listener, on_end)
        if not bar.disable:
            stack.enter_context(bar)
            console.show_cursor()  # or a second Ctrl-C would leave it hidden
        yield report
