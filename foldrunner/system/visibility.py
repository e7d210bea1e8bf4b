"""Which cards `CUDA_VISIBLE_DEVICES` shows. NVML ignores the variable, so CUDA's rules are applied here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A GPU or a MIG slice. `capacity` is what processes can use of it, if the driver says."""

    uuid: str
    name: str
    capacity: int | None
    exclusive_process: bool = False


@dataclass(frozen=True)
class Board:
    """A physical GPU with the cards it offers: itself, its MIG slices, or none if it may not be used."""

    uuid: str
    cards: Sequence[Card]


def hides_all(variable: str | None) -> bool:
    return variable is not None and not re.match(r"\s*(\+?\d|GPU-|MIG-)", variable)


def visible_cards(boards: Sequence[Board], variable: str | None) -> list[Card]:
    """Indices count in PCI order, as in nvidia-smi."""
    if variable is None:
        return [card for board in boards for card in board.cards]
    entries = [entry.strip() for entry in variable.split(",")]
    if entries[0].startswith(("GPU-", "MIG-")):
        named = {card.uuid: Board(card.uuid, [card]) for board in boards for card in board.cards}
        named |= {board.uuid: board for board in boards}
        chosen = []
        for entry in entries:
            matches = [board for uuid, board in named.items() if entry and uuid.startswith(entry)]
            if len(matches) != 1:
                break
            chosen.append(matches[0])
    else:
        chosen = []
        for entry in entries:
            digits = re.match(r"\+?\d+", entry)
            if not digits or int(digits[0]) >= len(boards):
                break
            chosen.append(boards[int(digits[0])])
    cards = [card for board in chosen for card in board.cards]
    return cards if len(set(cards)) == len(cards) else []
