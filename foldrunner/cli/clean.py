"""`clean`: shows what a run no longer needs, and deletes it only when told to."""

from __future__ import annotations

import shlex
from pathlib import Path

from foldrunner.cli.json_output import print_json
from foldrunner.core.options.safe_text import encodable
from foldrunner.core.options.units import MIB, format_size, plural
from foldrunner.core.store.folder import RunFolder
from foldrunner.results.cleaning import clean, find_leftovers


def clean_run(path: Path, deletes: bool, as_json: bool) -> None:
    folder = RunFolder(path)
    found = clean(folder) if deletes else find_leftovers(folder)
    if as_json:
        sizes = {kind: {str(file): size for file, size in files.items()} for kind, files in vars(found).items()}
        print_json({"deleted": deletes, **sizes})
        return
    if not (found.checkpoints or found.superseded):
        print("There is nothing to clean.")
        return
    for kind, files in (("Checkpoints of done trials", found.checkpoints), ("Superseded attempts", found.superseded)):
        size = sum(files.values())
        print(f"{kind}: {format_size(size) if size >= MIB else f'{size:,} bytes'} in {plural(len(files), 'file')}")
    if deletes:
        print("Deleted. Results, predictions and the task's own files are kept.")
        return
    if found.checkpoints:
        print("A checkpoint holds the only copy of a model unless the task has saved another in trial.dir.")
    when = "The run is still working. Once it has ended, delete them" if folder.has_writer() else "Delete them"
    print(encodable(f"{when} with: foldrunner clean {shlex.quote(str(path))} --yes"))
