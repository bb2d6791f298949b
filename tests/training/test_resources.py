import resource
import types

import psutil
import pytest

from jaxmarl_gp.io import host_resources
from jaxmarl_gp.training import compilation, resources
from jaxmarl_gp.training.fingerprint import LearnerScope
from tests.processes import get_exit_status
from tests.tiny import LeastSquaresLearner, Line

VERSION_2 = {"job/memory.max": "5000000", "job/step/memory.max": "max"}
VERSION_2 |= {"job/cpu.max": "max 100000", "job/step/cpu.max": "250000 100000"}
VERSION_1 = {"memory/job/memory.limit_in_bytes": "5000000", "cpu/cpu.cfs_quota_us": "-1"}
VERSION_1 |= {"cpu/cpu.cfs_period_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}
VERSION_1 |= {"cpu/job/cpu.cfs_quota_us": "250000"}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/job/step\n", VERSION_2), ("5:memory:/job\n4:cpu,cpuacct:/job\n", VERSION_1)],
)
def test_control_groups_limit_memory_and_cores(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host_resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (host_resources.get_host_memory(), host_resources.count_cores()) == (5_000_000, 3)


def limit_address_space():
    limit = psutil.Process().memory_info().vms + 10**8
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    assert 0 < host_resources.get_host_memory() <= 10**8


def test_ulimit_limits_memory():
    assert get_exit_status(limit_address_space) == 0


def test_a_gpu_without_statistics_is_bounded_by_the_host(monkeypatch):
    gpu = types.SimpleNamespace(memory_stats=lambda: None)
    monkeypatch.setattr(resources, "get_accelerators", lambda: [gpu])
    assert 0 < resources.get_working_memory() <= host_resources.get_host_memory()


@pytest.mark.skipif(not compilation.MAPPINGS_FILE.exists(), reason="only Linux limits mappings")
@pytest.mark.parametrize(("limit", "expected"), [(0, 1), (10**9, 0)])
def test_programs_are_released_when_their_mappings_pass_the_limit(limit, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(compilation, "MAX_MAPPINGS", limit)
    monkeypatch.setattr("jax.clear_caches", lambda: calls.append(None))
    LearnerScope(LeastSquaresLearner(), Line().spec)
    assert len(calls) == expected
