"""Turns an attempt's journal into the two records that its result names: of its code, and of its inputs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from time import time as clock
from typing import Any

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import (
    MISSING,
    PATTERNS_LABEL,
    PREPARE,
    THE_SCRIPT,
    AttemptSpec,
    Code,
    CodePart,
    Result,
    file_label_of,
    function_label,
)
from foldrunner.core.store.usage_files import FileVersion, Inputs, InputStore, Value, joined
from foldrunner.core.system.project import path_from, stamp
from foldrunner.core.system.provenance import installed_versions
from foldrunner.shipping import sources, syntax
from foldrunner.shipping.digest import is_secret_name
from foldrunner.shipping.environment import ARGUMENTS, VARIABLE, is_of_the_place
from foldrunner.shipping.inputs import APPENDED, Places, store_files
from foldrunner.shipping.observing import hidden_folder
from foldrunner.shipping.overwriting import is_a_cache, judged_by_overwrites
from foldrunner.shipping.snapshot import CodeAtCall, is_config
from foldrunner.shipping.snapshot_file import Snapshot

_SCRIPTS = (".py", ".sh", ".bash", ".r", ".R", ".jl", ".m", ".lua", ".pl", ".js", ".bat", ".cmd", ".ps1")
_CLOCK_SKEW_SECONDS = 60
_SHELL_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_SHELL_WORD = re.compile(r"[\w./-]+\.\w+")

Entries = dict[str, dict[str, list[Any]]]  # a journal by kind of entry, and then by name


class StoredCall:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.call = snapshot.call()
        self.code = CodeAtCall(self.call.places["project"], snapshot.content)
        self.places = Places(self.call.places)


class UsageRecords:
    def __init__(self, folder: RunFolder) -> None:
        self.store = InputStore(folder)
        self._folder = folder
        self.stored_call = functools.cache(lambda name: StoredCall(Snapshot(folder.payload_file(name))))

    def settle(self, attempt: AttemptFolder) -> Result | None:
        """Returns the attempt's result, after completing it from the journal if the parent was killed first."""
        result, spec, journal = attempt.result(), attempt.spec_if_sound(), attempt.journal()
        if spec is None or not journal.exists() or (result and result.inputs):
            return result
        result = result or Result("cancelled", error="the run was killed while it was running")
        result = replace(result, code=spec.code, overrides=spec.overrides, input_digest=spec.trial.input_digest)
        with contextlib.suppress(OSError):
            result = self.complete(attempt, spec, result)
            attempt.write_result(result)
            journal.remove()
        return result

    def variables(self, snapshot: str | None) -> dict[str, str]:
        return self.stored_call(snapshot).call.variables if snapshot else {}

    def store_result(self, attempt: AttemptFolder, spec: AttemptSpec, result: Result) -> Result:
        with contextlib.suppress(OSError):
            result = self.complete(attempt, spec, result)
        attempt.write_result(result)
        if result.inputs:
            attempt.journal().remove()
        return result

    def complete(self, attempt: AttemptFolder, spec: AttemptSpec, result: Result) -> Result:
        if spec.snapshot is None:
            return result
        entries: Entries = defaultdict(dict)
        for kind, name, *details in attempt.journal().new_entries():
            entries[kind].setdefault(name, details)
        used = _Usage(entries, spec, self.stored_call(spec.snapshot), self._folder.code(spec.code))
        code, inputs = used.code(), used.inputs(self.store)
        prepared = self._folder.trial(PREPARE.id).attempts()[-1:] if spec.has_shared else []
        earlier = [attempt.trial.attempt(spec.builds_on)] if spec.builds_on else []
        for other in (*prepared, *earlier):
            theirs = self.settle(other)
            their_code = (theirs and theirs.code) or (other.spec_if_sound() or spec).code
            code = _joined_code(code, self._folder.code(their_code), used.call)
            if theirs and (other in prepared or entries["own file"]):
                inputs = _joined_inputs(inputs, self.store.read(theirs.inputs))
        result = judged_by_overwrites(attempt, result, entries["overwrote"])
        if not entries["unseen"]:  # else a compiler may have read them
            result = replace(result, unread_params=attempt.unread_params(spec))
        return replace(result, code=self._folder.write_code(code), inputs=self.store.write(inputs))


class _Usage:
    def __init__(self, entries: Entries, spec: AttemptSpec, call: StoredCall, planned: Code) -> None:
        self.call = call
        self._entries, self._spec, self._planned = entries, spec, planned
        self._shell_variables: set[str] = set()
        self._code_files: set[str] = set(spec.task.script)
        has_all_ended = entries["began"].keys() <= entries["ended"].keys()
        # A Python that the hooks have not reached, as when a script sets PYTHONPATH anew, may have run anything.
        is_unseen = any(path.endswith(".py") and path not in entries["code"] for path in entries["passed"])
        self._has_other_python = (
            is_unseen or bool(entries["other python"]) or not (entries["code"] or spec.task.payload)
        )
        self._saw_all = has_all_ended and not entries["unseen"] and not self._has_other_python

    def _ran(self, *kinds: str) -> dict[str, set[str]]:
        """The top-level definitions in which something ran, by file."""
        ran = defaultdict(set)
        for kind in kinds:
            for place in self._entries[kind]:
                path, definition, _ = place.rsplit(":", 2)
                ran[path].add(definition)
        return ran

    def code(self) -> Code:
        ran = self._ran("ran", "ran while loading")
        code = self._parts_of_the_script(ran)
        for label, path in self._files().items():
            parts = self._as_it_ran(label, path)
            if self._saw_all and path in self._entries["code"]:
                counted = {label, *(function_label(name, label) for name in ran[path])}
                parts = {one: part for one, part in parts.items() if one in counted}
            code |= parts
            self._code_files.add(path)
        return code

    def _parts_of_the_script(self, ran: dict[str, set[str]]) -> Code:
        """Returns what the plan counts, and the script's functions that ran although nothing names them."""
        spare = self.call.call.spare_functions
        code = {}
        for label, part in self._planned.items():
            if not part.path and part.digest != MISSING and file_label_of(label) != THE_SCRIPT:
                code[label] = part
        for file in self._spec.task.script:
            labels = [function_label(name, THE_SCRIPT) for name in ran[file] if f"function {name}" not in code]
            code |= {label: CodePart(spare[label]) for label in labels if label in spare}
        return code

    def _files(self) -> dict[str, str]:
        """The paths of the project's code, by label."""
        entries = self._entries
        files = {file_label_of(label): part.path for label, part in self._planned.items() if part.path}
        found = {sources.module_label(name): path for name, (path,) in entries["module"].items()}
        scripts = [path for path in (*entries["read"], *entries["passed"]) if path.endswith(_SCRIPTS)]
        others = [*entries["code"], *scripts]
        others += self._named_by_shell_scripts([*files.values(), *others])
        for path in others if self._has_other_python else ():
            if path.endswith(".py") and path not in entries["code"]:
                finder = sources.ModuleFinder([os.path.dirname(path), self._spec.task.cwd])
                imported = finder.project_code(sources.imports_of("file", path))
                found = {label: str(part.path) for label, part in imported.items()} | found
        for path in sorted(set(others) - {*files.values(), *found.values(), *self._spec.task.script}):
            found[f"file {path_from(self.call.code.root, path)}"] = path
        # Libraries generate modules in temporary folders and caches.
        for label, path in found.items():
            if self.call.snapshot.stamp(path) or (
                os.path.isfile(path) and not (self._was_written(path) or self._is_young(path))
            ):
                files[label] = path
        return files

    def _named_by_shell_scripts(self, paths: list[str]) -> list[str]:
        """A shell keeps no journal, so here its text has to do. The Pythons that it starts keep their own."""
        queue = [path for path in paths if path.endswith((".sh", ".bash"))]
        for script in queue:  # grows as it goes
            if script.endswith(".py"):
                continue
            lines = (self.call.code.content(script) or b"").decode(errors="replace").splitlines()
            text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
            self._shell_variables.update(_SHELL_VARIABLE.findall(text))
            for word in _SHELL_WORD.findall(text):
                # As in "$HERE/steps/prepare.sh", of which the path from the script's folder is left.
                path = os.path.normpath(os.path.join(os.path.dirname(script), re.sub(r"^[A-Z_]*/", "", word)))
                if path.endswith(_SCRIPTS) and path not in queue and os.path.isfile(path):
                    queue.append(path)
        return queue

    def _as_it_ran(self, label: str, path: str) -> Code:
        entries, at_call = self._entries, self.call.snapshot.stamp(path)
        seen = entries["code"].get(path) or entries["read"].get(path) or entries["passed"].get(path)
        then = tuple(seen[:2]) if seen else None
        if then is None and (
            self._has_other_python or not path.endswith(".py")
        ):  # read by a program that keeps no journal
            then = stamp(path)
        if path in entries["served"] or then is None or then == at_call:
            return self.call.code.file(label, path)
        if then == stamp(path):
            return self.call.code.file_on_disk(label, path)
        return {label: CodePart(syntax.short_hash("replaced", str(then)), path)}

    def _first_stamp(self, path: str) -> tuple[int, ...] | None:
        seen = (self._entries[kind].get(path) for kind in ("read", "code", "passed", "named"))
        return next((tuple(one[:2]) for one in seen if one), None)

    def _was_written(self, path: str) -> bool:
        entries = self._entries
        if path in entries["wrote"]:
            return True
        is_only_named = path not in entries["read"] and (path in entries["named"] or path in entries["passed"])
        if is_only_named and self._is_young(path):
            return True
        may_be_output = is_only_named or path in entries["may write"] or path in entries["passed"]
        return may_be_output and self._first_stamp(path) not in (None, stamp(path))

    def _is_young(self, path: str) -> bool:
        """Tells whether a file is younger than the attempt, whose native code may have written it unseen."""
        seen = self._first_stamp(path)
        return bool(seen and self._spec.started < seen[0] / 1e9 < clock() + _CLOCK_SKEW_SECONDS) and not is_config(path)

    def _is_a_librarys(self, path: str) -> bool:
        """Tells whether a path is in a hidden folder that the user has not named, which a library renews at will."""
        folder = hidden_folder(path)
        if folder is None or folder in self._entries["hidden folder"]:
            return False
        return folder not in map(hidden_folder, self.call.call.places.values())

    def _listings(self) -> list[FileVersion]:
        """A library's listing counts only where the attempt went on to read the folder's files."""
        folders_read = {
            str(folder) + os.sep
            for path in {*map(os.path.dirname, self._entries["read"])}
            for folder in Path(path, "_").parents
        }
        return [
            FileVersion(self.call.places.name(name, is_relative=True), digest, -1, "")
            for name, (digest, is_users) in self._entries["listing"].items()
            if (is_users or name.partition("\0")[0] in folders_read) and not self._is_a_librarys(name)
        ]

    def _as_left(self, path: str, is_relative: bool) -> FileVersion:
        """Names a file that was written. Its state counts only for a call, whose script may go on to read it."""
        name, entries, now = self.call.places.name(path, is_relative), self._entries, stamp(path)
        is_its_own = path in entries["wrote"] or path in entries["may write"]
        if not (now and is_its_own and self._spec.task.is_isolated_call) or is_a_cache(path, self._spec.task.cwd):
            return FileVersion(name, 0, -1, "")
        if any(entries["wrote"].get(path, ())):
            return FileVersion(name, 0, now[1], APPENDED)
        return FileVersion(name, *now, "")

    def inputs(self, store: InputStore) -> Inputs:
        """Returns what the attempt used beside the files that `code` has found."""
        entries, call, places = self._entries, self.call.call, self.call.places
        passed = {path: [*seen, False] for path, seen in entries["passed"].items() if seen}
        named = {path: seen for path, seen in entries["named"].items() if not path.endswith(_SCRIPTS)}
        read, young, written = [], [], set(entries["wrote"])
        for path, (time, size, is_relative) in (named | passed | entries["read"]).items():
            if self._was_written(path):
                written.add(path)
            elif path not in self._code_files and not self._is_a_librarys(path) and os.path.exists(path):
                version = FileVersion(places.name(path, is_relative), time, size, "")
                content = self.call.snapshot.content(path) if path in entries["served"] else None
                if content is not None:
                    time, size = self.call.snapshot.stamp(path) or (0, 0)
                    version = FileVersion(version.name, time, size, sources.text_digest(path, content))
                if self._is_young(path):
                    young.append(version)
                else:
                    read.append(version)
        left = {self._as_left(path, one) for path in written if os.path.exists(path) for one in (True, False)}
        variables = [name for name in (*entries["variable"], *self._shell_variables) if not is_of_the_place(name)]
        if self._spec.trial.input_digest:  # a Hydra sweep reruns what has changed, and a new secret is no reason to
            variables = [name for name in variables if not is_secret_name(name)]
        labels = [VARIABLE + name for name in variables] + ([ARGUMENTS] if entries["arguments"] else [])
        if self._spec.task.kind == "command":  # its line is part of its code
            labels = [label for label in labels if label != ARGUMENTS]
        labels += [label for label in call.values if label != ARGUMENTS and not label.startswith(VARIABLE)]
        words = {word for kind in ("ran", "ran while loading") for (one,) in entries[kind].values() for word in one}
        versions: dict[str, str] = {}
        for python, (libraries,) in entries["python"].items():
            versions |= {"python": python} | installed_versions(libraries)
        has_test_cases = self._spec.trial.is_prepare or self._spec.split.stage == "refit"
        return Inputs(
            values={label: [call.values.get(label, "")] for label in sorted(labels)},
            read=store_files(store, places, read),
            written=store_files(store, places, sorted(left)),
            young=store_files(store, places, young),
            listings=store_files(store, places, self._listings()),
            lost_writes=entries["lost writes"].get("", [[]])[0],
            listed=joined(call.listed, call.listed_for_test) if has_test_cases else call.listed,
            places=call.places,
            versions=versions,
            words=sorted({*words, *call.words}) if self._saw_all else None,
            measured={label: [value] for label, value in call.measured.items()},
        )


def _joined_code(own: Code, earlier: Code, call: StoredCall) -> Code:
    """Returns the code of an attempt that goes on from what another left: a checkpoint, or the value of `prepare`."""
    code = dict(own)
    spare = {label: CodePart(digest) for label, digest in call.call.spare_functions.items()}
    current = call.code.refreshed(earlier) | spare | own
    for label, part in earlier.items():
        if label != PATTERNS_LABEL:  # those only read the log
            now = current[label]
            # What one version began and another finished is equal to neither.
            code[label] = now if part.digest == now.digest else replace(now, digest=f"{part.digest[:16]}+")
    return code


def _joined_inputs(own: Inputs, earlier: Inputs) -> Inputs:
    labels = sorted({*own.values, *earlier.values})
    knows_words = own.words is not None and earlier.words is not None
    measured = dict(own.measured or {})
    for label, values in (earlier.measured or {}).items():
        distinct = {Value._make(value) for value in (*measured.get(label, ()), *values)}
        measured[label] = [*sorted(distinct)]
    return replace(
        own,
        measured=measured,
        values={label: sorted({*own.values.get(label, ()), *earlier.values.get(label, ())}) for label in labels},
        read=joined(own.read, earlier.read),
        written=joined(own.written, earlier.written),
        young=joined(own.young, earlier.young),
        listings=joined(own.listings, earlier.listings),
        listed=joined(own.listed, earlier.listed),
        words=sorted({*(own.words or ()), *(earlier.words or ())}) if knows_words else None,
    )
