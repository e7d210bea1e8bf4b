"""Brings foldrunner's hooks to every Python process of a trial: scripts, torchrun ranks, subprocesses.

This folder is on their PYTHONPATH. It may be any Python, with or without foldrunner installed.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 10) and ("FOLDRUNNER_ATTEMPT" in os.environ or "FOLDRUNNER_DIAGNOSE" in os.environ):
        sys.path.insert(0, os.path.normpath(os.path.join(here, *[os.pardir] * 4)))
        try:
            __import__("foldrunner")
        finally:
            del sys.path[0]
        from foldrunner.core.trial.set_up import install_hooks

        install_hooks()

    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file hides, if there is one
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
