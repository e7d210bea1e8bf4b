"""What `--json` prints."""

from __future__ import annotations

import json
import math
from typing import Any

from foldrunner.results.caveats import caveats
from foldrunner.results.snapshot import Snapshot
from foldrunner.results.tables import summary_table, trials_table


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


def as_document(snapshot: Snapshot) -> dict[str, Any]:
    writer = snapshot.folder.writer()
    return {
        "dir": str(snapshot.folder.path),
        "ok": snapshot.ok,
        "running": snapshot.folder.has_writer(),
        "slurm_jobs": writer.get("jobs", []),
        "trials": trials_table(snapshot).rows,
        "summary": summary_table(snapshot).rows,
        "warnings": [*writer.get("notices", []), *caveats(snapshot)],
    }
