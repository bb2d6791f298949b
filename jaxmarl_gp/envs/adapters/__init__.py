"""Adapters from and to other libraries' environments. Each library is an optional extra."""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from types import ModuleType


def import_extra(module: str, extra: str | None = None) -> ModuleType:
    """Import an optional library, or name the extra that installs it (by default `module`)."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{module} is not installed: pip install 'jaxmarl-gp[{extra or module}]'"
        )
    if module in sys.modules:
        return importlib.import_module(module)
    # Importing JaxMARL replaces both streams, which would silence a notebook. This restores them.
    with (
        contextlib.redirect_stdout(sys.stdout),
        contextlib.redirect_stderr(sys.stderr),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module="glfw")  # no display is needed without rendering
        return importlib.import_module(module)
