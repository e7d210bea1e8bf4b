"""Decides how an attempt ended, from what it wrote and what the parent saw."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from foldrunner.core.options.credentials import Credentials
from foldrunner.core.options.units import format_budget, format_size
from foldrunner.core.scheduler.attempt import Attempt
from foldrunner.core.scheduler.recovery import SKIPPED_BATCHES
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.events import Account, lowest_cap, may_have_ended_by_an_error, on_card
from foldrunner.core.store.logs import last_lines, memory_failure, with_remedy
from foldrunner.core.store.records import FAILED, OUT_OF_MEMORY, RESTART_STATUS, Result
from foldrunner.core.system.host_memory import kills_by_the_system
from foldrunner.core.system.processes import Exit, has_aborted, what_killed

_TORCHS_OWN_ERROR = re.compile(r"CUDA out of memory|torch\S*\.OutOfMemoryError")
_USAGE_ERROR = re.compile(r"^(?:\S+: error|Error): (.*)", re.MULTILINE)  # of argparse or Click
_FLAG_WITH_A_VALUE = re.compile(r"(unrecognized|ignored explicit|unexpected extra) arguments?\W*(True|False|$)")
_MOST_QUOTED = 300  # characters of a log's line
_NO_PREDICTIONS = "it saved no predictions: call trial.save_predictions(values), with one value per case of trial.val"


def judge(attempt: Attempt, ended: Exit) -> Result:
    accounts = attempt.folder.accounts() if attempt.spec.cards else []
    result = _outcome(attempt, ended, accounts)
    must_have_predicted = result.status == "done" and attempt.spec.split.stage == "test"
    if must_have_predicted and not attempt.folder.trial.predictions_file.exists():
        result = Result("error", error=_NO_PREDICTIONS)
    restart = attempt.folder.checkpoint_state().restart
    if restart and (result.status == "cancelled" or ended.returncode == RESTART_STATUS):
        result = replace(result, status="cancelled", error=restart)
    elif _was_killed(result, ended) and kills_by_the_system() > attempt.kills_before:
        result = replace(
            result, status="ram_oom", error="the system ran out of host memory and killed one of its processes"
        )
    if _went_on_without_a_batch(attempt.folder, result, is_restart=bool(restart)):
        result = replace(result, status="gpu_oom", error=SKIPPED_BATCHES, metrics={}, patterns=None)
    usage = attempt.usage
    peak_gpu, needed_gpu = gpu_peak_and_need(usage.peaks_by_card, accounts)
    peak_ram = usage.peak_ram
    if result.resident_peak:
        high_water, mapped_files = result.resident_peak
        peak_ram = max(peak_ram or 0, high_water - max(mapped_files, usage.peak_mapped_files))
    error = result.error
    if error and result.status == "error" and not result.patterns:
        output = "\n".join(_ends_of_logs(attempt.folder, 12))
        if attempt.command and ended.returncode:
            error = _with_last_words(error, attempt, output if ended.returncode == 2 else "")
        error = with_remedy(error, output)
    if result.status in FAILED and not result.patterns:
        _append_rank_logs(attempt.folder)
    if result.status == "gpu_oom" and not attempt.stopped and attempt.spec.gpu_budget:
        cap = lowest_cap(card for account in accounts for card in account.cards)
        error = f"{error} [peak {format_size(peak_gpu)}, budget {format_budget(attempt.spec.gpu_budget, cap)}]"
    caught = [account.errors_survived if result.status == "gpu_oom" else account.errors for account in accounts]
    return replace(
        result,
        error=error,
        seconds=attempt.seconds,
        peak_gpu_bytes=peak_gpu,
        peak_ram_bytes=peak_ram,
        needed_gpu_bytes=needed_gpu,
        allocator_ooms=sum(caught),
        resident_peak=None,
        overrides=attempt.spec.overrides,
        input_digest=attempt.spec.trial.input_digest,
    )


def gpu_peak_and_need(peaks_by_card: Mapping[int, int], accounts: Sequence[Account]) -> tuple[int | None, int | None]:
    """Returns the highest peak on any card, with and without torch's idle cache. NVML may have missed torch's own."""
    highest = needed = 0
    for card in {*peaks_by_card, *(one.card for account in accounts for one in account.cards)}:
        processes = on_card(accounts, card)
        peak = max([peaks_by_card.get(card, 0), *(one.peak_reserved for one in processes)])
        cache = sum(one.peak_reserved - one.peak_allocated for one in processes)
        highest = max(highest, peak)
        if len(processes) == 1:  # of several, each one's figure includes the others' cache
            needed = max(needed, processes[0].peak_allocated + processes[0].outside_torch)
        needed = max([needed, peak - cache, *(one.peak_allocated for one in processes)])
    return highest or None, needed or None


def _went_on_without_a_batch(folder: AttemptFolder, result: Result, is_restart: bool) -> bool:
    """Tells whether a result, or a checkpoint that the next attempt would load, comes after a skipped batch."""
    if result.status == "done" or result.patterns is not None:  # it ran to its end
        return bool(folder.events.values("out of memory"))
    return (is_restart or result.status in OUT_OF_MEMORY) and "survived" in folder.events.values("out of memory")


def last_pythons_failure(events: Sequence[Mapping[str, Any]]) -> str | None:
    """Returns how a Python process under a command's shell failed, unless another was started afterwards.

    `events` are the starts and the ends of the command's Python processes. A background job counts only if its end is
    the last event, since a monitor may fail or be killed without harm.
    """
    failure, last_started = None, None
    waited_for = set()
    for event in events:
        if event.get("is_first"):  # the shell has become this process, whose status is the command's
            return None
        if event.get("is_waited_for"):
            waited_for.add(event["pid"])
            failure, last_started = None, event["pid"]
        elif "error" in event and (event["pid"] in waited_for or event is events[-1]):
            failure = failure or event["error"]
            if event["pid"] == last_started:
                last_started = None
    return failure or ("was killed" if last_started else None)


def _with_last_words(error: str, attempt: Attempt, usage_output: str) -> str:
    """Adds what a failed command has said of its arguments in `usage_output`, or else the last words of its log."""
    usage = _USAGE_ERROR.search(usage_output)
    lines = [line for line in last_lines(attempt.folder.log, 12, width=None) if any(map(str.isalpha, line))]
    if not (usage or lines):
        return error
    credentials = Credentials(attempt.job.params, shlex.join(attempt.spec.task.argv), os.environ)
    error = f"{error}: {credentials.hide(usage[1] if usage else lines[-1]).strip()[:_MOST_QUOTED]}"
    if usage and _FLAG_WITH_A_VALUE.search(usage[1]):
        error += ". A flag that takes no value is swept as in {--augment}, with augment=true,false."
    return error


def _was_killed(result: Result, ended: Exit) -> bool:
    """Tells whether a SIGKILL hit the process itself, one under a shell, or a loader worker."""
    if result.status not in ("crashed", "error"):
        return False
    return ended.returncode in (-9, 128 + 9) or "killed by signal: Killed" in (result.error or "")


def _outcome(attempt: Attempt, ended: Exit, accounts: Sequence[Account]) -> Result:
    if ended.error:
        return Result("error", error=f"it could not be started: {ended.error}")
    written = None if ended.interrupted else attempt.folder.result()
    has_refused = any(card.refusals for account in accounts for card in account.cards)
    if written and written.status == "error":
        return replace(written, status=memory_failure(written.error or "", has_refused) or "error")
    if written:
        return written
    if ended.interrupted or (attempt.stopped and ended.returncode is None):
        status, reason = attempt.stopped or ("crashed", "it was stopped by a SIGTERM from outside foldrunner")
        return Result(status, error=reason)
    is_command, failure = attempt.command is not None, None
    if attempt.command and ended.returncode == 0:
        if attempt.folder.has_handled_sigterm():
            return Result("crashed", error="it exited after a SIGTERM, so its numbers may be of unfinished training")
        failure = last_pythons_failure(attempt.folder.events.values("python"))
        if failure is None:
            return attempt.command.result()

    tail = _ends_of_logs(attempt.folder, 200 if is_command else 20)
    if killer := what_killed(ended.returncode or 0):
        result = Result("crashed", error=f"it was killed by {killer}")
    elif failure:
        result = Result("error", error=f"its last Python process {failure}, though the command exited with 0")
    elif is_command:
        result = Result("error", error=f"it exited with status {ended.returncode}")
    else:
        result = Result("crashed", error=f"it exited with status {ended.returncode} and left no result")
    # Native code aborts when it is refused memory, so then the log may tell more.
    is_explained = killer is not None and not has_aborted(ended.returncode or 0)
    if is_explained or attempt.recorder.error_that_ended_it() == "error":
        return result
    if any(account.errors for account in accounts) and not may_have_ended_by_an_error(accounts):
        tail = [line for line in tail if not _TORCHS_OWN_ERROR.search(line)]  # it printed those, and went on
    for line in reversed(tail):
        if status_from_log := memory_failure(line, has_refused):
            return Result(status_from_log, error=f"{result.error}: {line.strip()}")
    return result


def _ends_of_logs(folder: AttemptFolder, count: int) -> list[str]:
    return [line for log in (*folder.rank_logs(), folder.log) for line in last_lines(log, count)]


def _append_rank_logs(folder: AttemptFolder) -> None:
    """Copies the end of each rank's log to the main log, since a failure's cause may be in any of them."""
    for log in folder.rank_logs():
        with contextlib.suppress(OSError), open(folder.log, "a", encoding="utf-8") as file:
            print(f"The end of {log.name}:", *last_lines(log, 50), sep="\n", file=file)
