"""Which cards `CUDA_VISIBLE_DEVICES` shows. NVML ignores the variable, so CUDA's rules are applied here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    """A GPU or a MIG slice. `capacity` is what processes can use of it, if the driver says."""

    uuid: str
    name: str
    capacity: int | None
    exclusive_process: bool = False
    unified: bool = False  # its memory is the host's


@dataclass(frozen=True)
class Board:
    """A physical GPU with the cards it offers: itself, its MIG slices, or none if it may not be used."""

    uuid: str
    cards: Sequence[Card]
    fault: str | None = None  # why NVML cannot read it, or some of its slices


def hides_all(variable: str | None) -> bool:
    return variable is not None and not re.match(r"\s*(\+?\d|GPU-|MIG-)", variable)


def visible_boards(boards: Sequence[Board], variable: str | None) -> list[Board]:
    """Returns the boards that the variable selects, in its order.

    Indices count in PCI order, as in nvidia-smi. A slice that is named counts as a board of its own.
    """
    if variable is None:
        return list(boards)
    entries = [entry.strip() for entry in variable.split(",")]
    if entries[0].startswith(("GPU-", "MIG-")):
        return _by_uuid(boards, entries)
    chosen = []
    for entry in entries:
        digits = re.match(r"\+?\d+", entry)
        if not digits or int(digits[0]) >= len(boards):
            break
        chosen.append(boards[int(digits[0])])
    return chosen


def _by_uuid(boards: Sequence[Board], entries: Sequence[str]) -> list[Board]:
    named = {card.uuid: Board(card.uuid, [card]) for board in boards for card in board.cards}
    named |= {board.uuid: board for board in boards}
    faulty = [replace(board, cards=[]) for board in boards if board.fault]
    chosen = []
    for entry in entries:
        matches = [board for uuid, board in named.items() if entry and uuid.startswith(entry)]
        if len(matches) == 1:
            chosen.append(matches[0])
        elif faulty and not matches and entry.startswith(("GPU-", "MIG-")):
            chosen += faulty  # it may name one whose UUID cannot be read, so the list goes on
        else:
            break
    return chosen


def visible_cards(boards: Sequence[Board], variable: str | None) -> list[Card]:
    cards = [card for board in visible_boards(boards, variable) for card in board.cards]
    return cards if len(set(cards)) == len(cards) else []  # CUDA shows none if one is named twice
