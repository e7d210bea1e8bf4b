"""Imports a tracker's library when it is asked for, and says how to install one that is missing."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable

from foldrunner.core.options.spelling import spell
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import ArgumentError
from foldrunner.results.trackers.feed import Tracker

LIVE = ("tensorboard", "mlflow")  # each is the name of a module here, of a library and of an extra
_NO_TELEMETRY = "MLFLOW_DISABLE_TELEMETRY"


def load_tracker(name: str) -> Callable[[RunFolder], Tracker]:
    # MLflow reads this as it loads. Nothing is to leave the machine on foldrunner's account, and the trials'
    # environment is to stay the caller's.
    was_set = _NO_TELEMETRY in os.environ
    os.environ.setdefault(_NO_TELEMETRY, "true")
    try:
        module = importlib.import_module(f"foldrunner.integrations.trackers.to_{name}")
    except ImportError as error:
        raise ArgumentError(
            f"{spell('track', name)} needs {name}, which cannot be imported: {error}. "
            f"Install it with: pip install {name}"
        ) from None
    finally:
        if not was_set:
            del os.environ[_NO_TELEMETRY]
    opener: Callable[[RunFolder], Tracker] = module.open_tracker
    return opener
