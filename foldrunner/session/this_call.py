"""Fixes, once for a call, the code and inputs that all its attempts get, and that earlier ones are compared with."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from foldrunner.core.options.checks import is_instance
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.store import old_formats
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder, content_name
from foldrunner.core.store.records import (
    MISSING,
    THE_SCRIPT,
    Code,
    CodePart,
    Manifest,
    Result,
    TaskSpec,
    changed_parts,
    function_label,
)
from foldrunner.core.store.sets import run_of
from foldrunner.core.store.usage_files import FileSet, Value
from foldrunner.core.system.project import is_installed, project_root, stamp
from foldrunner.data.cases import Cases
from foldrunner.data.listed_files import listed_files
from foldrunner.errors import listing, warn
from foldrunner.session.plan import Plan
from foldrunner.shipping import sources
from foldrunner.shipping.digest import Digester, beside_the_values
from foldrunner.shipping.environment import (
    ARGUMENTS,
    VARIABLE,
    arguments_digest,
    variable_digests,
    variables_set_by_the_program,
)
from foldrunner.shipping.inputs import Places, changed_inputs, changed_libraries, store_listed, uncompared_values
from foldrunner.shipping.snapshot import CodeAtCall, copy_project
from foldrunner.shipping.snapshot_file import CallerState, Copy, drop_copies, snapshot_content
from foldrunner.shipping.usage import UsageRecords

_Stamps = Iterable[tuple[str, int, int]]  # each file's path, time and size


class ThisCall:
    """Holds the code, values and files of the present call, and compares earlier attempts with them.

    It writes nothing until `store`, so that a refusal costs nothing.
    """

    def __init__(self, folder: RunFolder, options: Options, policy: Policy) -> None:
        self._options = (options, policy)
        self.records = UsageRecords(folder)
        self.has_begun = False
        self.call = CallerState()
        self.code = CodeAtCall(os.getcwd(), lambda path: None)
        self._folder = folder
        self._copies: dict[str, Copy] = {}
        self.sent: list[str] = []  # the names of the caller's values that differ from a fresh import
        self._used_later: set[str] = set()  # the labels of what the caller uses after the call
        self._translations: dict[str, Code] = {}
        self._listed: _Stamps = ()
        self._listed_for_test: _Stamps = ()
        self._name: str | None = None
        self._content: list[bytes] = []
        self._is_to_store = False

    def begin(self, plan: Plan) -> None:
        task, self.has_begun = plan.task.spec, True
        root = root_of(task)
        places = {"cwd": task.cwd, "project": root}
        if plan.cases and plan.cases.datalist:
            places["data"] = os.path.abspath(plan.cases.datalist.root)
        if trained := run_of(self._folder):
            places["trained"] = str(trained.path)
        parts = [planned.measured for planned in (plan.prepare, plan.task) if planned]
        values = (
            {ARGUMENTS: arguments_digest(task.argv, root, *self._options)}
            | _digests_beside_identity(plan.cases)
            | plan.task.measured.switches
        )
        self.call = CallerState(places, values, *variables_set_by_the_program())
        for measured in parts:
            self.call.measured.update(measured.values)
            self.call.words.extend(sorted(measured.words))
            for name, digest in measured.spare_functions.items():
                self.call.spare_functions[function_label(name, THE_SCRIPT)] = digest
        self.sent = sorted({name for measured in parts for name in measured.sent})
        self._used_later = set(plan.task.measured.used_later)
        self._listed, self._listed_for_test = _files_of_data_and_test(plan)
        loaded = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)]
        known = [file for file in loaded if isinstance(file, str) and file.endswith(".py") and not is_installed(file)]
        self._take_snapshot(task, plan.task.code | (plan.prepare.code if plan.prepare else {}), known)

    def begin_resume(self, old: Manifest) -> None:
        """Begins a resume. The stored values and variables stay, and modules are taken anew."""
        self.has_begun = True
        self.call = CallerState({"cwd": old.task.cwd, "project": root_of(old.task)})
        self.call.values[ARGUMENTS] = arguments_digest(old.task.argv, root_of(old.task), *self._options)
        before = None
        with contextlib.suppress(OSError):
            before = self.records.stored_call(old.snapshot) if old.snapshot else None
        if before:
            values = {label: digest for label, digest in before.call.values.items() if not label.startswith(VARIABLE)}
            self.call = replace(before.call, values=values, places=before.call.places | self.call.places)
            if unset := [name for name in self.call.secrets if name not in os.environ]:
                warn(f"The program had set {listing(unset)}. Secrets are not stored: set those that trials need.")
            self._listed = self._stamped_anew(self.call.listed)
            self._listed_for_test = self._stamped_anew(self.call.listed_for_test)
        self._take_snapshot(old.task, self._folder.code(old.code), [])
        code = self._folder.code(old.code)
        if changed_parts(code, self.code.refreshed(code)):
            # No import has measured the edited modules. Data that is sent may hide the edit, so it is always compared.
            sent = {}
            for label, stored in self.call.measured.items():
                value = Value._make(stored)
                if value.is_sent:
                    sent[label] = value._replace(origin="set") if value.origin == "sent data" else value
            self.call = replace(self.call, measured={**sent})

    def _stamped_anew(self, files: FileSet) -> _Stamps:
        places = Places(self.call.places)
        paths = [places.path(one.name) for one in self.records.store.versions(files)]
        return ((path, *now) for path in paths if (now := stamp(path)))

    def go_on(self, name: str) -> None:
        """Adopts a stored snapshot, as a sweep's later batches do with that of the first."""
        if name == self._name:
            return
        stored, self._content = self.records.stored_call(name), []
        self.has_begun, self._name, self.call, self.code = True, name, stored.call, stored.code

    def _take_snapshot(self, task: TaskSpec, code: Code, loaded: list[str]) -> None:
        root = self.call.places["project"]
        self.call.values.update(variable_digests(self.call.variables, root))
        known = [*(part.path for part in code.values() if part.path), *task.script]
        folders = [*map(os.path.dirname, task.script), task.cwd, root, *task.import_path]
        self._copies = copies = copy_project([*known, *map(os.path.abspath, loaded)], folders, task.argv)
        self.code = CodeAtCall(root, lambda path: copies[path].content if path in copies else None)
        self._is_to_store = True

    def store(self) -> str | None:
        """Stores the call's snapshot, and returns its name."""
        old_formats.write_translations(self._folder, self._translations)
        self._translations = {}
        if self._is_to_store:
            store, places = self.records.store, Places(self.call.places)
            self.call = replace(
                self.call,
                listed=store_listed(store, places, self._listed),
                listed_for_test=store_listed(store, places, self._listed_for_test),
            )
            self._content = snapshot_content(self.call, self._copies)
            self._name, self._is_to_store = content_name(*self._content), False
        if self._name and self._content:  # each time, as another call drops it while this one waits for a queue
            self._folder.write_payload(self._name, self._content)
        return self._name

    def drop_copies(self) -> None:
        with contextlib.suppress(OSError):
            drop_copies(self._folder, self._name)

    def lost_writes(self, names: Iterable[str | None]) -> list[str]:
        """Returns what the caller goes on to use, and trials have changed in their own copies."""
        changed = {label for name in set(names) for label in self.records.store.read(name).lost_writes}
        return sorted(changed & self._used_later)

    def settle(self, attempt: AttemptFolder) -> Result | None:
        return self.records.settle(attempt)

    def changed_inputs(self, names: Iterable[str | None], *, between_trials: bool = False) -> dict[str, list[str]]:
        return changed_inputs(self.records.store, self.call, {name for name in names if name}, between_trials)

    def changed_libraries(self, names: Iterable[str | None], task: TaskSpec, *, will_run: bool) -> dict[str, list[str]]:
        if task.kind == "command":  # it may run in any environment
            return {}
        records = {name: self.records.store.read(name) for name in names if name}
        return changed_libraries(records, task.import_path, will_run=will_run)

    def uncompared(self, names: Iterable[str | None]) -> set[str]:
        return {label for name in set(names) for label in uncompared_values(self.records.store.read(name), self.call)}

    def with_observed(self, code: Code, records: Iterable[Code]) -> Code:
        """Adds what attempts reached by a computed name or path, and marks what they had and this call has not."""
        observed = {label: part for record in records for label, part in record.items() if label not in code}
        files = {label: part for label, part in observed.items() if part.path}
        spare = self.call.spare_functions
        others = {label: CodePart(spare.get(label, MISSING)) for label in observed.keys() - files.keys()}
        return self.code.refreshed(files) | others | code

    def translate_old_records(self, old: Manifest, new: Manifest, code: Code, prepare_code: Code) -> None:
        """Has the folder read an earlier release's records of code as if this release had written them."""

        def file_now(label: str, part: CodePart) -> tuple[str, Code]:
            path = self.code.counterpart(part)
            return sources.file_part(label, path).digest, self.code.file(label, path)

        now = old_formats.Now(new, code, prepare_code, self.call.spare_functions, file_now)
        self._translations = old_formats.translate_code(self._folder, old, now)

    def move_since(self, old: Manifest) -> tuple[str, str]:
        """The project's folder at that call, and now."""
        then = root_of(old.task)
        with contextlib.suppress(OSError):
            then = self.records.stored_call(old.snapshot).code.root if old.snapshot else then
        return then, self.code.root

    def has_moved(self, inputs: str | None) -> bool:
        """Whether the project or the data list is elsewhere than when this record was made."""
        then = self.records.store.read(inputs).places
        return any(then[place] != self.call.places.get(place) for place in then.keys() - {"cwd"})


def root_of(task: TaskSpec) -> str:
    return project_root(next(map(os.path.dirname, task.script), task.cwd))


def _files_of_data_and_test(plan: Plan) -> tuple[_Stamps, _Stamps]:
    """Returns the files that the data names and those that the test cases name, which outdate only the refit."""
    cases = plan.with_test.cases if plan.with_test else plan.cases
    if cases is None:
        return (), ()
    test = next((split.val for split in plan.further_splits if split.stage == "refit"), None)
    if test is None or not test.size:
        return listed_files(cases), ()
    return listed_files(cases, np.setdiff1d(np.arange(cases.count), test)), listed_files(cases, test)


def _digests_beside_identity(cases: Cases | None) -> dict[str, str]:
    """Digests what the data's identity leaves out, such as a frame's index, which may be all that names the images."""
    digests = {}
    if cases and is_instance(cases.data, "pandas", "DataFrame"):
        digests["the data's index"] = Digester().digest(cases.data.index.to_numpy())
    if cases and (parts := beside_the_values(cases.data)):
        digests["the data's mask or categories"] = Digester().digest(parts)
    return digests
