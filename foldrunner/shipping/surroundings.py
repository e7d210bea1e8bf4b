"""Carries the caller's process-wide state to a call, whose process does not run the script that set it up.

That is the state of the global generators, logging, the filters of warnings, and some settings of libraries.
"""

from __future__ import annotations

import functools
import logging
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foldrunner.core.trial.imports import when_imported
from foldrunner.shipping.call_leavings import Left
from foldrunner.shipping.switches import Switch, read_switches, set_switches


def _sklearn_changes(config: Any) -> dict[str, Any]:
    return {name: value for name, value in config.get_config().items() if value != config._global_config[name]}


_MONAIS_SEED = "MONAI's seed"
# A script of `run_folds` sets these again in each trial, so they are not among `SWITCHES`.
SETTINGS = {
    _MONAIS_SEED: Switch(
        "monai.utils.misc", None, lambda misc: misc.get_seed(), lambda misc, seed: setattr(misc, "_seed", seed)
    ),
    "scikit-learn's config": Switch(
        "sklearn._config", {}, _sklearn_changes, lambda config, changes: config.set_config(**changes)
    ),
    "torch's gradient mode": Switch(
        "torch", True, lambda torch: torch.is_grad_enabled(), lambda torch, is_on: torch.set_grad_enabled(is_on)
    ),
    "torch's default device": Switch(
        "torch", "cpu", lambda torch: _default_device(torch), lambda torch, name: torch.set_default_device(name)
    ),
}


def _default_device(torch: Any) -> str:
    """Reads what `set_default_device` was given. `get_default_device` would start CUDA to answer."""
    context = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
    return str(context.device) if context else "cpu"


def read_settings() -> dict[str, Any]:
    return {
        name: setting.get(sys.modules[setting.module]) if setting.module in sys.modules else setting.default
        for name, setting in SETTINGS.items()
    }


class _Logger(NamedTuple):
    name: str
    level: int
    propagates: bool
    is_disabled: bool
    handlers_level: int | None  # the lowest, or `None` if it has no handler


class _Filter(NamedTuple):
    action: Any
    message: re.Pattern[str] | None
    category: tuple[str, str]  # by module and name, so that no library is imported for it
    module: re.Pattern[str] | None
    line: int


@dataclass
class Surroundings:
    """What a call's process takes over. It is made in the caller, and `enter` is called in that process.

    Attributes:
        log_sink: Stands in for the caller's `CallOutput`.
        generators: The pickled states of the global generators. Without them, the attempt's seed stays.
        is_mapped: The call's input is in the format of data, and not of a task.
        spoiled: The files that are no longer as loaded calls left them, by path.
    """

    log_sink: Any
    generators: dict[str, bytes] | None = None
    is_mapped: bool = False
    torch_threads: int | None = None
    spoiled: dict[str, Left] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=read_switches)
    settings: dict[str, Any] = field(default_factory=read_settings)
    loggers: list[_Logger] = field(default_factory=lambda: _read_loggers())
    logging_off_up_to: int = field(default_factory=lambda: logging.root.manager.disable)
    filters: list[_Filter] = field(default_factory=lambda: _read_filters())
    recursion_limit: int = field(default_factory=sys.getrecursionlimit)

    def enter(self) -> None:
        """Sets the state. Call it once the call is loaded, as imports set up logging and filters of their own."""
        sys.setrecursionlimit(self.recursion_limit)
        set_switches(self.switches)
        for name, value in self.settings.items():
            is_wanted = value != SETTINGS[name].default
            if name == _MONAIS_SEED:  # the attempt has set its own
                is_wanted = self.generators is not None
            if is_wanted:
                when_imported(SETTINGS[name].module, functools.partial(_put, SETTINGS[name], value))
        if self.torch_threads:
            when_imported("torch", self._set_threads)
        self._mirror_logging()
        self._mirror_filters()

    def _set_threads(self, torch: Any) -> None:
        if torch.get_num_threads() != self.torch_threads:
            torch.set_num_threads(self.torch_threads)

    def _mirror_logging(self) -> None:
        logging.disable(self.logging_off_up_to)
        for logger in self.loggers:
            mirror = functools.partial(_mirror, logger, self.log_sink)
            mirror(None)
            library = logger.name.partition(".")[0]
            if library and library not in sys.modules:  # it may set up its logger as it is imported
                when_imported(library, mirror)

    def _mirror_filters(self) -> None:
        filters = []
        for one in self.filters:
            category = getattr(sys.modules.get(one.category[0]), one.category[1], None)
            if category:
                filters.append((one.action, one.message, category, one.module, one.line))
        of_imports = [one for one in warnings.filters if one not in filters]
        warnings.resetwarnings()
        warnings.filters[:] = [*filters, *of_imports]  # type: ignore[index]


def _put(setting: Switch, value: Any, module: Any) -> None:
    setting.put(module, value)


def _read_filters() -> list[_Filter]:
    return [
        _Filter(action, message, (category.__module__, category.__name__), module, line)
        for action, message, category, module, line in list(warnings.filters)
        if isinstance(category, type)
    ]


def _read_loggers() -> list[_Logger]:
    """Describes the loggers that have been set up."""
    found = []
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.copy().items()]:
        if isinstance(logger, logging.Logger):
            levels = [handler.level for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
            if levels or logger.level or logger.disabled or not logger.propagate:
                found.append(_Logger(name, logger.level, logger.propagate, logger.disabled, min(levels, default=None)))
    return found


def _mirror(callers: _Logger, sink: Any, module: object) -> None:
    logger = logging.getLogger(callers.name)
    logger.setLevel(callers.level)
    logger.propagate, logger.disabled = callers.propagates, callers.is_disabled
    logger.handlers = [handler for handler in logger.handlers if isinstance(handler, logging.NullHandler)]
    if callers.handlers_level is not None:
        logger.addHandler(_Relay(callers.name, callers.handlers_level, lambda *record: sink.log(*record)))


class _Relay(logging.Handler):
    """Hands records to the handlers that one logger has in the caller, which know their files and formats."""

    def __init__(self, logger: str, level: int, send: Callable[[str, dict[str, Any]], object]) -> None:
        super().__init__(level)
        self._logger, self._send = logger, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # turns its exception into text
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            self._send(self._logger, {name: _plain(value) for name, value in fields.items()})
        except Exception:
            self.handleError(record)


def _plain(value: Any) -> Any:
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)
