"""Keeps calls in a run folder, each as a trial with a task of its own, and has the scheduler run them.

A `Session` has one task and one set of options for all its trials. Here each call is compared with its own earlier
attempts, and is the source of a scheduler in the thread that makes it. Threads share the cards by leases, as runs do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import shutil
import sys
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from foldrunner import __version__
from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import AUTO, Options, Policy
from foldrunner.core.run.executor import Work
from foldrunner.core.run.feed import Feed
from foldrunner.core.run.local import clear_the_way, open_local
from foldrunner.core.run.source import Request, Source
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.scheduler.lasting_pool import LastingProcessPool
from foldrunner.core.scheduler.recovery import names_a_fault
from foldrunner.core.store import files
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.mapped import Chunks
from foldrunner.core.store.records import (
    OUT_OF_MEMORY,
    Code,
    Config,
    Manifest,
    Result,
    SplitInfo,
    TaskSpec,
    TrialRef,
    changed_parts,
)
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.core.store.usage_files import InputStore
from foldrunner.core.system import retry_if_in_use
from foldrunner.core.system.locks import FileLock
from foldrunner.core.system.project import stamp
from foldrunner.core.system.provenance import provenance
from foldrunner.errors import FolderError, TaskError, TrialFailed, listing
from foldrunner.session.plan import Plan
from foldrunner.session.resume import Changed, WorkFinder
from foldrunner.session.tasks import PlannedTask
from foldrunner.session.this_call import ThisCall, root_of
from foldrunner.shipping import call_leavings, call_loader, returned
from foldrunner.shipping.call_leavings import Left
from foldrunner.shipping.call_loader import CallFiles, Effects
from foldrunner.shipping.call_packing import scripts_sources
from foldrunner.shipping.inputs import APPENDED, Places, is_as_left
from foldrunner.shipping.packing import Measured, Packer
from foldrunner.shipping.served import Served
from foldrunner.wiring import PARTS

_PARTS = replace(PARTS, loader=call_loader.__name__)
_SPLIT = SplitInfo(0, 0, seed=0)


@dataclass(frozen=True)
class Call:
    """One call of a function, ready to be run.

    Attributes:
        id: The id of its config. An equal call in a later run of the script has the same.
        params: Describe its arguments in tables.
        payload: The pickled function and arguments.
        surroundings: The pickled `Surroundings`.
        code: What its result depends on.
        measured: With this, the project's code is copied for it, and what it reads is recorded.
        libraries: Can be imported ahead of it.
        at_once: How many calls may run beside each other, and so share the cores.
    """

    name: str
    id: str
    params: dict[str, object]
    payload: Chunks
    surroundings: bytes
    seed: int
    code: Code = field(default_factory=dict)
    measured: Measured | None = None
    libraries: list[str] = field(default_factory=list)
    at_once: int = 1

    @property
    def trial(self) -> TrialRef:
        return TrialRef(Config(self.id, self.params, inputs={_SPLIT.name: self.id}), _SPLIT)


@dataclass(frozen=True)
class Ended:
    state: TrialState
    is_loaded: bool = False  # it was finished already
    changed: Collection[str] = ()  # since then
    stopped: str | None = None

    @functools.cached_property
    def effects(self) -> Effects:
        """What the call did besides returning or raising. One that was killed did nothing."""
        file = self.state.latest and CallFiles(self.state.latest).effects
        return pickle.loads(file.read_bytes()) if file and file.exists() else Effects()


@dataclass
class _CallSource(Source[Work]):
    """Asks for one call, and passes on what calls of the same function have needed, also while this one waits."""

    work: Work
    alike: list[Result] | None  # `None` without an automatic budget
    on_each_round: Callable[[], object]
    served: Served
    _passed_on: int = 0

    def ask(self, running: Mapping[str, AttemptFolder]) -> Request[Work]:
        self.on_each_round()
        self.served.answer_waiting()
        fresh = (self.alike or [])[self._passed_on :]
        self._passed_on += len(fresh)
        if not self.work.jobs and not fresh:
            return Request()
        work, self.work = self.work, replace(self.work, jobs=[], note=None, notice=None)
        return Request(replace(work, alike=fresh))

    def tell(self, trial: TrialRef, result: Result) -> None:
        if self.alike is not None and result.status == "done":
            self.alike.append(result)


class _AmongOthers(ThisCall):
    """Compares libraries as for a whole run: the script's loaded calls count too, and so do those that have run."""

    loaded: Collection[str | None] = ()
    has_company = False

    def changed_libraries(self, names: Iterable[str | None], task: TaskSpec, *, will_run: bool) -> Changed:
        return super().changed_libraries({*names, *self.loaded}, task, will_run=will_run or self.has_company)


class CallFolder:
    """A run folder that is locked while any call uses it. Without a path, it is a scratch folder in `parent`."""

    def __init__(self, path: str | os.PathLike[str] | None, parent: str | None = None) -> None:
        self.folder = RunFolder(path or tempfile.mkdtemp(prefix=files.SCRATCH_PREFIX, dir=parent))
        self._is_scratch = path is None
        self._provenance: dict[str, str] | None = None if path else {}
        self._loaded: dict[str, str | None] = {}  # the record of inputs of each call that this process has loaded
        self._has_run = False
        self._met: set[str] = set()  # the ids of this process's calls
        self._written_anew: set[str] = set()  # the files for whose sake a call has run again
        self._mutex = threading.Lock()
        self._users = 0
        self._held = contextlib.ExitStack()
        self._lock: FileLock
        self._writer = ""
        self._snapshots: Counter[str] = Counter()

    def close(self) -> None:
        if self._is_scratch:
            shutil.rmtree(self.folder.path, ignore_errors=True)

    def run(
        self,
        call: Call,
        options: Options,
        policy: Policy,
        observer: Observer,
        served: Served,
        alike: list[Result],
        on_each_round: Callable[[], object],
    ) -> Ended:
        """Runs a call in a fresh process, unless the folder has its result.

        Args:
            alike: The results of done calls of the same function, which tell an automatic budget. Each adds its own.
            on_each_round: It may raise to end the call.
        """
        processes = LastingProcessPool(options.start_method)
        with open_local(options, _PARTS, processes) as runner, self._locked():
            with self._mutex:
                work = self._admit(call, options, policy)
            if not work.jobs:
                self._remove_input(call)  # a caller that was killed as the call ended has left it
                return Ended(work.kept[0], is_loaded=True, changed=self._changed(work))
            served.wake = lambda: processes.wake()  # the scheduler replaces it
            source = _CallSource(work, alike if options.gpu_memory == AUTO else None, on_each_round, served)
            runner = replace(runner, writer=self._writer, beside=call.at_once)
            try:
                stopped = Feed(source, lambda stored: stored, self.folder).run(runner, self._lock, [observer]).stopped
            finally:
                self._remove_input(call)
                with self._mutex:
                    self._snapshots[work.manifest.snapshot or ""] -= 1
            (state,) = read_states(self.folder, work.manifest, as_writer=True)
            if not self._is_scratch:
                call_leavings.watch(self._left_by(state, work.manifest.task, has_just_run=True))
        return Ended(state, stopped=stopped)

    def value_of(self, name: str, ended: Ended, *, names_lack_of_memory: bool) -> Any:
        """Returns a call's value, or raises its exception or a `TrialFailed`.

        Args:
            names_lack_of_memory: Running out of memory raises a `TrialFailed` with the diagnosis, whoever noticed it.
        """
        state, is_pruned = ended.state, ended.effects.is_pruned
        if state.latest is None or (ended.stopped and state.status != "done"):
            raise TrialFailed(f"{name} was not finished: {ended.stopped}.")
        if is_pruned:
            self.folder.drop([state.trial.id])
        is_out_of_memory = state.status in OUT_OF_MEMORY
        own = returned.exception_of(state) if is_pruned or is_out_of_memory or state.status == "error" else None
        if own is not None and not isinstance(own, TaskError) and not (names_lack_of_memory and is_out_of_memory):
            raise _without_our_frames(own)
        try:
            if state.status == "done":
                return returned.value_of(state, name)
            if isinstance(own, TaskError):  # its value cannot be pickled
                raise TrialFailed(f"{name}: {own}\nIts files stay. Log: {state.latest.log}")
            raise TrialFailed(_describe_failure(name, state)) from own
        except TrialFailed:
            self._is_scratch = False  # the error names a file in it
            raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._mutex:
            if not self._users:
                self._lock, self._writer = self._held.enter_context(self.folder.writing()), uuid.uuid4().hex
            self._users += 1
        try:
            yield
        finally:
            with self._mutex:
                self._users -= 1
                if not self._users:
                    self._held.close()
                    self.folder = RunFolder(self.folder.path)  # it remembers files, which may now be deleted

    def _admit(self, call: Call, options: Options, policy: Policy) -> Work:
        """Compares a call with its earlier attempts, and stores it if it has to run."""
        folder = self.folder
        stored = folder.manifest() if folder.has_manifest() else None
        if stored and not stored.task.is_isolated_call:
            raise FolderError(f"{folder.path} holds a run of folds, and no calls. Pass another as {spell('out')}.")
        import_path = [os.path.abspath(entry) for entry in sys.path]
        task = TaskSpec("callable", call.name, os.getcwd(), sys.executable, import_path, list(sys.argv))
        task = replace(task, libraries=call.libraries)
        own = Manifest(0, None, [_SPLIT], [call.trial.config], task, "", asdict(options), __version__)
        self._loaded = {other: inputs for other, inputs in self._loaded.items() if stored and other != call.id}
        this_call = _AmongOthers(folder, options, policy)
        # Under "rerun", it would be too late for a loaded call once a later one turns out to have to run.
        this_call.loaded, this_call.has_company = self._loaded.values(), self._has_run or policy.on_change == "rerun"
        if call.measured:
            planned = PlannedTask(task, call.code, None, None, Packer(None), call.measured)
            this_call.begin(Plan(0, own.configs, [], planned, None, None, False))
        code = this_call.code.pinned(call.code)

        def find_work(policy: Policy) -> Work:
            return WorkFinder(folder, None, own, code, {}, policy, this_call).to_extend_a_call(False)

        work = find_work(policy)
        left = {} if work.jobs else self._left_by(work.kept[0], task)
        missed = self._missed(left)
        if not work.jobs and (missed or not _has_its_files(work.kept[0])):
            work = find_work(replace(policy, rerun="all"))
        self._met.add(call.id)
        if missed:
            why = f"Your script reads what it wrote, and this has been changed or deleted since: {listing(missed)}."
            way_on = "To have it loaded, give each call a file of its own, and leave that as it is."
            work = replace(work, notice=f"{call.name}() runs again. {why} {way_on}")
        elif stored and self._has_other_flags(call, stored):
            why = "Of a Namespace that it passes on, each attribute counts."
            work = replace(work, notice=f"{call.name}() runs, as the kept calls had other arguments. {why}")
        outdated = self._outdated_libraries(work, policy)
        try:
            for state, attempt in work.current_attempts:
                state.folder.make_current(attempt, state.attempts)
            if work.jobs:
                work = self._store(call, work, this_call)
            else:
                call_leavings.watch(left)
                self._loaded[call.id] = work.kept[0].result.inputs
                outdated += [call.id] if self._changed(work) else []
            self._add_to_plan(work, stored, outdated)
        except OSError as error:
            raise FolderError(f"Cannot write the call to {folder.path}: {error.strerror}.") from None
        return work

    def _left_by(self, state: TrialState, task: TaskSpec, *, has_just_run: bool = False) -> dict[str, Left]:
        """Returns the files that a call wrote outside the folder, by path."""
        if state.latest is None:
            return {}
        store, places = InputStore(self.folder), Places({"cwd": task.cwd, "project": root_of(task)})
        left = {}
        for version in sorted(store.versions(store.read(state.result.inputs).written)):
            if version.size >= 0:
                path, is_intact = places.path(version.name), has_just_run or is_as_left(version, places)
                readers = (CallFiles(state.latest).readers,)
                left[path] = Left(version.name, stamp(path), is_intact, version.digest == APPENDED, readers)
        return left

    def _missed(self, left: dict[str, Left]) -> list[str]:
        """Returns the files that a finished call has to write anew. One that it shares is read after each call."""
        spoiled = [path for path in left if not left[path].is_intact]
        self._written_anew.update(path for path in spoiled if call_leavings.is_read(left[path], scripts_sources()))
        return [path for path in spoiled if path in self._written_anew]

    def _has_other_flags(self, call: Call, stored: Manifest) -> bool:
        """Tells whether a call is new, and looks like one of an earlier run but for its parsed arguments."""
        alike = {config.id for config in stored.configs if config.params == call.params}
        return "<Namespace>" in call.params.values() and call.id not in alike and bool(alike - self._met)

    def _changed(self, work: Work) -> list[str]:
        """Returns what differs now for a call that is loaded."""
        result = work.kept[0].result
        inputs = work.manifest.other_inputs.get(result.inputs or "", ())
        return sorted({*changed_parts(self.folder.code(result.code), work.code), *inputs})

    def _outdated_libraries(self, work: Work, policy: Policy) -> list[str]:
        """Returns the calls that were loaded, and had other versions of libraries than this one. It may refuse."""
        changed = {call: work.manifest.other_inputs.get(inputs or "", []) for call, inputs in self._loaded.items()}
        libraries = {call: [one for one in labels if one.startswith("library ")] for call, labels in changed.items()}
        if policy.on_change == "refuse" and (labels := sorted(set().union(*libraries.values()))):
            raise FolderError(
                f"The calls that were loaded from {self.folder.path} came from other inputs. "
                f"Changed: {listing(labels)}.\nPass {spell('on_change', 'rerun')} to make them again, "
                f"{spell('on_change', 'keep')} to keep them marked as mixed, or another folder as {spell('out')}."
            )
        return [call for call in libraries if libraries[call]]

    def _store(self, call: Call, work: Work, this_call: ThisCall) -> Work:
        folder, trial = self.folder, self.folder.trial(call.trial.id)
        if self._lock.supported:  # else they may belong to a run that is alive
            clear_the_way(folder, work.jobs)
        trial.path.mkdir(parents=True, exist_ok=True)
        with files.publishing(trial.input_file, durable=False, private=True) as file:  # a rerun packs it anew
            file.writelines(call.payload)
        files.publish(CallFiles(trial.attempt(1)).surroundings, call.surroundings, durable=False, private=True)
        if self._provenance is None:
            self._provenance = provenance(work.manifest.task.cwd)
        own = replace(work.manifest, code=folder.write_code(work.code), snapshot=this_call.store())
        self._snapshots[own.snapshot or ""] += 1
        self._has_run = True
        folder.want_again([call.trial.id])
        jobs = [replace(job, trial=replace(call.trial, split=replace(_SPLIT, seed=call.seed))) for job in work.jobs]
        return replace(work, manifest=replace(own, provenance=self._provenance), jobs=jobs)

    def _add_to_plan(self, work: Work, stored: Manifest | None, outdated: Collection[str]) -> None:
        """Stores the plan. Calls differ in code by right, so it names none, and gives a mixed call another input."""
        configs = {config.id: config for config in (*(stored.configs if stored else ()), *work.manifest.configs)}
        for call in outdated:
            configs[call] = replace(configs[call], inputs={_SPLIT.name: "changed"})
        plan = stored if stored and not work.jobs else work.manifest
        no_code = stored.code if stored else self.folder.write_code({})
        plan = replace(plan, configs=list(configs.values()), code=no_code, other_inputs={})
        if plan != stored:
            self.folder.payloads_in_use = set(+self._snapshots)
            self.folder.write_manifest(plan)

    def _remove_input(self, call: Call) -> None:
        trial = self.folder.trial(call.trial.id)
        for path in (trial.input_file, CallFiles(trial.attempt(1)).surroundings):  # the first is a copy of the data
            retry_if_in_use(path.unlink, missing_ok=True)

    def forget_parts(self, state: TrialState, labels: Collection[str]) -> None:
        """Takes what has turned out not to matter to a result out of its record of code."""
        assert state.latest
        with self._mutex, contextlib.suppress(OSError):
            code = {label: part for label, part in self.folder.code(state.result.code).items() if label not in labels}
            state.latest.write_result(replace(state.result, code=self.folder.write_code(code)))


def _has_its_files(state: TrialState) -> bool:
    assert state.latest
    return state.folder.outcome_file(state.attempts).exists() and CallFiles(state.latest).effects.exists()


def _without_our_frames(error: BaseException) -> BaseException:
    frames, ours = error.__traceback__, (call_loader.__file__, returned.__file__, contextlib.__file__)
    while frames and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    return error.with_traceback(frames)


def _describe_failure(name: str, state: TrialState) -> str:
    assert state.latest
    result = state.result
    lines = [f"{name}: {state.status}: {result.error}"]
    if result.diagnosis and (state.status in OUT_OF_MEMORY or names_a_fault(result.diagnosis)):
        lines.append(result.diagnosis)
    if state.status == "error" or not CallFiles(state.latest).shown.exists():  # then the log's end was not shown
        lines += [f"  | {line}" for line in last_lines(state.latest.log, 15)]
    return "\n".join([*lines, f"Log: {state.latest.log}"])
