"""Finds swept parameters that no trial read, as when the grid says `learning_rate` and the task asks for `lr`.

Configs that differ only in those ran the same experiment, so none of them may be named the winner.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any


def swept_in_vain(params: Mapping[str, Mapping[str, Any]], unread: Mapping[str, Collection[str]]) -> list[str]:
    """Returns the parameters that no config read, if two configs differ in nothing else.

    Args:
        params: The parameters of each config.
        unread: For each config, the parameters that none of its done trials read. One without an entry may read any.
    """
    names: set[str] = set()
    read: set[str] = set()
    for config, given in params.items():
        names.update(given)
        read.update(name for name in given if name not in unread.get(config, ()))
    if names == read:
        return []
    first_alike: dict[str, Mapping[str, Any]] = {}
    found: set[str] = set()
    for given in params.values():
        # By repr, as 1 equals True and 1.0. The ellipsis stands for a parameter that a config lacks.
        first = first_alike.setdefault(repr([given.get(name, ...) for name in sorted(read)]), given)
        found.update(name for name in names - read if repr(given.get(name, ...)) != repr(first.get(name, ...)))
    return sorted(found)
