"""Makes one call of an isolated function: names it, packs it, runs or loads it, and brings its effects back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import pickle
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foldrunner.core.options.checks import is_instance
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.store.records import Code, CodePart, Result
from foldrunner.core.trial.generators import set_state
from foldrunner.errors import FoldrunnerError, TaskError, listing
from foldrunner.session.call_folder import Call, CallFolder
from foldrunner.session.call_output import CallOutput, say
from foldrunner.shipping import call_leavings, draws
from foldrunner.shipping.call_packing import PackedCall, pack_call, seeds_random
from foldrunner.shipping.callers import Callers, OwnCode
from foldrunner.shipping.digest import Digester, secrets_in_environment
from foldrunner.shipping.lost_writes import Change, Path, missed
from foldrunner.shipping.served import Served
from foldrunner.shipping.surroundings import Surroundings
from foldrunner.shipping.syntax import short_hash

_LONGEST_ARGUMENT = 60  # as shown in a message or a table

_lock = threading.RLock()  # for packing, and for what follows
_folders: dict[str, CallFolder] = {}
_made: dict[tuple[str, str], list[tuple[object, object]]] = defaultdict(list)  # by folder and call: each time's cell
_measured: dict[str, list[Result]] = defaultdict(list)  # done calls by function, for automatic budgets
_lost: dict[str, list[tuple[Path, Any, str]]] = defaultdict(list)  # by function: each changed value, and its name
_seeds_of_threads: dict[str, str] = {}


def make_call(
    function: Callable[..., Any],
    sent: Callable[..., Any],
    arguments: tuple[Any, ...],
    named: dict[str, Any],
    options: Options,
    policy: Policy,
    out: str | None,
) -> Any:
    """Returns the call's value. `sent` is the function as its process is to get it."""
    callers, stop_on_ctrl_c = Callers(), _hearing_ctrl_c()
    with contextlib.ExitStack() as stack:
        served = stack.enter_context(contextlib.closing(Served()))
        states = stack.enter_context(draws.states_for_a_call())
        try:
            with _lock, served.packing():
                work, given = _bind(function, sent, arguments, named)
                packed = pack_call(work, is_kept=out is not None)
                name = _name_of(function)
                _refuse_to_build_on_lost_changes(name, packed)
                params = {key: _shown(value) for key, value in given.items()}
                title = f"{name}({', '.join(f'{key}={value!r}' for key, value in params.items())})"
                output = CallOutput(title)
                surroundings = Surroundings(served.stand_in(output), states, torch_threads=_torch_threads(options))
                surroundings = replace(surroundings, spoiled=call_leavings.spoiled())
                code = _code_of(name, packed, surroundings, is_kept=out is not None)
                call_id = os.urandom(8).hex()
                if out and not served.has_optuna:  # else the study's storage is the resume
                    call_id = _counted(out, _identity(function, given, packed, callers))
                folder = _folders.setdefault(out, CallFolder(out)) if out else None
            folder = folder or stack.enter_context(contextlib.closing(CallFolder(None)))
            # Without `out` nothing is compared, but an import of the project's modules still needs watching.
            is_recorded = out is not None or any(part.path for part in code.values())
            call = Call(
                name,
                f"c{call_id[:11]}",
                {"function": name, **params},
                packed.payload,
                pickle.dumps(surroundings),
                int.from_bytes(os.urandom(4), "little"),
                code,
                packed.measured if is_recorded else None,
                packed.libraries,
                draws.calls_in_flight(),
            )
            ended = folder.run(call, options, policy, output, served, _measured[name], stop_on_ctrl_c)
        except FoldrunnerError as error:
            raise error.with_traceback(None) from None
        if ended.is_loaded:
            mixed = f", and marked as mixed. Changed: {listing(list(ended.changed))}" if ended.changed else ""
            say(f"{title} is loaded from {out}{mixed}.")
        effects = ended.effects
        if out and ended.state.status == "done" and not ended.is_loaded:
            folder.forget_parts(ended.state, [_label(one) for one in draws.NAMES if one not in effects.drawn.used])
        try:
            value = folder.value_of(title, ended, names_lack_of_memory=True)
        finally:
            draws.take_back(effects.drawn)
            for path in effects.generators.keys() & packed.generators.keys():
                set_state(packed.generators[path], pickle.loads(effects.generators[path]))
    if effects.changes:
        _refuse_lost_changes(function, effects.changes, packed, callers)
    return value


def _hearing_ctrl_c() -> Callable[[], None]:
    """Returns a function that raises once the main thread, which alone gets signals, has been interrupted."""

    def interruptions() -> list[BaseException]:
        """Returns the one that it handles, as while a pool waits for its threads, and one that nothing has caught."""
        handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
        errors = (handled[1] if isinstance(handled, tuple) else handled, getattr(sys, "last_value", None))
        return [error for error in errors if isinstance(error, KeyboardInterrupt)]

    def stop() -> None:
        if any(error not in earlier for error in interruptions()):
            raise KeyboardInterrupt

    earlier = interruptions()
    return stop


def _bind(
    function: Any, sent: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[functools.partial[Any], dict[str, Any]]:
    """Returns the call, and its arguments by name. `train(0)` and `train(fold=0)` give the same."""
    work, outermost = functools.partial(sent, *arguments, **named), function
    while isinstance(function, (functools.partial, types.MethodType)):
        if isinstance(function, types.MethodType):
            arguments = (function.__self__, *arguments)
            function = function.__func__
        else:
            arguments, named = (*function.args, *arguments), function.keywords | named
            function = function.func
    try:
        bound = inspect.signature(function).bind(*arguments, **named)
    except (ValueError, TypeError):  # a built-in, a decorator that adds arguments, or a mistake that the call reports
        return work, {"args": arguments, **named}
    given = dict(bound.arguments)
    if function is outermost and not hasattr(function, "__wrapped__"):
        bound.apply_defaults()
        work = functools.partial(sent, *bound.args, **bound.kwargs)
    return work, given


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _name_of(function: Any) -> str:
    function = _innermost(function)
    return str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]


def _shown(value: Any) -> object:
    """Describes an argument by a value that JSON and a table can hold."""
    if is_instance(value, "numpy", "generic"):
        value = value.item()
    if type(value) is str:
        has_secret = any(secret in value for secret in secrets_in_environment())
        return "<secret>" if has_secret else value[:_LONGEST_ARGUMENT]
    if value is None or type(value) is bool or (type(value) in (int, float) and -math.inf < value < 1e18):
        return value
    if is_instance(value, "optuna.trial", "Trial"):
        return value.number
    return f"<{type(value).__name__}>"


def _torch_threads(options: Options) -> int | None:
    """Another number of threads would add up floats in another order than the script does alone."""
    is_alone = options.cpus is None and draws.calls_in_flight() == 1
    return sys.modules["torch"].get_num_threads() if is_alone and "torch" in sys.modules else None


# What makes a call the same call, and what makes its result stale


def _identity(function: Callable[..., Any], given: dict[str, Any], packed: PackedCall, callers: Callers) -> str:
    """Digests the function's name, its arguments, and those of its other values that the caller's loop changes."""
    in_loops = callers.changed_in_loops()
    digests = {label: value.digest for label, value in packed.measured.values.items() if value.is_sent}
    digests |= {label: part.digest for label, part in packed.code.items() if label.startswith("captured value ")}
    varied = [
        f"{label} {digest}"
        for label, digest in sorted(digests.items())
        if not in_loops.isdisjoint(label.rpartition("value ")[2].split("."))
    ]
    parameters = {}
    with contextlib.suppress(ValueError, TypeError):
        parameters = dict(inspect.signature(_innermost(function), follow_wrapped=False).parameters)
    digester, arguments = packed.digester, []
    for key, value in given.items():
        value = packed.read_parts.get(key, value)
        is_code = isinstance(value, (type, types.FunctionType)) and "<" not in value.__qualname__
        digest = value.__qualname__ if is_code else digester.digest(value)  # an edit of code makes no other call
        if key not in parameters or digest != digester.digest(parameters[key].default):
            arguments.append(f"{key} {digest}")
    module = getattr(_innermost(function), "__module__", None)
    return short_hash(str(module), _name_of(function), *arguments, *varied)


def _counted(out: str, identity: str) -> str:
    """Makes each further equal call one of its own. A notebook's cell that runs again takes its earlier calls back."""
    cell, execution = _notebook_cell()
    earlier = [one for one in _made[out, identity] if one[0] != cell or one[1] == execution]
    _made[out, identity] = [*earlier, (cell, execution)]
    return short_hash(identity, str(len(earlier)))


def _notebook_cell() -> tuple[object, object]:
    main = vars(sys.modules["__main__"])
    if "get_ipython" not in main:
        return None, None
    shell = main["get_ipython"]()
    cell_id = getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId")
    return cell_id or main["_ih"][-1], len(main["_ih"])


def _label(generator: str) -> str:
    return f"the seed or state of {generator.partition('.transforms')[0]}"


def _code_of(name: str, packed: PackedCall, surroundings: Surroundings, *, is_kept: bool) -> Code:
    code = dict(packed.code)
    if not is_kept:
        return code
    code[f"function {name}"] = code.pop("task")
    for setting, value in surroundings.settings.items():
        code[setting] = CodePart(Digester().digest(value))
    seeds = draws.seeded_digests(seeds_random(code))
    if threading.current_thread() is not threading.main_thread():
        # Threads call in any order, so each is held to the states that the first has found.
        seeds = {generator: _seeds_of_threads.setdefault(generator, seeds[generator]) for generator in seeds}
    return code | {_label(generator): CodePart(digest) for generator, digest in seeds.items()}


# Changes that end with the call's process


def _refuse_lost_changes(function: Any, changes: list[Change], packed: PackedCall, callers: Callers) -> None:
    """Raises if the caller goes on to use what the call has changed. Notes what the next call would build on."""
    name, own = _name_of(function), OwnCode(function, packed.values)
    places = {change.path[:2] for change in changes}
    changed = {place: value for place, value in packed.values.items() if place in places}
    if labels := missed(callers.uses(changed, own), changes):
        raise TaskError(_lost_change(name, listing(labels), "the code after it"))
    for place in {change.path[:2] for change in changes if own.builds_on(change)} & changed.keys():
        variable = callers.name_of(changed[place]) if place[1].startswith(("argument ", "self")) else None
        _lost[name].append((place, changed[place], variable or place[1]))


def _refuse_to_build_on_lost_changes(name: str, packed: PackedCall) -> None:
    for place, value, variable in _lost.pop(name, ()):
        if place in packed.values and packed.values[place] is value:
            raise TaskError(_lost_change(name, variable, "this next call"))


def _lost_change(name: str, variable: str, user: str) -> str:
    return (
        f"{name}() has changed {variable} in its own process, where {user} cannot see it. Return the value, and "
        f"assign it in the caller, as in: oof[rows] = {name}(...). If only the call needs it, make it there."
    )
