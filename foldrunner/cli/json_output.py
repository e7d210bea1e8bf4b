"""Writes what `--json` prints. NaN and infinity become null, since strict parsers refuse them."""

from __future__ import annotations

import json
import math
from typing import Any

from foldrunner.results.caveats import caveats
from foldrunner.results.choices import selected_table
from foldrunner.results.tables import summary_table, trials_table
from foldrunner.results.time_left import seconds_left
from foldrunner.results.view import RunView


def json_text(document: Any) -> str:
    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(document), indent=1) + "\n"


def print_json(document: Any) -> None:
    print(json_text(document), end="")


def as_document(view: RunView) -> dict[str, Any]:
    writer = view.folder.writer()
    return {
        "dir": str(view.folder.path),
        "ok": view.ok,
        "running": view.folder.has_writer(),
        "seconds_left": seconds_left(view),
        "slurm_jobs": writer.get("jobs", []),
        "trials": trials_table(view).rows,
        "summary": summary_table(view).rows,
        "selected": selected_table(view).rows if view.is_nested else [],
        "warnings": [*writer.get("notices", []), *caveats(view)],
    }
