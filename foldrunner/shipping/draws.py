"""Lets the global generators' states travel to a call and back, so that a script draws what it would draw alone.

States are kept as pickles, by the name of the generator's module: a process that lacks a library need not import it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from foldrunner.core.system.torch_cuda import started_cuda
from foldrunner.core.trial.generators import _drew_its_own_seed, set_state, state_of
from foldrunner.core.trial.imports import when_imported

TORCH, CUDA = "torch", "torch.cuda"
_GENERATORS: dict[str, Callable[[Any], Any]] = {
    "random": lambda module: module._inst,
    "numpy.random": lambda module: module.mtrand._rand,
    TORCH: lambda module: module.default_generator,
    "monai.transforms.transform": lambda module: module.Randomizable.R,
}
_SEEDING_FUNCTIONS = {"random": "seed", "numpy.random": "seed", TORCH: "manual_seed"}
NAMES = tuple(_GENERATORS)


def pickled_state(generator: Any) -> bytes:
    return pickle.dumps(state_of(generator))


def _state(name: str) -> bytes:
    return pickled_state(_GENERATORS[name](sys.modules[name]))


def _set(name: str, state: bytes, module: Any) -> None:
    set_state(_GENERATORS[name](module), pickle.loads(state))


@dataclass
class Drawn:
    """What a call has done to the global generators."""

    states: dict[str, bytes] = field(default_factory=dict)  # of those that it has changed
    used: set[str] = field(default_factory=set)  # it drew from the state that it was given


# In the call's process


class DrawWatch:
    """Sets the caller's states, and finds out which of them the call draws from."""

    def __init__(self, given: dict[str, bytes]) -> None:
        self._given = given
        self._before: dict[str, bytes] = {}
        self._is_used: dict[str, bool] = {}  # as it stood when the call first seeded the generator
        for name in _GENERATORS:
            when_imported(name, functools.partial(self._begin, name))

    def _begin(self, name: str, module: Any) -> None:
        if name in self._given:
            _set(name, self._given[name], module)
        if name == TORCH and CUDA in self._given:
            _set_on_cards(module, pickle.loads(self._given[CUDA]))
        self._before[name] = _state(name)
        if name in _SEEDING_FUNCTIONS:
            plain = getattr(module, _SEEDING_FUNCTIONS[name])

            @functools.wraps(plain)
            def seed(*arguments: Any, **named: Any) -> Any:
                if name not in self._is_used:
                    self._is_used[name] = _state(name) != self._before[name]
                return plain(*arguments, **named)

            seed.__module__, seed.__qualname__ = name, _SEEDING_FUNCTIONS[name]  # where a pickle finds it
            setattr(module, _SEEDING_FUNCTIONS[name], seed)

    def end(self) -> Drawn:
        drawn = Drawn()
        for name, before in self._before.items():
            is_changed = _state(name) != before
            if is_changed or name in self._is_used:
                drawn.states[name] = _state(name)
            if self._is_used.get(name, is_changed or (name == TORCH and started_cuda())):
                drawn.used.add(name)
        if started_cuda():
            drawn.states[CUDA] = pickle.dumps([state.tolist() for state in sys.modules[CUDA].get_rng_state_all()])
        elif TORCH in self._is_used:
            drawn.states[CUDA] = pickle.dumps(sys.modules[TORCH].initial_seed())
        return drawn


def _set_on_cards(torch: Any, state: int | list[list[int]]) -> None:
    """Sets a seed or the cards' states. torch applies them when CUDA starts, so this makes no context."""
    if torch.cuda.is_initialized() or isinstance(state, list):
        torch.cuda._lazy_seed_tracker.__init__()  # a seed that waits there would be applied last
    if isinstance(state, int):
        torch.cuda.manual_seed_all(state)
        # As in `seed_everything`: else it would also run over a state that the call restores.
        torch.cuda._queued_calls.extend(filter(None, torch.cuda._lazy_seed_tracker.get_calls()))
        torch.cuda._lazy_seed_tracker.__init__()
        return
    for card, values in enumerate(state[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(torch.tensor(values, dtype=torch.uint8, device="cpu"), card)


# In the caller

_lock = threading.Lock()
_in_flight: list[dict[str, bytes]] = []
_without_a_home: dict[str, bytes] = {}  # of libraries that only calls have imported, and of the cards
_seed_of_cards_then: list[Any] = [None]


def _waiting_seed_of_cards() -> Any:
    """Returns the callback in which torch keeps the latest seed for CUDA until that starts."""
    calls = sys.modules[CUDA]._lazy_seed_tracker.get_calls() if CUDA in sys.modules else []
    return next((call[0] for call in reversed(calls) if call), None)


def _callers_states() -> dict[str, bytes]:
    states = _without_a_home | {name: _state(name) for name in _GENERATORS if name in sys.modules}
    waiting = _waiting_seed_of_cards()
    if started_cuda():
        states[CUDA] = pickle.dumps([sys.modules[CUDA].get_rng_state().tolist()])
    elif waiting and waiting is not _seed_of_cards_then[0]:  # the caller has set a seed since the last call
        seed = inspect.getclosurevars(waiting).nonlocals.get("seed")
        if seed is not None:
            states[CUDA] = pickle.dumps(seed)
    return states


@contextlib.contextmanager
def states_for_a_call() -> Iterator[dict[str, bytes]]:
    """Gives the caller's states. A call that overlaps another gets none, or both would draw the same numbers."""
    with _lock:
        states = {} if _in_flight else _callers_states()
        _in_flight.append(states)
    try:
        yield states
    finally:
        with _lock:
            _in_flight.remove(states)


def calls_in_flight() -> int:
    return len(_in_flight)


def take_back(drawn: Drawn) -> None:
    """Moves the caller's generators to where the call has left them."""
    with _lock:
        for name, state in drawn.states.items():
            if name == CUDA and started_cuda():
                _set_on_cards(sys.modules[TORCH], pickle.loads(state))
            elif name == CUDA:
                _without_a_home[name], _seed_of_cards_then[0] = state, _waiting_seed_of_cards()
            elif name in sys.modules:
                _set(name, state, sys.modules[name])
            else:
                _without_a_home[name] = state


def seeded_digests(is_random_seeded: bool) -> dict[str, str]:
    """Digests the state of each generator. All unseeded states count as one, since they differ in every run."""
    digests = dict.fromkeys(_GENERATORS, "unseeded")
    for name in _GENERATORS.keys() & sys.modules.keys():
        generator = _GENERATORS[name](sys.modules[name])
        if name == "random":
            is_seeded = is_random_seeded
        elif name == TORCH:
            is_seeded = generator.initial_seed() < 2**32  # torch's own has over 50 random bits
        else:
            is_seeded = not _drew_its_own_seed(generator)
        if is_seeded:
            digests[name] = hashlib.sha256(_state(name)).hexdigest()[:16]
    return digests
