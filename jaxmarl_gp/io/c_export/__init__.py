"""A distilled policy as C99 source that needs only libm."""

import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import ArrayLike

from jaxmarl_gp.action_encoding import get_choice_counts
from jaxmarl_gp.io.atomic_write import open_atomic
from jaxmarl_gp.learners.distilled_policy import DistilledPolicy

FILE_NAMES = ("policy.h", "policy.c")


def write_c_source(policy: DistilledPolicy, directory: Path, names: Sequence[str] = ()) -> None:
    """Write policy.h and policy.c. `names` of the state columns go in a comment."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["array"] = _format_array
    spec = policy.layout.spec
    variables = {
        **policy._asdict(),
        "spec": spec,
        "offsets": np.cumsum(policy.layout.sizes),
        "is_angle": np.isin(range(spec.state_dim), spec.angles).astype(int),
        "choice_counts": get_choice_counts(spec),
        "max_rank": max(len(gp.metric) for gp in (policy.gp, *(policy.observer or ())[:1])) or 1,
        # Without *, /, ? and \, a name can neither end the comment nor continue its line.
        "names": [re.sub(r"[^\w .,:()\[\]%+-]", "_", str(name), flags=re.ASCII) for name in names],
    }
    sources = [environment.get_template(f"{name}.jinja").render(variables) for name in FILE_NAMES]
    directory.mkdir(parents=True, exist_ok=True)
    for name, source in zip(FILE_NAMES, sources, strict=True):
        with open_atomic(directory / name) as file:
            file.write(source.encode())


def _format_array(values: ArrayLike) -> str:
    """A row-major initializer with exact values. C has no empty arrays, so those hold a 0."""
    numbers = [repr(value) for value in np.ravel(values).tolist()] or ["0"]
    lines = [", ".join(numbers[start : start + 4]) for start in range(0, len(numbers), 4)]
    return f"{{{lines[0]}}}" if len(lines) == 1 else "{\n    " + ",\n    ".join(lines) + "\n}"
