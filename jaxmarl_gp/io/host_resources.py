"""The cores and main memory that this process may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_cores() -> int:
    """The cores that the affinity mask and the control groups allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _read_cgroups("", "cpu.max")
    quotas += _read_cgroups("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def get_host_memory() -> int:
    """The bytes of main memory that the machine, the control groups and `ulimit -v` allow."""
    cgroups = _read_cgroups("", "memory.max") + _read_cgroups("memory", "memory.limit_in_bytes")
    limits = [psutil.virtual_memory().total, *(limit for (limit,) in cgroups)]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(limit - process.memory_info().vms)
    return min(limits)


def validate_memory(subject: str, needed_bytes: int, available_bytes: int, hint: str) -> None:
    if needed_bytes > available_bytes:
        raise ValueError(
            f"{subject} would need about {needed_bytes / 1e9:,.1f} GB, and "
            f"{available_bytes / 1e9:,.1f} GB are available: {hint}"
        )


def _read_cgroups(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files of each control group above this process that sets a limit."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    limits = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller not in controllers.split(","):
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            files = [CGROUP_ROOT / controller / group / name for name in names]
            with contextlib.suppress(OSError, ValueError):  # "max" and -1 mean no limit
                values = [int(word) for file in files for word in file.read_text().split()]
                if min(values) > 0:
                    limits.append(values)
    return limits
