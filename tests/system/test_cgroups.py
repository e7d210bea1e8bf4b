"""Limits of jobs and containers, read from a folder of made-up /proc and cgroup files."""

import pytest
from support.inside import GIB

from foldrunner.core.system import cgroups, host

NO_V1_LIMIT = 9223372036854771712


@pytest.fixture
def proc(project):
    """Makes /proc/self for a process in `group`, of a hierarchy that is mounted at "sys fs"."""

    def make(version, group, root="/"):
        point = str(project.path / "sys fs").replace(" ", "\\040")
        mounts = "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        if version == 1:  # beside an empty v2, as systemd mounts it
            mounts += f"30 21 0:27 / {project.path}/unified rw - cgroup2 cgroup2 rw\n"
            mounts += f"31 21 0:28 {root} {point} rw shared:9 - cgroup cgroup rw,cpu,memory\n"
            project.write("proc/cgroup", f"5:pids:/other\n4:cpu,memory:{group}\n0::/other\n")
        else:
            mounts += f"30 21 0:27 {root} {point} rw shared:9 master:2 - cgroup2 cgroup2 rw\n"
            project.write("proc/cgroup", f"0::{group}\n")
        return project.write("proc/mountinfo", mounts).parent

    return make


def write_group(project, version, group, limit, used, cache=0, shared=0):
    if version == 1:
        stat = f"inactive_file 0\ntotal_cache {cache + shared}\ntotal_active_file {cache // 2}\n"
        stat += f"total_inactive_file {cache // 2}\n"
        files = {"limit_in_bytes": limit or NO_V1_LIMIT, "usage_in_bytes": used, "stat": stat}
    else:
        stat = f"file {cache + shared}\nshmem {shared}\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
        files = {"max": limit or "max", "current": used, "stat": stat}
    for name, content in files.items():
        project.write(f"sys fs/{group}/memory.{name}", str(content))


@pytest.mark.parametrize("version", [1, 2])
def test_the_ancestor_with_the_least_left_decides_and_use_is_read_anew(project, proc, version):
    own = proc(version, "/user/job/task")
    write_group(project, version, "user/job/task", None, GIB)
    write_group(project, version, "user/job", 8 * GIB, 2 * GIB)
    write_group(project, version, "user", 32 * GIB, 3 * GIB)
    assert cgroups.memory_left(own) == 6 * GIB
    write_group(project, version, "user", 32 * GIB, 31 * GIB)
    assert cgroups.memory_left(own) == GIB
    write_group(project, version, "user", 32 * GIB, 33 * GIB)
    assert cgroups.memory_left(own) == 0


@pytest.mark.parametrize("version", [1, 2])
def test_page_cache_is_room_but_shared_memory_is_not(project, proc, version):
    write_group(project, version, "job", 8 * GIB, 8 * GIB, cache=5 * GIB, shared=2 * GIB)
    assert cgroups.memory_left(proc(version, "/job")) == 5 * GIB


@pytest.mark.parametrize(("version", "group"), [(1, "/docker/abc"), (2, "/docker/abc"), (2, "/")])
def test_a_container_has_its_own_group_at_the_top_of_the_mount(project, proc, version, group):
    write_group(project, version, ".", 4 * GIB, GIB)
    assert cgroups.memory_left(proc(version, group, root=group)) == 3 * GIB


def test_v1_tells_of_a_limit_above_the_mount(project, proc):
    write_group(project, 1, ".", None, GIB)
    project.write("sys fs/memory.stat", f"hierarchical_memory_limit {4 * GIB}\n")
    assert cgroups.memory_left(proc(1, "/pod/abc", root="/pod/abc")) == 3 * GIB


def test_no_limit_is_not_zero(project, proc):
    write_group(project, 2, "job", None, GIB)
    for own in (proc(2, "/job"), project.path / "no proc"):
        assert (cgroups.memory_left(own), cgroups.cpu_quota(own)) == (None, None)


@pytest.mark.parametrize("version", [1, 2])
def test_an_ancestors_cpu_quota_counts(project, proc, version):
    for group, quota in {"job": 250_000, "job/task": None}.items():
        if version == 1:
            project.write(f"sys fs/{group}/cpu.cfs_quota_us", str(quota or -1))
            project.write(f"sys fs/{group}/cpu.cfs_period_us", "100000")
        else:
            project.write(f"sys fs/{group}/cpu.max", f"{quota or 'max'} 100000")
    assert cgroups.cpu_quota(proc(version, "/job/task")) == 3


def test_the_groups_limits_bound_what_the_machine_offers(project, proc, monkeypatch):
    write_group(project, 2, "job", GIB, GIB - 4096)
    project.write("sys fs/job/cpu.max", "50000 100000")
    own = proc(2, "/job")
    for reader in (cgroups.memory_left, cgroups.cpu_quota):
        monkeypatch.setattr(reader, "__defaults__", (own,))
    assert (host.available_bytes(), host.usable_cores.__wrapped__()) == (4096, 1)
