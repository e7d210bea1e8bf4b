"""What the parent and torch's allocators tell each other while an attempt runs.

The parent writes one file of orders. Each process that has started CUDA writes one account. Cards are numbered by
their place in the orders, which is the same for every process, whichever cards it sees.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from foldrunner.core.store import files


@dataclass(frozen=True)
class Orders:
    cards: list[str] = field(default_factory=list)  # UUIDs
    cap: int | None = None  # on each card
    request: int = 0  # counts the parent's requests to release cache
    excess: list[int] = field(default_factory=list)  # by how much each card was over the budget, for that request


@dataclass(frozen=True)
class CardAccount:
    """One process's allocator on one card."""

    card: int
    reserved: int = 0
    peak_reserved: int = 0
    peak_allocated: int = 0
    cap: int | None = None
    refusals: int = 0  # these include what cuDNN catches; cudaMallocAsync counts none
    idle: int = 0  # the most cache that it can have held when the parent made its latest request


@dataclass(frozen=True)
class Account:
    cards: list[CardAccount]  # those on which the process has a context
    errors: int = 0  # out-of-memory errors that reached Python
    errors_survived: int = 0  # those after which it took another step or saved a checkpoint
    request: int = 0  # the latest that it has carried out


class AllocatorFiles:
    def __init__(self, attempt: Path) -> None:
        self._attempt = attempt
        self._orders = attempt / "gpu-orders.json"

    def write_orders(self, orders: Orders) -> None:
        files.publish_json(self._orders, asdict(orders), durable=False)

    def orders(self) -> Orders:
        return Orders(**files.read_json_if_sound(self._orders))

    def write_account(self, account: Account) -> None:
        files.publish_json(self._attempt / f"allocator-{os.getpid()}.json", asdict(account), durable=False)

    def accounts(self, pids: Iterable[int] | None = None) -> list[Account]:
        """Returns the accounts of these processes, or of all that the attempt has had."""
        if pids is None:
            paths = list(self._attempt.glob("allocator-*.json"))
        else:
            paths = [self._attempt / f"allocator-{pid}.json" for pid in pids]
        accounts = []
        for path in paths:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                stored = files.read_json(path)
                cards = [CardAccount(**card) for card in stored.pop("cards")]
                accounts.append(Account(cards, **stored))
        return accounts


def on_card(accounts: Iterable[Account], card: int) -> list[CardAccount]:
    return [one for account in accounts for one in account.cards if one.card == card]


def lowest_cap(cards: Iterable[CardAccount]) -> int | None:
    return min((one.cap for one in cards if one.cap is not None), default=None)


def may_have_ended_by_an_error(accounts: Iterable[Account]) -> bool:
    """Whether a process met one of torch's out-of-memory errors, and did no more training after it."""
    return any(account.errors > account.errors_survived for account in accounts)
