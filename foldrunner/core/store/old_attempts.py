"""Reads the attempts of formats 1 and 2, which have a small file for each kind of event and store no lineage."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.events import EventFile, Kind


class OldEvents(EventFile):
    def __init__(self, attempt: Path) -> None:
        super().__init__(attempt / "reports.jsonl")

    def values(self, kind: Kind) -> list[Any]:
        attempt = self.path.parent
        if kind == "split read":
            return [None] if (attempt / "split-read").exists() else []
        if kind == "checkpoints":
            return [files.read_json_if_sound(attempt / "checkpoints.json")]
        if kind == "warning":
            stored = map(files.read_json_if_sound, sorted(attempt.glob("warnings-*.json")))
            return [text for one in stored for text in one.get("texts", [])]
        return []


def continued_attempt(attempt: Path, number: int) -> int | None:
    """Returns the attempt before this one, unless that one's files were set aside."""
    return None if (attempt.parent / f"attempt-{number - 1}" / "files").exists() else number - 1


def current_attempt(attempt: Path, number: int) -> int | None:
    stored = files.read_json_if_sound(attempt.parent / "standing.json")
    return stored.get("attempt") if stored.get("latest") == number else None
