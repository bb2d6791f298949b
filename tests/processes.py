"""Fresh processes that cost little: each is forked from one that has done nothing but import."""

import itertools
import multiprocessing
import os
import sys
import threading

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "scipy.linalg", "jaxmarl_gp.app.console_output"])


def get_exit_status(function, *arguments):
    """Call a module's function in a new process."""
    process = CONTEXT.Process(target=function, args=arguments, daemon=True)
    process.start()
    process.join(240)
    process.kill()
    return process.exitcode


def run_signaled_command(arguments, number, write_count, delay, directory):
    """Run `jaxmarl-gp`, and signal it `delay` seconds after it begins its `write_count`-th file."""
    import jax

    from jaxmarl_gp.app import cli
    from jaxmarl_gp.training import executors

    executors.TRAINING_TO_SAVING_RATIO = 0  # save after every trial, as with a slow learner
    os.dup2(os.open(directory / "errors.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    # A cache of its own, because a kill may truncate an entry.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "cache")
    jax.config.update("jax_compilation_cache_dir", str(directory / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    count = itertools.count(1)

    def on_audit_event(event, details):
        if event == "open" and str(details[0]).endswith(".partial") and next(count) == write_count:
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    sys.addaudithook(on_audit_event)
    sys.argv[1:] = arguments
    cli.main()
