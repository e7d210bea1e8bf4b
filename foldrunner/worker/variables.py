"""Has a say in the changes that the user's code makes to `os.environ`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable

from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import PARENT_CARDS_VARIABLE

_CARDS = "CUDA_VISIBLE_DEVICES"

Filter = Callable[[str, str | None], str | None]  # from the value asked for to the one to set; None is unset


@functools.cache
def filters() -> list[Filter]:
    """Every later change passes through those in this list."""
    active: list[Filter] = []

    class Filtered(type(os.environ)):  # type: ignore[misc]
        def _change(self, name: str, value: str | None) -> None:
            for one in list(active):
                value = one(name, value)
            super().__delitem__(name) if value is None else super().__setitem__(name, value)

        def __setitem__(self, name: str, value: str) -> None:
            self._change(name, value) if isinstance(value, str) else super().__setitem__(name, value)

        def __delitem__(self, name: str) -> None:
            self._change(name, None)

    os.environ.__class__ = Filtered
    return active


def cards_within(leased: str, wanted: str | None, parents: str | None) -> str | None:
    """What a request for cards means inside a lease, or `None` if it cannot be met there."""
    if wanted is None or wanted == parents:  # the parent obeyed this line of the script, and picked among them
        return leased
    cards, entries = leased.split(","), [entry.strip() for entry in wanted.split(",")]
    if entries in ([""], ["-1"]) or set(entries) <= set(cards):
        return wanted
    if all(entry.isdigit() and int(entry) < len(cards) for entry in entries):
        return ",".join(cards[int(entry)] for entry in entries)
    return None


def pin_cards(folder: AttemptFolder) -> None:
    """Scripts often choose a card themselves, which would put every trial on that one, unwatched."""
    leased = os.environ.get(_CARDS, "")

    def keep_to_lease(name: str, value: str | None) -> str | None:
        if name != _CARDS:
            return value
        within = cards_within(leased, value, os.environ.get(PARENT_CARDS_VARIABLE))
        if within is None and leased:
            with contextlib.suppress(OSError):
                folder.leave_notice(
                    f"A trial sets {_CARDS}={value}, which is ignored: foldrunner gives each trial its card. "
                    "To choose the cards, set that variable before you start the run."
                )
        return leased if within is None else within

    filters().append(keep_to_lease)
