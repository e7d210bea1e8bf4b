"""Calls SLURM's programs, and reads its variables and signals."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from foldrunner.errors import SlurmError

WARNING_SIGNAL = "USR2"  # that SLURM is asked to send ahead of the time limit
LOG_PATTERN = "task-%a.%N.log"  # by node, so that no two hosts append to one file
_FINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
# squeue shows a flag, such as SIGNALING or REQUEUE_HOLD, in place of the state. So no test names RUNNING.
ENDING_STATES = {*_FINAL_STATES, "COMPLETING"}
_WAITING_STATES = {"PENDING", "EXPEDITING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
# What describes the caller's own allocation, or would filter or redirect one of the programs.
_DROPPED_PREFIXES = (
    *("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SACCT_", "SINFO_"),
    *("PMI_", "PMIX_"),
)
_DROPPED = {
    *("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES"),
    *("MASTER_ADDR", "MASTER_PORT", "SUBMITIT_EXECUTOR"),
    "WANDB_SERVICE",  # a socket of the caller, which a job cannot reach
}
# How the programs find the controller, and prove who calls.
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET", "SLURM_SACK_KEY", "SLURM_SACK_JWKS"}
_PROFILE_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint", "wckey")
_ROW_END = "|end\n"  # a folder's name may hold a line break


@dataclass(frozen=True)
class QueuedTask:
    """Describes an array task as the controller does, which forgets the task some minutes after its end."""

    job: str
    index: int
    state: str
    end: float | None
    node: str
    reason: str
    dependencies: list[str]  # those that are not met yet, as sbatch takes them
    folder: str

    @property
    def id(self) -> str:
        return f"{self.job}_{self.index}"

    @property
    def has_ended(self) -> bool:
        return self.state in _FINAL_STATES

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING_STATES

    def waits_for_any(self, jobs: Collection[str]) -> bool:
        return any(after_end_of(job) in self.dependencies for job in jobs)


@dataclass(frozen=True)
class Site:
    """Holds the parts of a cluster's configuration that bear on a run."""

    name: str | None = None
    largest_array: int = 1001
    hides_jobs: bool = False  # of one user from another


@dataclass(frozen=True)
class OwnTask:
    """Identifies the array task that this process runs."""

    id: str
    index: int
    restarts: int

    @classmethod
    def from_environment(cls) -> OwnTask:
        job, index = os.environ["SLURM_ARRAY_JOB_ID"], int(os.environ["SLURM_ARRAY_TASK_ID"])
        return cls(f"{job}_{index}", index, int(os.environ.get("SLURM_RESTART_COUNT", "0")))


def warning_lead(request: str) -> int | None:
    """Returns the seconds in a value of sbatch's --signal, or `None` if the value asks for another signal."""
    found = re.fullmatch(f"B:(?:SIG)?{WARNING_SIGNAL}@([1-9][0-9]*)", request)
    return int(found[1]) if found else None


def after_end_of(*jobs: str) -> str:
    """Returns a dependency on the end of the jobs. With `afterok`, a failure would leave a job pending for ever."""
    return ":".join(["afterany", *jobs])


def sbatch_path() -> str | None:
    return shutil.which("sbatch")


def own_user() -> int:
    if sys.platform != "win32":
        return os.getuid()
    return -1  # a dry run works anywhere


def default_cluster() -> str | None:
    return os.environ.get("SLURM_CLUSTERS")


def default_partition() -> str | None:
    return os.environ.get("SBATCH_PARTITION")


def _outside_environment() -> dict[str, str]:
    """Returns the environment without the variables of an allocation that the caller is in."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not (name.startswith(_DROPPED_PREFIXES) or name in _DROPPED)
    }
    job = os.environ.get("SLURM_JOB_ID")
    if job and job in environment.get("TMPDIR", ""):  # it is removed when that job ends
        del environment["TMPDIR"]
    return environment


def _call(*argv: str, cluster: str | None, script: str = "", timeout: float | None = 30, **variables: str) -> str:
    environment = _outside_environment() | variables | ({"SLURM_CLUSTERS": cluster} if cluster else {})
    try:
        done = subprocess.run(
            argv,
            input=os.fsencode(script),
            capture_output=True,
            env=environment,
            timeout=timeout,
            start_new_session=True,  # Ctrl-C must not cut a submission in half
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} gave no answer in {timeout} s") from None
    except OSError as error:
        raise SlurmError(f"{argv[0]} cannot be run here: {error.strerror}") from None
    if done.returncode:
        output = done.stderr.decode(errors="replace").strip()
        raise SlurmError(output or f"{argv[0]} exited with status {done.returncode}")
    return os.fsdecode(done.stdout)


def submit(script: str, folder: Path, options: Mapping[str, object], cluster: str | None) -> str:
    """Submits a script that starts in `folder`, and returns the job's id. `options` are those that the script sets."""
    # sbatch lets these variables beat the script, so they may only fill in what the script leaves open.
    unset = [f"SBATCH_{name.upper()}" for name in _PROFILE_DEFAULTS if name not in options]
    defaults = {name: os.environ[name] for name in unset if name in os.environ}
    argv = ["sbatch", "--parsable", f"--chdir={folder}"]
    if "export" not in options:  # here, since a site's default of NONE may beat the script
        argv.append("--export=ALL")
    if options.get("output") == LOG_PATTERN:  # SLURM would take a % in the folder's name for part of the pattern
        argv.append(f"--output={str(folder).replace('%', '%%')}/{LOG_PATTERN}")
    output = _call(*argv, cluster=cluster, script=script, timeout=None, **defaults)
    ids: list[str] = re.findall(r"^(\d+)(?:;\S+)?$", output, re.MULTILINE)
    if not ids:
        raise SlurmError(f"sbatch named no job: {output.strip()}")
    return ids[-1]


def may_be_submit_limit(refusal: SlurmError) -> bool:
    """Says whether sbatch may have refused a job for the number of jobs.

    One message covers the limits on number, size and time. Most versions name the limit on the line before.
    """
    if "accounting/QOS policy" not in str(refusal):
        return False
    named = re.search(r"\b(?:Assoc|QOS|Max)[A-Z]\w+", str(refusal))
    return named is None or "Submit" in named[0]


def queue(user: int, cluster: str | None) -> list[QueuedTask]:
    """Lists all array tasks of a user in one request. Unlike sacct, squeue needs no accounting and does not lag."""
    output = _call(
        *("squeue", "--noheader", "--all", "--array", "--states=all", f"--user={user}"),
        f"--format=%F|%K|%T|%e|%N|%r|%E|%Z{_ROW_END.strip()}",
        cluster=cluster,
        SLURM_TIME_FORMAT="%s",
    )
    tasks = []
    for row in re.sub(r"\ACLUSTER: .*\n", "", output).split(_ROW_END)[:-1]:
        job, index, state, end, node, reason, dependency, folder = row.split("|", 7)
        if index.isdigit():
            # From such as `afterany:12_*(unfulfilled),singleton(unfulfilled)`, or `(null)`.
            dependencies = list(filter(None, re.sub(r"(_\*)?\(\w+\)", "", dependency).split(",")))
            ends = float(end) if end.isdigit() else None
            tasks.append(QueuedTask(job, int(index), state, ends, node, reason, dependencies, folder))
    return tasks


def accounted_states(jobs: Collection[str], cluster: str | None) -> dict[str, str]:
    """Returns the final states of the jobs' tasks by id, from sacct. A cluster without accounting gives none."""
    with contextlib.suppress(SlurmError):
        argv = ("sacct", "--noheader", "--allocations", "--parsable2", "--format=JobID,State")
        output = _call(*argv, f"--jobs={','.join(jobs)}", cluster=cluster, timeout=5)
        found = re.findall(r"^(\d+_\d+)\|([A-Z_]+)", output, re.MULTILINE)
        return {task: state for task, state in found if state in _FINAL_STATES}
    return {}


def cancel(jobs: Collection[str], cluster: str | None, *, only_pending: bool = False) -> None:
    if jobs:
        states = ["--state=PENDING"] if only_pending else []
        _call("scancel", "--quiet", *states, *jobs, cluster=cluster)


def stop_waiting_for(jobs: Collection[str], task: QueuedTask, cluster: str | None) -> None:
    """Lifts a task's dependencies on `jobs`, and keeps its other dependencies."""
    lifted = set(map(after_end_of, jobs))
    others = ",".join(one for one in task.dependencies if one not in lifted)
    _call("scontrol", "update", f"JobId={task.id}", f"Dependency={others}", cluster=cluster)


def requeue(task: str) -> None:
    _call("scontrol", "requeue", task, cluster=None)


def seconds_left(task: str) -> float | None:
    """Returns the time until SLURM ends a task: infinite if unknown, and `None` if the task is being ended already."""
    try:
        argv = ("squeue", "--noheader", "--states=all", f"--jobs={task}", "--format=%T %e")
        state, end = _call(*argv, cluster=None, timeout=5, SLURM_TIME_FORMAT="%s").split()
    except (SlurmError, ValueError):
        return math.inf
    if state in ENDING_STATES:
        return None
    return max(0.0, int(end) - time.time()) if end.isdigit() else math.inf


def may_be_preempted(task: str) -> bool:
    """Says whether a running task is in the grace time of a preemption, or squeue cannot tell."""
    try:
        argv = ("squeue", "--noheader", f"--jobs={task}", "--Format=PreemptTime")
        return _call(*argv, cluster=None, timeout=5, SLURM_TIME_FORMAT="%s").strip().isdigit()
    except SlurmError:
        return True


def site(cluster: str | None) -> Site:
    """Reads a cluster's configuration.

    Falls back on the usual limits and no name: a dry run needs no cluster, and sbatch says what is wrong.
    """
    try:
        output = _call("scontrol", "show", "config", cluster=cluster)
    except SlurmError:
        return Site()
    settings = dict(re.findall(r"^(\w+) *= *(.*)$", output, re.MULTILINE))
    limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", output)
    largest = max(1, min(map(int, limits), default=Site.largest_array))
    return Site(settings.get("ClusterName"), largest, "jobs" in settings.get("PrivateData", ""))


def default_cpus_per_gpu(partition: str | None, cluster: str | None) -> int:
    """Returns the DefCpuPerGPU of a partition (or of the default one), else that of the cluster, else 0."""
    try:
        rows = _call("scontrol", "--oneliner", "show", "partition", cluster=cluster).splitlines()
        config = _call("scontrol", "show", "config", cluster=cluster)
    except SlurmError:
        return 0
    wanted = f"PartitionName={partition.partition(',')[0]}" if partition else "Default=YES"
    own = "".join(row for row in rows if wanted in row.split())
    found = re.search(r"DefCpuPerGPU *= *(\d+)", f"{own}\n{config}")
    return int(found[1]) if found else 0


def cpus_of_smallest_node(partition: str | None, cluster: str | None) -> int | None:
    argv = ["sinfo", "--noheader", "--exact", "--format=%c"]
    if partition:
        argv.append(f"--partition={partition}")
    try:
        output = _call(*argv, cluster=cluster)
    except SlurmError:
        return None
    return min(map(int, re.findall(r"^\d+", output, re.MULTILINE)), default=None)


def block_warning_signal() -> None:
    """Makes SLURM's warning stay pending, for `watching_for_warning` to find. Must run before any thread starts.

    Trials inherit this, so a warning to the whole job does not kill them.
    """
    if sys.platform != "win32":
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])


@contextlib.contextmanager
def watching_for_warning() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether SLURM has warned this task.

    As a preempted job's grace time begins, SLURM signals its steps but not its script. Trials in a step would die
    of that, so an idle step takes the signal instead. Where no step can start, the script's own warning remains.
    """
    argv = ["srun", "--overlap", "--nodes=1", "--ntasks=1", "--gres=none", "--job-name=lookout", "sleep", "365d"]
    step = None
    with contextlib.suppress(OSError):
        step = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def was_warned() -> bool:
        if sys.platform != "win32":
            signalled = (128 + signal.SIGTERM, 128 + signal.SIGUSR2)  # as srun reports it
            return signal.SIGUSR2 in signal.sigpending() or (step is not None and step.poll() in signalled)
        return False

    try:
        yield was_warned
    finally:
        if step:
            step.kill()  # ends srun; the step itself ends with the job
            step.wait()
