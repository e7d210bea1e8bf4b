"""Messages name an option as the user would type it: as an argument, a flag or a Hydra key."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

# Takes an argument's name, and its value as text or `None`. Gives `None` for an argument that it does not know.
Speller = Callable[[str, str | None], str | None]

_NAME_ALONE = object()
_spellers: list[Speller] = []


def spell(name: str, value: object = _NAME_ALONE, show: Callable[[object], str] = repr) -> str:
    """Names an option as the user would type it: `spell("gpus", 0)` is `gpus=0` or `--gpus 0`."""
    text = None if value is _NAME_ALONE else show(value)
    if _spellers and (spelling := _spellers[-1](name, text)):
        return spelling
    return name if text is None else f"{name}={text}"


@contextlib.contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.pop()
