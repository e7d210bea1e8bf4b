"""Small projects and edits, drawn from a seed. An edit that changes the result is refused, and no other."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest

# Ways for a task to come by a number: the files, the script's top level, its guard, and the expression.
# Each has NUMBER where its number goes.
ROUTES = {
    "import": ({"a.py": "def get():\n    return NUMBER\n"}, "import a", "", "a.get()"),
    "getattr": ({"b.py": "def get():\n    return NUMBER\n"}, "", "", "getattr(__import__('b'), 'g' + 'et')()"),
    "run_path": ({"exps/c.py": "X = NUMBER\n"}, "import runpy", "", "runpy.run_path(ROOT / 'exps/c.py')['X']"),
    "exec": ({"d.py": "X = NUMBER\n"}, "", "", "(exec((ROOT / 'd.py').read_text(), d := {}), d['X'])[1]"),
    "registry": (
        {"e.py": "ALL = {}\ndef add(kind):\n    ALL[kind.__name__] = kind\n"},
        "import e\nWIDTH = NUMBER\n@e.add\nclass Net:\n    def width(self):\n        return WIDTH",
        "",
        "e.ALL['Net']().width()",
    ),
    "python": ({"f.py": "print(NUMBER)\n"}, "", "", "int(subprocess.check_output([sys.executable, ROOT / 'f.py']))"),
    "shell": (
        {"g.sh": 'HERE=$(dirname "$0")\n. "$HERE/h.sh"\necho $X\n', "h.sh": "X=NUMBER\n"},
        "",
        "",
        "int(subprocess.check_output(['sh', ROOT / 'g.sh']))",
    ),
    "cut off": (
        {"p.py": "import q\nprint(q.get())\n", "q.py": "def get():\n    return NUMBER\n"},
        "",
        "",
        "int(subprocess.check_output([sys.executable, '-B', ROOT / 'p.py'], env={}))",
    ),
    "fork": (
        {"i.py": "def get():\n    return NUMBER\n"},
        "import concurrent.futures as futures, i",
        "",
        "futures.ProcessPoolExecutor(1).submit(i.get).result()",
    ),
    "file": ({"j.dat": "NUMBER"}, "", "", "int((ROOT / 'j.dat').read_text())"),
    "variable": ({}, "", "os.environ['LEVEL'] = 'NUMBER'", "int(os.getenv('LEVEL'))"),
    "attribute": ({"k.py": "LR = 0\n"}, "import k", "k.LR = NUMBER", "k.LR"),
    "update": (
        {"m.py": "CFG = dict(optim=dict(lr=0))\n"},
        "import m",
        "m.CFG['optim'].update(lr=NUMBER)",
        "m.CFG['optim']['lr']",
    ),
    "object": (
        {"n.py": "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    depth: int = 0\ncfg = Config()\n"},
        "import n",
        "setattr(n.cfg, 'dep' + 'th', NUMBER)",
        "n.cfg.depth",
    ),
}


class Study:
    def __init__(self, project, routes):
        self.project, self.root = project, project.path / "first"
        self.numbers = dict.fromkeys(routes, 1)
        self.spare, self.jobs, self.cwd = 0, 1, self.root
        self.write()

    def write(self):
        files, tops, guards, terms = {}, [], [], []
        for name, number in self.numbers.items():
            own, top, guard, term = ROUTES[name]
            files |= {file: text.replace("NUMBER", str(number)) for file, text in own.items()}
            tops.append(top.replace("NUMBER", str(number)))
            guards.append("    " + guard.replace("NUMBER", str(number)))
            terms.append(term)
        for file in files.keys() & {"a.py", "b.py", "e.py", "f.py", "i.py", "k.py", "m.py", "n.py"}:
            files[file] += f"def spare():\n    return {self.spare}\n" + f"def new{self.spare}(): ...\n" * bool(
                self.spare
            )
        files["study.py"] = "\n".join(
            [
                "import os, pathlib, subprocess, sys\nfrom foldrunner import run_folds",
                "ROOT = pathlib.Path(__file__).parent",
                *tops,
                f"def plot():\n    return {self.spare}\ndef train(trial):\n    return {' + '.join(terms)}",
                "if __name__ == '__main__':",
                *guards,
                "    run_folds(train, out=ROOT / 'run', on_change=sys.argv[1], n_jobs=int(sys.argv[2]))\n",
            ]
        )
        for file, text in files.items():
            comment = "" if file.endswith(".dat") else f"# Version {self.spare}.\n"
            self.project.write(self.root / file, comment + text)

    def call(self, on_change="refuse"):
        options = {"cwd": self.cwd, "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}
        process = self.project.start(sys.executable, self.root / "study.py", on_change, self.jobs, **options).finish(
            None
        )
        assert process.returncode == 0 or "came from other" in process.err, process.err
        assert "Warning" not in process.err
        return process.returncode != 0, process.err

    def row(self):
        return self.project.trials(self.root / "run")[["metrics.score", "attempts", "mixed"]].values.tolist()[0]

    def harmless_edit(self, draw):
        self.spare, self.jobs = self.spare + 1, draw.randint(1, 3)
        if draw.random() < 0.5:
            self.root = Path(draw.choice([shutil.move, shutil.copytree])(self.root, f"{self.root}x"))
        self.cwd = draw.choice([self.root, self.project.path])
        self.write()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_an_edit_is_refused_exactly_if_it_changes_the_result(project, seed):
    drawn = random.Random(0).sample(sorted(ROUTES), len(ROUTES))[seed::4]  # four seeds cover them all
    # A Python that is cut off may have run any function, so beside it no edit of one is harmless.
    routes = ["cut off"] if seed == 4 else [route for route in drawn if route != "cut off"]
    draw, study = random.Random(seed), Study(project, routes)
    is_refused, shown = study.call()
    assert not is_refused, shown
    for route in routes:
        before = study.row()
        assert before[0] == sum(study.numbers.values())
        study.numbers[route] += 1
        study.write()
        if draw.random() < 0.3:
            study.call("rerun")
            before = [before[0] + 1, before[1] + 1, False]
        else:
            assert study.call()[0], route
            study.numbers[route] -= 1
        study.harmless_edit(draw)
        is_refused, shown = study.call(draw.choice(["refuse", "rerun"]))
        assert not is_refused and study.row() == before, shown
