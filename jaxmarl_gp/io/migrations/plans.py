"""The plans that `CPT` stored up to release 0.3.1, in the current layout."""

import numpy as np

from jaxmarl_gp.io.named_arrays import NamedArrays

OUTWARD_FLAG = ".moves_outward"


def migrate_outward_flags(arrays: NamedArrays) -> NamedArrays:
    """A flag selected the outward policy with equal weights on all dimensions."""
    migrated = dict(arrays)
    for name in arrays:
        if (prefix := name.removesuffix(OUTWARD_FLAG)) != name:
            dims = arrays[f"{prefix}.subspace.dims"]
            migrated[f"{prefix}.outward_weights"] = np.full(len(dims), migrated.pop(name), float)
    return migrated
