"""The versions and commit that a paper has to state."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import subprocess

_LIBRARIES = ("torch", "monai", "numpy", "scikit-learn")


def provenance(folder: str) -> dict[str, str]:
    facts = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    describe = [
        "git",
        "--no-optional-locks",
        "describe",
        "--always",
        "--abbrev=12",
        "--exclude=*",
        "--dirty= (modified)",
    ]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(describe, cwd=folder, capture_output=True, text=True, check=True, timeout=5)
        facts["commit"] = done.stdout.strip()
    return facts
