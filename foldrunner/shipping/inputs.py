"""Stamps the files that trials depend on, and tells which inputs of an earlier attempt differ now."""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import importlib.metadata
import math
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from foldrunner.core.store.old_formats import comparable_values
from foldrunner.core.store.usage_files import FileSet, FileVersion, Inputs, InputStore, Value, joined
from foldrunner.core.system.project import stamp
from foldrunner.shipping import sources
from foldrunner.shipping.environment import RUN_OPTIONS
from foldrunner.shipping.observing import listing_digest
from foldrunner.shipping.overwriting import is_a_cache
from foldrunner.shipping.snapshot_file import CallerState

APPENDED = "appended"  # in place of the digest of a file that others may add to as well
_SECONDS_TO_DIGEST = 5.0  # for each call and attempt; files that are left over are known by time and size alone
_LARGEST_DIGESTED = 2**30
_MOST_NAMED = 5
_TRAINED = "{trained}"  # the run whose models an external set is predicted with
_COMPUTED_NAMES = {"getattr", "vars", "globals", "__dict__"}  # code that uses one may read any value of a module
_NOT_THE_TASKS = {"python", "foldrunner", "cloudpickle", "psutil", "nvidia-ml-py", "setuptools"}  # any trial loads them


class Places:
    """Names a file from the data list's or the project's folder, so that it is found again after a move."""

    def __init__(self, places: dict[str, str]) -> None:
        self._folders = {f"{{{name}}}": os.path.join(folder, "") for name, folder in places.items()}

    def name(self, path: str, is_relative: bool = False) -> str:
        for place in (_TRAINED, "{cwd}", "{data}", "{project}") if is_relative else (_TRAINED, "{data}", "{project}"):
            folder = self._folders.get(place)
            if folder and path.startswith(folder):
                return place + path[len(folder) :]
        return path

    def path(self, name: str) -> str:
        place, brace, rest = name.partition("}")
        return self._folders[place + brace] + rest if place + brace in self._folders else name


def content_digest(path: str) -> str:
    """Returns a digest of the file's content, or an empty text if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            if path.endswith(sources.COMMENTED):
                return sources.text_digest(path, file.read())
            digest = hashlib.sha256()
            if path.endswith(".gz"):  # it ends with a checksum of all its content, so the rest need not be read
                digest.update(str(size := file.seek(0, os.SEEK_END)).encode())
                file.seek(max(0, size - 4096))
            while block := file.read(2**18):
                digest.update(block)
            return digest.hexdigest()[:16]
    except OSError:
        return ""


def store_files(store: InputStore, places: Places, versions: list[FileVersion]) -> FileSet:
    """Digests those that are new, smallest first, so that a copy of them can later be shown to be equal."""
    deadline, added = time.monotonic() + _SECONDS_TO_DIGEST, []
    for version in sorted(store.unknown(versions), key=lambda version: version.size):
        is_cheap = 0 <= version.size <= _LARGEST_DIGESTED or (version.size > 0 and version.name.endswith(".gz"))
        if not version.digest and is_cheap and time.monotonic() < deadline:
            path = places.path(version.name)
            digest = content_digest(path)
            if stamp(path) == (version.time, version.size):  # else it is no longer what was read
                version = version._replace(digest=digest)
        added.append(version)
    store.add_versions(added)
    return store.set_of(versions)


def store_listed(store: InputStore, places: Places, listed: Iterable[tuple[str, int, int]]) -> FileSet:
    versions = [FileVersion(places.name(path, is_relative=False), time, size, "") for path, time, size in listed]
    return store_files(store, places, versions)


def changed_inputs(
    store: InputStore, call: CallerState, names: Iterable[str], between_trials: bool
) -> dict[str, list[str]]:
    """Returns what differs now from each of these records, for those that differ at all.

    Args:
        between_trials: Look only at files of which the records hold several versions.
    """
    records = {name: store.read(name) for name in names}

    def versions_of(kind: str) -> list[FileVersion]:
        return list(store.versions(joined(*(getattr(record, kind) for record in records.values()))))

    read, young, listed, listings = map(versions_of, ("read", "young", "listed", "listings"))
    written = {version.name for version in versions_of("written")}
    # A file that is younger than an attempt is its own, unless another had found it there before.
    oldest = {version.name: version.time for version in sorted([*read, *listed], key=lambda one: -one.time)}
    replaced = [version for version in young if version.time >= oldest.get(version.name, math.inf)]
    versions = [version for version in {*read, *listed, *replaced} if version.name not in written]
    if between_trials:
        counts = Counter(version.name for version in (*versions, *listings))
        versions, listings = ([one for one in some if counts[one.name] > 1] for some in (versions, listings))
    places = Places(call.places)
    may_go = {version.name for version in (*listed, *young)}  # the data may be on another machine
    may_go |= {version.name for version in read if version.name.startswith(_TRAINED)}  # as to save space
    outputs = [places.path(name) for name in written | {version.name for version in young}]
    differing = [version for version in versions if _differs(version, places, version.name in may_go)]
    differing += [one for one in listings if _has_other_files(one, places, outputs, store.run_path)]
    outdated, changes = store.set_of(differing), {}
    for name, record in records.items():
        used = joined(record.read, record.young, record.listed, record.listings)
        own = {page: f"{int(mask, 16) & int(used.get(page, '0'), 16):x}" for page, mask in outdated.items()}
        labels = [] if between_trials else _changed_values(record, call)
        labels += _file_labels(list(store.versions(own)), places)
        if labels:
            changes[name] = labels
    return changes


def is_as_left(version: FileVersion, places: Places) -> bool:
    """Tells whether a file still holds what a call wrote to it."""
    now = stamp(places.path(version.name))
    if now is None:
        return False
    return now[1] >= version.size if version.digest == APPENDED else not _differs(version, places, may_go=False)


def _differs(version: FileVersion, places: Places, may_go: bool) -> bool:
    path = places.path(version.name)
    now = stamp(path)
    if now is None:
        is_here = path != version.name  # else it may have been on another machine's own disk
        is_here |= os.path.isdir(os.path.dirname(path)) and not path.startswith((tempfile.gettempdir(), "/dev/shm"))
        return is_here and not may_go and not is_a_cache(version.name, "")
    if now == (version.time, version.size):
        return False
    if not version.digest or (now[1] != version.size and not path.endswith(sources.COMMENTED)):
        return True
    return content_digest(path) != version.digest


def _has_other_files(listing: FileVersion, places: Places, outputs: list[str], run: Path) -> bool:
    name = places.path(listing.name)
    folder, _, pattern = name.partition("\0")
    if is_a_cache(listing.name, "") or listing_digest(name, os.path.join(run, "")) == listing.time:
        return False
    if name == listing.name and not os.path.isdir(folder):  # on another machine's own disk
        return False
    return not fnmatch.filter(outputs, glob.escape(folder) + pattern.replace("**/", "*"))


def _file_labels(versions: list[FileVersion], places: Places) -> list[str]:
    labels = {}
    for version in versions[:_MOST_NAMED]:
        path = places.path(version.name)
        now = None if "\0" in path else stamp(path)
        if "\0" in path:
            labels[path] = "the files that match " + path.replace("\0", "")
        elif now is None:
            labels[path] = f"file {path} (gone)"
        else:
            is_unproven = not version.digest and now[1] == version.size
            labels[path] = f"file {path}" + (" (by its time alone)" if is_unproven else "")
    rest = [f"{len(versions) - _MOST_NAMED:,} more files"] if len(versions) > _MOST_NAMED else []
    return [*labels.values(), *rest]


def _changed_values(record: Inputs, call: CallerState) -> list[str]:
    values = comparable_values(record.values)
    changed = {label for label, digests in values.items() if digests != [call.values.get(label, "")]}
    changed.update(label for label, counts in _differing_values(record, call) if counts)
    return sorted(changed)


def uncompared_values(record: Inputs, call: CallerState) -> set[str]:
    """Returns the labels of the values that differ now, but that come from the clock, the machine or chance."""
    return {label for label, counts in _differing_values(record, call) if not counts}


def _differing_values(record: Inputs, call: CallerState) -> Iterator[tuple[str, bool]]:
    """Yields each value that differs and that the attempt's code could have read, and whether it counts."""
    if record.measured is None:
        return
    words = None if record.words is None else set(record.words)
    for label in record.measured.keys() | call.measured.keys():
        earlier = [Value._make(value) for value in record.measured.get(label, ())]
        current = [Value._make(call.measured[label])] if label in call.measured else []
        if not any(_may_be_read(label, value, words) for value in (*earlier, *current)):
            continue
        if not (earlier and current):  # one caller had not imported the module, which is as good as setting nothing
            if any(value.is_sent for value in (*earlier, *current)):
                yield label, True
            continue
        for then in earlier:
            if then.digest != current[0].digest:
                yield label, _counts(then, current[0])


def _counts(then: Value, now: Value) -> bool:
    """Tells whether a differing value is the caller's doing or the data's. Else the fresh imports differ by chance."""
    return then.fresh == now.fresh or "set" in (then.origin, now.origin) or then.origin == now.origin == "data"


def _may_be_read(label: str, value: Value, words: set[str] | None) -> bool:
    last_name = label.rpartition(".")[2]
    if last_name in RUN_OPTIONS and words is not None and last_name not in words:
        return False
    if words is None:
        return True
    names = value.names.split()
    if value.is_sent and not words.isdisjoint(_COMPUTED_NAMES):  # then it is enough to name the value's module
        names = [name.removeprefix("*") for name in names]
    return not words.isdisjoint(names)


def changed_libraries(records: dict[str, Inputs], import_path: list[str], *, will_run: bool) -> dict[str, list[str]]:
    """Returns the libraries that each record had in another version than is installed.

    That matters only if trials `will_run` with the new version, or some have done so.
    """
    versions: dict[str, set[str]] = {}
    records = {name: record for name, record in records.items() if record.measured is not None}
    for record in records.values():
        for library in record.versions.keys() - _NOT_THE_TASKS:
            versions.setdefault(library, set()).add(record.versions[library])
    installed = {}
    for library, used in versions.items():
        if will_run or len(used) > 1:
            found = importlib.metadata.distributions(name=library, path=import_path)
            installed[library] = next((distribution.version for distribution in found), None)
    changes: dict[str, list[str]] = {}
    for name, record in records.items():
        for library, then in record.versions.items():
            now = installed.get(library)
            if now and _plain_version(now) != _plain_version(then):
                changes.setdefault(name, []).append(f"library {library} (was {then}, is {now})")
    return changes


def _plain_version(version: str) -> str:
    """Returns a version without the punctuation that a folder's name spells in its own way."""
    return re.sub(r"[^0-9a-z]+", ".", version.lower())
