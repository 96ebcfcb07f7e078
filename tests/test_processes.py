"""The memory limit, from mock control group files."""

from types import SimpleNamespace

import pytest

from gaitlib import processes

GB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (
            "0::/slurm/job_7/step_0/task_0",
            {
                "slurm/memory.max": 64 * GB,
                "slurm/job_7/memory.max": 16 * GB,
                "slurm/job_7/step_0/task_0/memory.max": "max",
                "slurm/job_8/memory.max": GB,
            },
            16 * GB,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/other/memory.limit_in_bytes": GB,
                "memory/slurm/job_7/memory.limit_in_bytes": 8 * GB,
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            },
            8 * GB,
        ),
        ("0::/", {"memory.max": 4 * GB}, 4 * GB),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2 * GB}, 2 * GB),
        ("0::/user", {"user/memory.max": "max"}, 256 * GB),
        (None, {}, 256 * GB),
    ],
    ids=["slurm-v2", "slurm-v1", "container-v2", "container-v1", "unlimited", "not-linux"],
)
def test_memory_is_the_least_cgroup_limit(tmp_path, monkeypatch, membership, limits, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=256 * GB))
    monkeypatch.setattr(processes, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(processes, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert processes.memory() == expected
