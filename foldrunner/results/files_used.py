"""Checks scores against the files that their trials used: two runs with other masks, two configs with one cache."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from foldrunner.core.store.records import Config
from foldrunner.core.store.usage_files import FileVersion, Inputs, InputStore, joined
from foldrunner.results.view import RunView

_MOST_ALIKE = 30  # configs with equal scores whose files are compared


@dataclass(frozen=True)
class ChangedFiles:
    """The files that both runs' data name, and that are not known to have had the same content in both."""

    differing: list[str]
    unproven: list[str]  # written anew with the same size, and too large to have been digested


@dataclass(frozen=True)
class SharedFile:
    """A file that one config wrote and another read, with the same scores as a result."""

    writer: str
    reader: str
    name: str


def _inputs(store: InputStore, view: RunView, config: str) -> list[Inputs]:
    return [store.read(name) for name in {state.result.inputs for state in view.done.get(config, ())}]


def _plain_name(name: str) -> str:
    """Drops the place, such as `{data}`, that a stored name starts with."""
    return name.partition("}")[2] if name.startswith("{") else name


def _listed_versions(view: RunView) -> dict[str, list[FileVersion]]:
    store = InputStore(view.folder)
    listed = joined(*(inputs.listed for config in view.by_config for inputs in _inputs(store, view, config)))
    versions = defaultdict(list)
    for version in store.versions(listed):
        versions[version.name].append(version)
    return versions


def changed_files(one: RunView, other: RunView) -> ChangedFiles:
    ours, theirs = _listed_versions(one), _listed_versions(other)
    found = ChangedFiles([], [])
    for name in sorted(ours.keys() & theirs.keys()):
        pairs = [(a, b) for a in ours[name] for b in theirs[name] if (a.time, a.size) != (b.time, b.size)]
        if any(_are_known_to_differ(a, b) for a, b in pairs):
            found.differing.append(_plain_name(name))
        elif any(not (a.digest and b.digest) for a, b in pairs):
            found.unproven.append(_plain_name(name))
    return found


def _are_known_to_differ(one: FileVersion, other: FileVersion) -> bool:
    if one.digest and other.digest:
        return one.digest != other.digest
    return one.size != other.size


def shared_caches(view: RunView) -> Iterator[SharedFile]:
    """Finds configs that have another's score on every split, and that read a file which the other wrote.

    Either alone is healthy: accuracies tie, and a cache may serve all configs.
    """
    alike: dict[frozenset[tuple[str, float]], list[Config]] = defaultdict(list)
    for config, metric in itertools.product(view.configs, view.metric_names[:1]):
        done = view.done_with(config.id, metric)
        if done and config.requested:
            alike[frozenset((state.trial.split.name, state.result.metrics[metric]) for state in done)].append(config)
    store = InputStore(view.folder)
    for configs in alike.values():
        if len(configs) > 1:
            yield from _shared_among(store, view, configs[:_MOST_ALIKE])


def _shared_among(store: InputStore, view: RunView, configs: list[Config]) -> Iterator[SharedFile]:
    read, written = {}, {}
    for config in configs:
        used = _inputs(store, view, config.id)
        written[config.id] = {version.name for version in store.versions(joined(*(one.written for one in used)))}
        read[config.id] = {version.name for version in store.versions(joined(*(one.read for one in used)))}
    for reader in configs:
        for writer in configs:
            names = (read[reader.id] & written[writer.id]) - written[reader.id]
            if names and _params_read(view, reader) != _params_read(view, writer):
                yield SharedFile(writer.id, reader.id, _plain_name(min(names)))
                break


def _params_read(view: RunView, config: Config) -> dict[str, object]:
    unread = set(config.params).intersection(*(state.result.unread_params for state in view.done[config.id]))
    return {name: value for name, value in view.params(config).items() if name not in unread}
