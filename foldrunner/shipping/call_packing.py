"""Packs one call of an isolated function: the function by value, what it reads, and the script's imports.

It is packed as a notebook's task is, since the script's top level, with the loop in it, must not run again.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import inspect
import os
import re
import sys
import types
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from foldrunner.core.store.mapped import Chunks
from foldrunner.core.store.records import Code
from foldrunner.core.system.project import stamp
from foldrunner.core.trial.generators import generators_in
from foldrunner.shipping import lost_writes, sources, syntax
from foldrunner.shipping.call_loader import Work
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.fresh import Description, Reader, Request
from foldrunner.shipping.libraries import _ImportSearch
from foldrunner.shipping.load import Preamble
from foldrunner.shipping.measure import Difference
from foldrunner.shipping.packing import Measured, Packer, is_plain
from foldrunner.shipping.script import main_script

_MANY_ITEMS = 100
_SEEDS_RANDOM = re.compile(r"^[^#\n]*(?<![\w.])random\.seed\([^)]", re.MULTILINE)


@dataclass(frozen=True)
class PackedCall:
    payload: Chunks
    code: Code
    measured: Measured
    libraries: list[str]
    values: dict[lost_writes.Path, Any]  # that the call could change
    generators: dict[str, Any]  # that those values hold
    digester: Digester  # it knows the digests of the call's values already
    read_parts: dict[str, argparse.Namespace]  # what counts of the parsed arguments among its own, by parameter


def pack_call(call: functools.partial[Any], *, is_kept: bool) -> PackedCall:
    """Packs a call. Unless it `is_kept`, nothing is compared, and so its data is not digested."""
    finder = sources.ModuleFinder([os.path.abspath(entry) for entry in sys.path])
    packer = _CallPacker(is_kept)
    packed = packer.pack(call, None, finder)
    search = _ImportSearch(finder)
    for name in packer.imports:
        search.module(name)
    search.value(call, is_replayed=False)
    return PackedCall(
        packed.task,
        packed.code,
        packed.measured,
        search.found,
        packer.values,
        packer.generators,
        packer.counter,
        _read_parts(call),
    )


def _by_name(call: functools.partial[Any]) -> dict[str, Any]:
    """Returns the call's arguments by the names of their parameters, or none if they do not fit those."""
    try:
        return inspect.signature(call.func).bind(*call.args, **call.keywords).arguments
    except (ValueError, TypeError):
        return {}


def _read_parts(call: functools.partial[Any]) -> dict[str, argparse.Namespace]:
    """Cuts each Namespace of which the function only reads attributes down to those."""
    function, parts = getattr(call.func, "_plain_function", call.func), {}
    if type(function) is types.FunctionType and not hasattr(function, "__wrapped__"):
        for name, value in _by_name(call).items():
            if type(value) is argparse.Namespace:
                read = syntax.attributes_of_parameter(function.__code__, name)
                if read is not None and read <= vars(value).keys():
                    parts[name] = argparse.Namespace(**{key: vars(value)[key] for key in read})
    return parts


class _DataSkipper(Digester):
    def _pieces(self, value: Any) -> list[str]:
        is_large = type(value) is np.ndarray or (type(value) in (list, dict) and len(value) > _MANY_ITEMS)
        return [] if is_large and is_plain(value) else super()._pieces(value)


class _CallPacker(Packer):
    # The latest fresh import of the project's modules, with their files' stamps. It takes as long as a call's start.
    _latest: ClassVar[list[tuple[object, tuple[Request, Description]]]] = []
    _new_explorer = _DataSkipper

    def __init__(self, is_kept: bool) -> None:
        super().__init__(None)
        self.imports = scripts_imports()
        self.values: dict[lost_writes.Path, Any] = {}
        self.generators: dict[str, Any] = {}
        self._is_kept = is_kept

    def _new_counter(self, *arguments: Any) -> Digester:
        self.counter = (Digester if self._is_kept else _DataSkipper)(*arguments)
        return self.counter

    def _as_counted(self, task: Any) -> Any:
        parts = _read_parts(task)
        return functools.partial(task.func, **_by_name(task) | parts) if parts else task

    def _uses(self, task: Any, values: dict[lost_writes.Path, Any]) -> list[lost_writes.Use]:
        """Lists none, as a call reports all its changes, and its caller is then still there to judge them."""
        self.values = values
        return []

    def _import_afresh(self, finder: sources.ModuleFinder) -> tuple[Reader, Description]:
        self._digester.modules.update(self.imports)
        for stamps, fresh in self._latest[-1:]:
            if stamps == _stamps(fresh[0]):
                self._fresh = fresh
        imported = super()._import_afresh(finder)
        assert self._fresh
        self._latest[:] = [(_stamps(self._fresh[0]), self._fresh)]
        return imported

    def _payload(self, task: Any, difference: Difference, reader: Reader, preamble: Preamble) -> Chunks:
        held = generators_in([(":".join(place), value) for place, value in self.values.items()])
        self.generators = {one.path: one.generator for one in held if not _is_global(one.generator)}
        preamble = replace(preamble, submodules=[*self.imports, *preamble.submodules])
        return super()._payload(Work(task, self.generators, list(self.values)), difference, reader, preamble)

    def _explain(self, subject: str, error: Exception, whole: Any) -> str:
        call = whole.call if isinstance(whole, Work) else whole
        if isinstance(call, functools.partial) and (named := _by_name(call)):
            call = functools.partial(call.func, **named)
        return super()._explain("The call", error, call)


def _is_global(generator: Any) -> bool:
    """Tells the generators that travel anyway, and that an object may hold as well."""
    numpy, monai = sys.modules.get("numpy.random"), sys.modules.get("monai.transforms.transform")
    return bool((numpy and generator is numpy.mtrand._rand) or (monai and generator is monai.Randomizable.R))


def _stamps(request: Request) -> object:
    return os.getcwd(), [(stamp(file), name in sys.modules) for name, file in request.modules.items()]


def scripts_sources() -> list[str]:
    """Returns the text of the script, or of the notebook's cells so far."""
    if script := main_script():
        return [script.source]
    main = vars(sys.modules["__main__"])
    return list(main.get("_ih", ())) if "get_ipython" in main else []


def scripts_imports() -> list[str]:
    """Returns the modules that the script's top level has imported, in order. Some are imported for their effects."""
    package = getattr(sys.modules["__main__"], "__package__", None)
    names = dict.fromkeys(name for source in scripts_sources() for name in _imports_in(source, package))
    return [
        name for name in names if sys.modules.get(name) and name.partition(".")[0] not in ("foldrunner", "__main__")
    ]


@functools.lru_cache(maxsize=1024)
def _imports_in(source: str, package: str | None) -> list[str]:
    names = []
    with contextlib.suppress(SyntaxError, ValueError):  # a cell that failed
        for statement in ast.parse(source).body:
            for node in syntax.in_scope(statement):
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    names += sorted(syntax.modules_imported([node], package))
    return names


def seeds_random(code: Code) -> bool:
    """Tells whether the user's code calls `random.seed`, since that generator's state does not show it."""
    texts = [
        *scripts_sources(),
        *(Path(part.path).read_text("utf-8", "replace") for part in code.values() if part.path),
    ]
    return any(map(_SEEDS_RANDOM.search, texts))
