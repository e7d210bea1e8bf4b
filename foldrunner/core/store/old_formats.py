"""Reads what run folders of formats 1 and 2 hold differently. No other module knows of those formats."""

from __future__ import annotations

from foldrunner.core.store.records import FORMAT, Manifest
from foldrunner.errors import FolderError


def refuse_stored_task(manifest: Manifest) -> None:
    """Refuses to run a task that an earlier release has pickled, since the pickle names that release's modules."""
    if manifest.format < FORMAT:
        raise FolderError(
            f"This run was stored by foldrunner {manifest.version}, whose stored task cannot be run. "
            "Make the same call again: it keeps the done trials, and goes on with the others."
        )
