"""The devices and the memory that updates may use."""

from typing import Any

import jax

from jaxmarl_gp.io.host_resources import get_host_memory, validate_memory
from jaxmarl_gp.protocols import Learner, MemoryEstimating
from jaxmarl_gp.types import Spec

GPU_MEMORY_FRACTION = 0.5  # because estimates are rough


def get_accelerators() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform != "cpu"]


def get_working_memory() -> int:
    """The bytes that batches may use: on one GPU, or on the CPU all together."""
    if not (devices := get_accelerators()):
        return get_host_memory()
    # Some allocators and backends report no statistics.
    limits = [(d.memory_stats() or {}).get("bytes_limit") or get_host_memory() for d in devices]
    return int(GPU_MEMORY_FRACTION * min(limits))


def estimate_update_memory(learner: Learner, spec: Spec, row_count: int) -> int:
    """The approximate bytes of one update, if the learner can tell, and else 0."""
    return learner.estimate_memory(spec, row_count) if isinstance(learner, MemoryEstimating) else 0


def validate_update_memory(learner: Learner, spec: Spec, row_count: int) -> None:
    needed = estimate_update_memory(learner, spec, row_count)
    validate_memory(f"a buffer of {row_count:,} rows", needed, get_working_memory(), "use fewer")
