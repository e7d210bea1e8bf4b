import csv
import json
import os
import shutil
import sys
from pathlib import Path

import cast
import pytest
from support import cluster as clusters

from foldrunner.demo.volumes import write_volumes

ROOT = Path(__file__).parents[2]
cluster = clusters.cluster


@pytest.fixture
def clone(project, monkeypatch):
    """The files of a clone but for the package, which has to be the installed one."""
    for name in ("conf", "tutorials"):
        shutil.copytree(ROOT / name, project.path / name, ignore=shutil.ignore_patterns("runs"))
    monkeypatch.setenv(
        "PATH", os.pathsep.join([str(project.path / "bin"), os.path.dirname(sys.executable)]), os.pathsep
    )
    return project


@pytest.fixture
def readers_folder(clone):
    """With the files that examples name."""
    for name, text in cast.FILES.items():
        clone.write(name, text).chmod(0o755)
    cases = write_volumes(Path("scans"))[:20]
    rows = [case | {"diagnosis": ["benign", "tumour"][number // 2 % 2]} for number, case in enumerate(cases)]
    with open("cases.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    clone.write("dataset.json", json.dumps({"training": cases}))
    return clone
