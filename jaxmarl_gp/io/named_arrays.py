"""Pytrees as arrays named by key path, and compressed archives of such arrays."""

import io
import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.io.atomic_write import open_atomic

# None stands for a subtree that is absent.
NamedArrays = dict[str, Any]


def flatten_tree(tree: Any, prefix: str) -> NamedArrays:
    """The leaves in NumPy, with names such as `prefix.field.0`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None)
    return {
        _join_path(prefix, path): leaf if leaf is None else np.asarray(_unwrap_key(leaf))
        for path, leaf in leaves
    }


def unflatten_tree(template: Any, arrays: NamedArrays, prefix: str) -> Any:
    """The tree that was flattened, given one with the same structure, shapes and kinds of dtype.

    Raises:
        ValueError: If an array is missing, unknown, or different from the template's.
    """
    unused = {name: arrays[name] for name in arrays if name.partition(".")[0] == prefix}

    def is_absent(path: Any, _: Any) -> bool:
        return arrays.get(_join_path(prefix, path), ()) is None

    def restore(path: Any, expected: Any) -> Any:
        if (name := _join_path(prefix, path)) not in unused:
            raise ValueError(f"the array {name!r} is missing")
        if (array := unused.pop(name)) is None:
            return None
        if _is_key(expected):
            array = jax.random.wrap_key_data(array, dtype=expected.dtype)
        elif array.dtype.kind != expected.dtype.kind:
            raise ValueError(f"{name!r} must have dtype {expected.dtype}, got {array.dtype}")
        if array.shape != expected.shape:
            raise ValueError(f"{name!r} must have shape {expected.shape}, got {array.shape}")
        return array

    tree = jax.tree.map_with_path(restore, template, is_leaf=is_absent, is_leaf_takes_path=True)
    if unused:
        raise ValueError(f"the array {min(unused)!r} is unknown")
    return tree


def get_subtree(arrays: NamedArrays, prefix: str) -> NamedArrays:
    """The arrays under `prefix`, with names relative to it."""
    names = (name for name in arrays if f"{name}.".startswith(f"{prefix}."))
    return {name[len(prefix) + 1 :]: arrays[name] for name in names}


def write_archive(file: Path, index: Mapping[str, Any], arrays: NamedArrays) -> None:
    """Write an .npz file whose member `index` is JSON, and lists all other members."""
    present = {name: array for name, array in arrays.items() if array is not None}
    index = {**index, "arrays": [*present], "absent": [n for n in arrays if n not in present]}
    with open_atomic(file) as opened:
        np.savez_compressed(opened, allow_pickle=False, index=json.dumps(index).encode(), **present)


def read_archive(
    archive: zipfile.ZipFile, only: Collection[str] | None = None
) -> tuple[dict[str, Any], NamedArrays]:
    """The index, and all arrays or `only` some."""

    def read_member(name: str) -> np.ndarray:
        # Unlike `np.load`, `read` always reaches the member's end, where its CRC-32 is verified.
        return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

    index = json.loads(read_member("index").item())
    names = {*index["arrays"], *["results"] * bool(index["columns"])}  # format 1 omits "results"
    arrays = {name: read_member(name) for name in names if only is None or name in only}
    return index, dict.fromkeys(index.get("absent", ())) | arrays


def _join_path(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip(".")


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
