"""Hides credentials in what is made to be shared: names of configs, tables, reports and trackers.

A credential is known by its name, as `api_key` or `--hf-token`, or by its place in a URL. `max_tokens` and
`mask_token="[MASK]"` are settings, and stay.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"
_SHORTEST_SOUGHT = 6  # characters; a shorter value would be found in harmless text too

_ALWAYS = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|authorization"
    r"|(api|access|private|secret)[_-]?key|(api|access|auth|hf|hub)[_-]?token)$",
    re.IGNORECASE,
)
# These names are also those of settings, so the value has to look the part.
_BY_VALUE = re.compile(r"(token|auth)=[\w.+/=-]{16,}$|key=\S*(?=[a-z]*\d)[a-z\d]{20}", re.IGNORECASE)
_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
# As in `--api-key VALUE`, `?token=VALUE` and `"password": "VALUE"`.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?=(?:(?P<flag>--[\w-]+)[ =]|(?P<name>[\w-]+)(?:=|["']: ?(?=["'])))"""
    r"""(?P<quote>["'])?(?P<value>(?(quote)[^"'\n]+|[^\s"'&,;)]+)))"""
)


def _is_credential(name: object, value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, (str, int)) or value == "":
        return False
    if _ALWAYS.search(str(name)):
        return True
    last_word = re.search(r"(token|auth|key)$", str(name), re.IGNORECASE)
    return bool(last_word and _BY_VALUE.match(f"{last_word[0]}={value}"))


def _spans_in(text: str) -> list[tuple[int, int]]:
    """Finds where a text spells out a credential."""
    spans = [match.span() for match in _IN_URL.finditer(text)]
    for match in _NAMED_VALUE.finditer(text):
        value = match["value"]
        is_given = value not in ("True", "False", "None") and not value.startswith(("--", "{"))
        if is_given and _is_credential(match["flag"] or match["name"], value):
            spans.append(match.span("value"))
    return sorted(spans)


def _credentials_in(name: object, value: Any) -> Iterator[str]:
    if _is_credential(name, value):
        yield str(value)
    elif isinstance(value, str):
        for start, end in _spans_in(value):
            yield value[start:end].rpartition(":")[2]  # without a user's name
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _credentials_in(key, item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _credentials_in(name, item)


def _hidden_in(text: str) -> str:
    parts, position = [], 0
    for start, end in _spans_in(text):
        if start >= position:
            parts += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(parts) + text[position:]


def without_credentials(value: Any, name: object = "") -> Any:
    """Returns parameters, or one value of them, with each credential hidden."""
    if _is_credential(name, value):
        return HIDDEN
    if isinstance(value, str):
        return _hidden_in(value)
    if isinstance(value, Mapping):
        return {key: without_credentials(item, key) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [without_credentials(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


class Credentials:
    """Collects the credentials in some values, to hide them in free text too, such as an error or a log."""

    def __init__(self, *values: Any) -> None:
        known = {found for found in _credentials_in("", values) if len(found) >= _SHORTEST_SOUGHT}
        self._known = sorted(known, key=len, reverse=True)  # one may be a part of another

    def hide(self, text: str) -> str:
        for credential in self._known:
            text = text.replace(credential, HIDDEN)
        return _hidden_in(text)
