"""Reads the number that a user's pattern means from a log.

`loss: ([0-9.]+)` is written with a healthy run in mind. Taken literally, it reads 5e-05 as 5, and passes over a final
`-0.9` or `nan` to give an earlier epoch's number. So each pattern is also tried with a wider group.
"""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from foldrunner.core.store.logs import blocks_from_end
from foldrunner.core.trial.metrics import MetricError

_MINUS = "(?<![\\w.-])[-\N{MINUS SIGN}]"  # in `fold-0.5` it is a hyphen
_DIGITS = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_EXPONENT = r"(?:\.?[eE][-+]?\d+)"
_NOT_FINITE = r"[-+]?(?<![A-Za-z])(?i:nan|inf(?:inity)?)\b"
_UNUSUAL = rf"{_NOT_FINITE}|(?:{_MINUS}|(?<!\w)\+){_DIGITS}{_EXPONENT}?|{_DIGITS}{_EXPONENT}"
_PADDING = r"[ \t]*(?:tensor\()?"
_NUMBER = re.compile(rf"(?:{_MINUS})?{_DIGITS}{_EXPONENT}?|{_NOT_FINITE}")
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # but not 1,234, which may be a thousand
_THOUSANDS = re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d+|,\d{3})")
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|(?P<group>\((?!\?)|\(\?P<\w+>)|\(\?[\w-]*:?|(?P<letter>[^\W\d])")


@dataclass(frozen=True)
class _Found:
    block: int  # counted from the log's end
    match: re.Match[str]

    @property
    def text(self) -> str:
        return (self.match[1] or "").strip().removeprefix("tensor(").rstrip(".,")

    @property
    def line(self) -> str:
        text, at = self.match.string, self.match.start(1)
        before = text[text.rfind("\n", 0, at) + 1 : at]
        return (before[-60:] + text[at : at + 40].partition("\n")[0]).strip()

    def contains(self, other: _Found) -> bool:
        is_at_one_place = self.block == other.block and self.match.start(1) == other.match.start(1)
        return is_at_one_place and self.text.startswith(other.text)

    def follows(self, other: _Found) -> bool:
        return self.block < other.block or (self.block == other.block and self.match.start() >= other.match.end())


class PatternSearch:
    """Searches a log for the last match of one pattern, in three forms.

    `written` is the user's pattern. `unusual` also admits a sign, an exponent, `nan` and `inf`. `any` also admits any
    plain number, and serves only to notice that `written` has passed over one.
    """

    def __init__(self, name: str, pattern: str) -> None:
        tokens = list(_TOKEN.finditer(pattern))
        group = next(token for token in tokens if token["group"])
        before, after = pattern[: group.start()], pattern[group.end() :]
        if not re.compile(pattern).flags & re.VERBOSE:  # a number that is padded to a width has fewer or more spaces
            before = re.sub(r"(?:\\? )+$", r"[ \\t]+", before)
        before += group[0]
        forms = {
            "written": pattern,
            "unusual": f"{before}{_PADDING}(?:{_UNUSUAL})|{after}",
            "any": f"{before}{_PADDING}{_DIGITS}|{after}",
        }
        self._name = name
        self._forms = {form: re.compile(text, re.MULTILINE) for form, text in forms.items()}
        self._has_words = any(token["letter"] for token in tokens)  # else any number in the log would fit
        self._spells_the_minus = pattern[: group.start()].endswith("-")
        self._found: dict[str, _Found] = {}

    @property
    def is_over(self) -> bool:
        return "written" in self._found

    def scan(self, number: int, block: str) -> None:
        """Searches one more block of the log. Blocks come from the end backwards."""
        for form, pattern in self._forms.items():
            if form not in self._found:
                for match in collections.deque(pattern.finditer(block), maxlen=1):
                    self._found[form] = _Found(number, match)

    def reading(self) -> float | None:
        """Chooses among the forms' last matches. Refuses if another number may have been meant."""
        written, unusual, plain = (self._found.get(form) for form in self._forms)
        if unusual is None:
            return None
        is_not_finite = re.fullmatch(_NOT_FINITE, unusual.text)
        chosen = written
        if chosen is None or is_not_finite or (self._has_words and unusual.follows(chosen)):
            chosen = unusual
        value = self._value(chosen)
        if not chosen.contains(unusual) and self._value(unusual) != value:
            raise self._passed_over(value, unusual)
        if is_not_finite and written and re.search(r"\d", written.text) and not unusual.follows(written):
            raise self._passed_over(value, written)  # both are in one line
        if plain and self._has_words and plain.follows(chosen) and self._value(plain) != value:
            raise self._passed_over(value, plain)
        is_whole = re.fullmatch(r"[-+]?\d+", (chosen.match[1] or "").strip())
        if is_whole and re.match(r",\d", chosen.match.string[chosen.match.end() :][:2]):
            raise MetricError(
                f"the pattern for {self._name!r} gave {value:g}, cut at a comma in {chosen.line!r}. Put the comma in "
                "the group, as in (-?[0-9,.]+), or after it if it ends the number"
            )
        return value

    def each_match(self, text: str) -> Iterator[tuple[float, int]]:
        """Yields every number, with the end of its match."""
        for match in self._forms["unusual" if self._has_words else "written"].finditer(text):
            with contextlib.suppress(MetricError):
                yield self._value(_Found(0, match)), match.end()

    def _passed_over(self, value: float, other: _Found) -> MetricError:
        return MetricError(
            f"the pattern for {self._name!r} gave {value:g}, and passed over {other.text} in {other.line!r}. "
            "Widen its group to take that number, or add words that this line lacks"
        )

    def _value(self, found: _Found) -> float:
        """Reads the whole number in which the group lies, since a group can cut off its sign, digits or exponent."""
        match = found.match
        text = found.text
        start = match.string.find(text, max(0, match.start(1)))
        end = start + len(text)
        for whole in _NUMBER.finditer(match.string, max(0, start - 64), end + 64):
            if text and whole.start() <= start and end <= whole.end():
                text = whole[0]
                if self._spells_the_minus and whole.start() < start:
                    text = text.lstrip("-")
        if _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
        elif _THOUSANDS.fullmatch(text):
            text = text.replace(",", "")
        try:
            return float(text.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise MetricError(
                f"the pattern for {self._name!r} last matched {match[1]!r}, which is not a number"
            ) from None


def last_matches(log: Path, patterns: Mapping[str, str]) -> dict[str, float]:
    """Reads each pattern's last number from a log. A pattern that matches nothing is left out."""
    searches = {name: PatternSearch(name, pattern) for name, pattern in patterns.items()}
    unfinished = list(searches.values())
    for number, block in enumerate(blocks_from_end(log) if searches else ()):
        for search in unfinished:
            search.scan(number, block)
        unfinished = [search for search in unfinished if not search.is_over]
        if not unfinished:
            break
    readings = {name: search.reading() for name, search in searches.items()}
    return {name: reading for name, reading in readings.items() if reading is not None}
