"""Reads a command's output while it runs. Each match of a pattern is a point of that metric's curve."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from foldrunner.commands.patterns import PatternSearch
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import Report

_BLOCK_BYTES = 2**20  # in one round of the scheduler, which a chatty command must not hold up
_MOST_KEPT = 4096  # characters after the last match, as a pattern may span lines


class CommandCurves:
    """A point's step is the number of its match, counted from 0."""

    def __init__(self, attempt: AttemptFolder, patterns: Mapping[str, str]) -> None:
        self._attempt = attempt
        self._searches = {name: PatternSearch(name, pattern) for name, pattern in patterns.items()}
        self._unmatched = dict.fromkeys(patterns, "")
        self._counts = dict.fromkeys(patterns, 0)
        self._offset = 0

    def follow(self) -> None:
        self._read_block(has_ended=False)

    def finish(self) -> None:
        while self._read_block(has_ended=True):
            pass

    def _read_block(self, has_ended: bool) -> bool:
        try:
            with open(self._attempt.log, "rb") as file:
                file.seek(self._offset)
                block = file.read(_BLOCK_BYTES)
        except OSError:
            return False
        is_full = len(block) == _BLOCK_BYTES
        if is_full or not has_ended:  # the last line may end in half a number
            whole_lines = block[: max(block.rfind(b"\n"), block.rfind(b"\r")) + 1]
            block = block if is_full and not whole_lines else whole_lines
        if block:
            self._offset += len(block)
            self._store(printable(block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode(errors="replace")))
        return bool(block)

    def _store(self, lines: str) -> None:
        points, now = [], time.time()
        for name, search in self._searches.items():
            text = self._unmatched[name] + lines
            kept_from = max(0, len(text) - _MOST_KEPT)
            for value, end in search.each_match(text):
                points.append(Report(self._counts[name], {name: value}, now, pid=0, memory={}))
                self._counts[name] += 1
                kept_from = max(kept_from, end)
            if kept_from:  # from the start of a line, for a pattern that starts with ^
                text = text[kept_from - 1 :].partition("\n")[2]
            self._unmatched[name] = text
        if points:
            with contextlib.suppress(OSError):  # a lost point is not worth the run
                self._attempt.append_matches(points)
