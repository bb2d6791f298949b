import importlib.metadata
import os
import runpy
from pathlib import Path

import pytest

# Before JAX is imported, so that the tests and the processes that they start share their compiles.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
# The workers occupy all cores, where BLAS's spinning threads slow factorizations 10 to 20 times.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most of the tests' time is compiling, which these flags shorten. Later releases lack the second.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jax").startswith("0.10."),
)

import jax

from jaxmarl_gp.training.compilation import release_excess_programs

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a script in this process, which shares its compiled programs. Returns what it wrote."""
    monkeypatch.syspath_prepend(SCRIPTS)

    def run(name, *parts):
        monkeypatch.setattr("sys.argv", [name, *parts, "--quick", "--out", str(tmp_path)])
        runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
        return {path.name for path in tmp_path.iterdir()}

    return run


@pytest.fixture
def x64():
    """Float64 for a test of pure functions. High-level calls must be right without it."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compiles():
    """The names of the programs that are compiled, or read from the cache, during the test."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    yield
    release_excess_programs(headroom=12_000)  # between modules, and not within a test
