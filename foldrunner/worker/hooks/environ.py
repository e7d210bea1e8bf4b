"""Keeps a trial on its leased GPU.

Many scripts set CUDA_VISIBLE_DEVICES themselves, which would put every trial on one card, unwatched.
"""

from __future__ import annotations

import contextlib
import os

from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import PARENT_CARDS_VARIABLE

_CARDS = "CUDA_VISIBLE_DEVICES"


def cards_within(leased: str, wanted: str, parents: str | None) -> str | None:
    """What a request for cards means inside a lease, or `None` if it cannot be met there."""
    if wanted == parents:  # the parent obeyed this line of the script, and picked among them
        return leased
    cards, entries = leased.split(","), [entry.strip() for entry in wanted.split(",")]
    if entries in ([""], ["-1"]) or set(entries) <= set(cards):
        return wanted
    if all(entry.isdecimal() and int(entry) < len(cards) for entry in entries):
        return ",".join(cards[int(entry)] for entry in entries)
    return None


def pin_cards(folder: AttemptFolder) -> None:
    """Only the value that is given to that one variable changes."""
    leased, parents = os.environ.get(_CARDS, ""), os.environ.get(PARENT_CARDS_VARIABLE)

    def keep_to_lease(wanted: str) -> str:
        within = cards_within(leased, wanted, parents)
        if within is not None:
            return within
        if leased:
            with contextlib.suppress(OSError):
                folder.leave_notice(
                    f"A trial sets {_CARDS}={wanted}, which is ignored: foldrunner gives each trial its card. "
                    "To choose the cards, set that variable before you start the run."
                )
        return leased

    class _Environ(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, value)  # first, so that it refuses what it always does
            if key == _CARDS:
                super().__setitem__(key, keep_to_lease(value))

        def __delitem__(self, key: str) -> None:
            try:
                super().__delitem__(key)
            finally:
                if key == _CARDS:
                    # Gone from the mapping, or clear() would never end. CUDA and subprocesses still see the lease.
                    os.putenv(_CARDS, leased)

    os.environ.__class__ = _Environ
