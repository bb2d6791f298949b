"""Atomic file replacement, directory locks, and the errors of stored files."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import pandas as pd

SWEEP_FILE, LOCK_FILE = "sweep.json", ".lock"
REPLACE_RETRY_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)  # seconds


class CorruptFileError(ValueError):
    """A stored file cannot be parsed, or fails validation."""


class DirectoryConflictError(ValueError):
    """A directory holds something other than the requested run."""


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` only after all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:  # exclusive creation never follows a symlink
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial, path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename with retries, since Windows cannot replace a file while a reader has it open."""
    for delay in REPLACE_RETRY_DELAYS:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


def make_subdirectory(path: Path) -> None:
    """Create a directory whose name the user did not choose, so it must not redirect writes."""
    if path.is_symlink():
        raise ValueError(f"{path} is a symbolic link: remove it, or choose another directory")
    path.mkdir(exist_ok=True)


@contextlib.contextmanager
def wrap_parse_errors(path: Path, hint: str = "") -> Iterator[None]:
    """Convert any exception from parsing `path` into a `CorruptFileError` that names it."""
    try:
        yield
    except (MemoryError, CorruptFileError):
        raise
    except Exception as error:  # a corrupt archive can raise nearly any type
        cause = escape_controls(f"missing {error}" if type(error) is KeyError else str(error))
        raise CorruptFileError(f"{path} is corrupt ({cause}){hint}") from error


def escape_controls(string: str) -> str:
    """The string with each non-printable character as its Python escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in string)


def write_json(path: Path, data: Any) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(data, indent=1).encode())


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """A string that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    with open_atomic(path) as file:
        table.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True).to_csv(file, index=False)


def read_json(path: Path) -> Any:
    content = path.read_bytes()
    with wrap_parse_errors(path):
        return json.loads(content)


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create the directory and hold its write lock, which the OS releases if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    # A sweep holds one lock for all its runs.
    owner = directory.parent if (directory.parent / SWEEP_FILE).exists() else directory
    if (lock_file := owner / LOCK_FILE).is_symlink():
        lock_file.unlink()
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"{directory} is in use by a running job: wait, or choose another directory. If no job "
            f"is running, delete {lock_file}"
        ) from None
    with lock:
        yield
