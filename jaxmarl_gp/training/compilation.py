"""JAX's caches of compiled programs, on disk and in memory."""

import contextlib
import os
import time
from pathlib import Path

import jax
import platformdirs
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

VERIFIED_FILE = ".verified"
MAPPINGS_FILE, MAX_MAPPINGS = Path("/proc/self/maps"), 45_000


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled programs on disk, so that later processes do not compile them again.

    Args:
        directory: By default `JAX_COMPILATION_CACHE_DIR`, or else the user's cache directory. If
            it is empty, the cache is disabled.
    """
    if directory is None:
        default = platformdirs.user_cache_dir("jaxmarl-gp")
        directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", default)
    directory = os.path.expanduser(directory)  # noqa: PTH111  # it may be a URL, or empty
    jax.config.update("jax_compilation_cache_dir", directory or None)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    if directory:
        with contextlib.suppress(OSError):  # a missing or read-only cache needs no repair
            _remove_corrupt_entries(Path(directory))


def release_excess_programs(headroom: int = 0) -> None:
    """Unload all compiled programs if their memory mappings are within `headroom` of a limit.

    Each shape of problem adds thousands, and XLA aborts at Linux's default limit of 65,530.
    """
    if MAPPINGS_FILE.exists() and MAPPINGS_FILE.read_bytes().count(b"\n") > MAX_MAPPINGS - headroom:
        jax.clear_caches()


def _remove_corrupt_entries(directory: Path) -> None:
    """JAX never replaces an entry that a killed process truncated. Each is verified once."""
    marker, start = directory / VERIFIED_FILE, time.time()
    verified_until = marker.stat().st_mtime if marker.exists() else 0
    for entry in directory.glob("*-cache"):
        if entry.stat().st_mtime >= verified_until:
            try:
                decompress_executable(entry.read_bytes())
            except Exception:  # its type depends on the compression library
                entry.unlink(missing_ok=True)
    marker.touch()
    os.utime(marker, (start - 1, start - 1))  # file times are coarser than the clock
