"""Serves objects that stay in the caller, since a copy would be of no use: an Optuna trial, or the caller's logging.

The call's process gets a stand-in. It passes each use on over a local connection, and waits for the answer.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import itertools
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from foldrunner.core.options.checks import is_instance
from foldrunner.errors import TaskError

_REFUSAL = (
    "a copy of an Optuna trial would tell its study nothing. Call suggest_* before run_folds, and pass the values "
    "as params; or use isolated(objective), where the real trial answers"
)


class Address(NamedTuple):
    place: str
    key: bytes


class Served:
    """The objects that one call may use. They are served until `close`."""

    def __init__(self) -> None:
        self.has_optuna = False
        self.wake: Callable[[], object] = lambda: None  # has the calling thread come to `answer_waiting`
        self._numbers: dict[int, int] = {}  # by the object's id
        self._waiting: deque[tuple[Callable[[], bytes], Callable[[bytes], object]]] = deque()

    def answer_later(self, reply: Callable[[], bytes], send: Callable[[bytes], object]) -> None:
        """Leaves a request to the thread that made the call, since Optuna keeps a study's state by thread."""
        self._waiting.append((reply, send))
        self.wake()

    def answer_waiting(self) -> None:
        while self._waiting:
            reply, send = self._waiting.popleft()
            with contextlib.suppress(OSError):  # the process has been killed since it asked
                send(reply())

    def stand_in(self, value: Any, kind: type = object) -> StandIn:
        """Serves an object. The process that unpickles the stand-in imports `kind`, for `isinstance`."""
        if id(value) not in self._numbers:
            self._numbers[id(value)] = number = next(_counter)
            _objects[number] = (value, self)
        return StandIn(_own_address(), self._numbers[id(value)], kind)

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Within the block, Optuna's objects are pickled as stand-ins."""
        token = _packing_for.set(self)
        try:
            yield
        finally:
            _packing_for.reset(token)

    def close(self) -> None:
        while self._numbers:
            del _objects[self._numbers.popitem()[1]]


_packing_for: contextvars.ContextVar[Served | None] = contextvars.ContextVar("packing_for", default=None)
_objects: dict[int, tuple[Any, Served]] = {}
_counter = itertools.count()
_addresses: dict[int, Address] = {}  # by pid, as a fork does not inherit the thread that listens
_starting = threading.Lock()


def is_packing_a_call() -> bool:
    return _packing_for.get() is not None


def must_stay(value: Any) -> bool:
    """Tells whether a value must not be copied. A task of `run_folds` may read the copy of a study."""
    if "optuna" not in sys.modules:
        return False
    if is_instance(value, "optuna.trial", "Trial"):
        return True
    is_of_a_study = is_instance(value, "optuna.study", "Study") or is_instance(value, "optuna.storages", "BaseStorage")
    return is_of_a_study and is_packing_a_call()


def reduce_staying(value: Any) -> tuple[Any, ...]:
    """Pickles a value that `must_stay` as a stand-in. Raises where nobody would answer the stand-in."""
    served = _packing_for.get()
    if served is None:
        raise TaskError(_REFUSAL)
    served.has_optuna = True
    return served.stand_in(value, type(value)).__reduce_ex__(5)


# The caller's end


def _own_address() -> Address:
    from multiprocessing.connection import Listener

    with _starting:
        if os.getpid() not in _addresses:
            # On Linux the socket has no file, whose path might be too long. The key keeps other users out.
            place = f"\0foldrunner-{os.urandom(8).hex()}" if sys.platform == "linux" else None
            key = os.urandom(32)
            listener = Listener(place, authkey=key, backlog=64)
            threading.Thread(target=_accept, args=[listener], name="foldrunner-served", daemon=True).start()
            _addresses[os.getpid()] = Address(place or str(listener.address), key)
        return _addresses[os.getpid()]


def _accept(listener: Any) -> None:
    from multiprocessing import AuthenticationError

    while True:
        with contextlib.suppress(OSError, EOFError, AuthenticationError):  # a process may be killed as it connects
            threading.Thread(target=_answer, args=[listener.accept()], name="foldrunner-served", daemon=True).start()


def _answer(connection: Any) -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        while True:
            request = connection.recv_bytes()
            number, reply = int.from_bytes(request[:8], "little"), functools.partial(_reply_to, request)
            target, served = _objects.get(number, (None, None))
            if served and type(target).__module__.partition(".")[0] != "foldrunner":  # logging need not wait
                served.answer_later(reply, connection.send_bytes)
            else:
                connection.send_bytes(reply())


def _reply_to(request: bytes) -> bytes:
    try:
        return _carry_out(int.from_bytes(request[:8], "little"), *pickle.loads(request[8:]))
    except Exception as error:
        return bytes(cloudpickle.dumps(("raised", error)))


def _carry_out(number: int, action: str, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> bytes:
    target, served = _objects[number]
    value: Any = None
    if action == "set":
        setattr(target, name, *arguments)
    elif action == "call":
        value = getattr(target, name)(*arguments, **named)
    elif name == "optimize":
        raise TaskError("study.optimize() would run in the caller. Call it there, on isolated(objective).")
    else:
        value = getattr(target, name)
        if callable(value):
            return pickle.dumps(("method", None))
    reply = io.BytesIO()
    with served.packing():
        _ReplyPickler(reply).dump(("returned", value))
    return reply.getvalue()


class _ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return reduce_staying(value) if must_stay(value) else super().reducer_override(value)


# The call's end

_connections = threading.local()


def _ask(address: Address, number: int, *request: Any) -> tuple[str, Any]:
    if getattr(_connections, "owner", None) != (os.getpid(), address):  # a fork must not speak on its parent's
        from multiprocessing.connection import Client

        _connections.own = Client(address.place, authkey=address.key)
        _connections.owner = (os.getpid(), address)
    _connections.own.send_bytes(number.to_bytes(8, "little") + cloudpickle.dumps(request))
    kind, value = pickle.loads(_connections.own.recv_bytes())
    if kind == "raised":
        raise value
    return kind, value


def _stand_in(address: Address, number: int, kind: type) -> Any:
    if address == _addresses.get(os.getpid()) and number in _objects:  # it has come back to the caller
        return _objects[number][0]
    return StandIn(address, number, kind)


class StandIn:
    """Behaves as the caller's object, also to `isinstance`."""

    __slots__ = ("_address", "_kind", "_number")

    def __init__(self, address: Address, number: int, kind: type) -> None:
        for name, value in zip(StandIn.__slots__, (address, kind, number), strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        kind, value = _ask(self._address, self._number, "get", name, (), {})
        if kind != "method":
            return value
        return lambda *arguments, **named: _ask(self._address, self._number, "call", name, arguments, named)[1]

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self._address, self._number, "set", name, (value,), {})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _stand_in, (self._address, self._number, self._kind)

    def __repr__(self) -> str:
        return f"<the caller's {self._kind.__name__}>"
