"""Starts the calls of a loop from fork servers that outlast each call's scheduler.

Under `spawn` too there is a server, on Linux. It has imported foldrunner and nothing of the user's, so each call still
imports its libraries anew, and is only spared the start of two Pythons.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from foldrunner.core.scheduler.process_pool import ProcessPool, Setting
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import TaskSpec
from foldrunner.core.system.forkserver_client import ForkServer
from foldrunner.core.system.processes import ProcessTree

_MOST_SERVERS = 8  # one for each card, and a new one whenever the caller changes a variable
_Result = TypeVar("_Result")


class _ServerThread:
    """Does all the work on the servers in one thread, as a server dies with the thread that has started it."""

    def __init__(self) -> None:
        self.servers: dict[Setting, ForkServer] = {}
        self._orders: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="foldrunner-forks", daemon=True).start()

    def do(self, work: Callable[[], _Result]) -> _Result:
        future: Future[_Result] = Future()
        self._orders.put((work, future))
        return future.result()

    def _serve(self) -> None:
        while True:
            work, future = self._orders.get()
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)


_threads: dict[int, _ServerThread] = {}  # by pid, as a fork of the caller lacks the thread
_making_thread = threading.Lock()


class LastingProcessPool(ProcessPool):
    """Shares its fork servers with the process's later pools."""

    def __init__(self, start_method: str) -> None:
        super().__init__(start_method)
        self._is_bare = not self.forks
        self.forks = self.forks or sys.platform == "linux"
        with _making_thread:
            if os.getpid() not in _threads:
                _threads[os.getpid()] = _ServerThread()
        self._thread = _threads[os.getpid()]
        self._servers = self._thread.servers

    def setting(self, task: TaskSpec, env: Mapping[str, str], own_modules: tuple[str, ...]) -> Setting:
        setting = super().setting(task, env, own_modules)
        if self.forks and self._is_bare:
            return replace(setting, libraries=())
        return setting

    def is_ready(self, setting: Setting) -> bool:
        if self.forks:
            self._thread.do(lambda: self._make_room_for(setting))
        return self._thread.do(lambda: ProcessPool.is_ready(self, setting))

    def _make_room_for(self, setting: Setting) -> None:
        if setting not in self._servers and len(self._servers) >= _MOST_SERVERS:
            self._servers.pop(next(iter(self._servers))).close()

    def _fall_back(self, reason: str) -> None:
        if not self._is_bare:  # else nobody has asked for forks
            super()._fall_back(reason)
        self.forks = False
        self.close()

    def start(self, setting: Setting, own_env: dict[str, str], folder: AttemptFolder, lock: int) -> ProcessTree:
        return self._thread.do(lambda: ProcessPool.start(self, setting, own_env, folder, lock))

    def close(self) -> None:
        self.dismiss_standbys()
        self._servers = {}
