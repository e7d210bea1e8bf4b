"""Lets a test choose the moment of a kill: each piece of work says that it has begun, and waits to be let through."""

import os

from support.inside import mark, marked, wait_for


def begin(*work):
    """Returns this process's id, for its result to carry. `work` must differ wherever running again is right."""
    mark(f"began-{os.getpid()}", f"{os.getpid()} {work}")
    wait_for(lambda: marked(f"go-{os.getpid()}") or not marked("gate"), 240)
    return os.getpid()


def end(result):
    mark(f"ended-{os.getpid()}")
    return result
