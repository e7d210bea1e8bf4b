"""A trial is sent what differs between the caller and a fresh import, however the caller made that difference."""

import os
import sys
from pathlib import Path

import pytest

CONFIG = """
    import dataclasses, functools, os, threading, time
    EPOCHS = int(os.environ.get("EPOCHS", 1))
    LOCK, STARTED = threading.Lock(), time.time_ns()
    OPTIONS = {"lr": 1, "gone": 1}
    DEFAULTS = {"depth": 1}
    ACTIVE = DEFAULTS
    BASE = {"width": 1}
    HOLDER = functools.partial(dict.get, BASE, "width")
    NAMES = []
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        size: int = 1
    frozen = Frozen()
    def counter():
        count = 1
        def read(new=None):
            nonlocal count
            count = new or count
            return count
        return read
    count = counter()
    def names(names=NAMES):
        return len(names)
    def loss():
        return 1
"""
STUDY = """
    import functools, sys
    import config
    from foldrunner import run_folds

    def train(trial, options):
        with config.LOCK:
            options["shared"] = 11
        return {
            "setattr": config.EPOCHS,
            "update": config.OPTIONS["lr"],
            "deleted": 3 + ("gone" in config.OPTIONS),
            "copy": config.ACTIVE["depth"] * 4 + config.DEFAULTS["depth"] - 5,
            "original": config.BASE["width"] + config.HOLDER(),
            "frozen": config.frozen.size,
            "closure": config.count(),
            "default": config.names(),
            "patch": config.loss(),
            "plugin": config.OPTIONS["plugin"],
            "alias": config.OPTIONS["shared"],
            "clock": config.STARTED > 0,
        }

    def configure(module, epochs):
        import plugin
        for name, value in {"EPOCHS": epochs, "BASE": {"width": 4}, "ACTIVE": {"depth": 2}}.items():
            setattr(module, name, value)
        module.OPTIONS.update(lr=2)
        module.OPTIONS.pop("gone")
        object.__setattr__(module.frozen, "size", 6)
        module.count(7)
        module.NAMES.extend("abcdefgh")
        plain = module.loss
        module.loss = functools.wraps(plain)(lambda: plain() + 8)

    if __name__ == "__main__":
        configure(config, int(sys.argv[1]))
        run_folds(functools.partial(train, options=config.OPTIONS), out="run")
"""


def test_what_differs_arrives_and_counts_unless_it_comes_from_the_clock(project):
    project.write("config.py", CONFIG)
    project.write("plugin.py", "import config\nconfig.OPTIONS['plugin'] = 10")
    project.write("study.py", STUDY)
    shown = project.python("study.py", 20).err
    assert project.trials().filter(like="metrics.").values.tolist() == [[20, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 1]]
    assert "config.ACTIVE" in shown and "LOCK" not in shown and "Warning" not in shown
    shown = project.python("study.py", 20).err
    assert "config.STARTED" in shown and "Warning" not in shown
    assert "Changed: value config.EPOCHS." in project.python("study.py", 1, expected=1).err


def test_a_value_that_cannot_be_sent_is_refused_if_the_task_uses_it(project):
    project.write("config.py", "JOURNAL = None")
    script = """
        import config, os
        from foldrunner import run_folds
        if __name__ == "__main__":
            config.JOURNAL = open(os.devnull, "w")
            run_folds(lambda trial: config.JOURNAL is None, out="run")
    """
    assert "'config.JOURNAL'" in project.python(project.write("study.py", script), expected=1).err
    assert not os.path.exists("run")


def test_a_top_level_that_fails_in_a_new_process_is_told_of_before_any_trial(project):
    project.write_study("os.mkdir('outputs')\ntrain = lambda trial: 1")
    assert "FileExistsError" in project.python("study.py", expected=1).err
    assert not os.path.exists("run")


def test_a_top_level_may_delete_only_what_it_has_made(project):
    script = """
        import os, shutil, tempfile
        from foldrunner import run_folds
        with tempfile.TemporaryDirectory() as folder:
            open(f"{folder}/scratch", "w").close()
            os.remove(f"{folder}/scratch")
        os.makedirs("outputs", exist_ok=True)
        if __name__ == "__main__":
            open("outputs/notes", "w").close()
            run_folds(lambda trial: 1, out="run")
    """
    project.python(project.write("study.py", script))
    project.edit("study.py", "os.makedirs(", "shutil.rmtree('outputs', ignore_errors=True); os.makedirs(")
    assert "line 6: the top level deletes" in project.python("study.py", expected=1).err
    assert Path("outputs/notes").exists()


def test_a_function_that_only_a_file_names_counts_once_it_has_run(project):
    project.write("model.txt", "__main__:small")
    body = """
        import pkgutil
        WIDTH = 111
        def small():
            return WIDTH
        def plot():
            return 333
        train = lambda trial: pkgutil.resolve_name(open("model.txt").read())()
    """
    project.study(body)
    project.edit("study.py", "333", "444")
    assert "Warning" not in project.python("study.py").err
    project.edit("study.py", "111", "222")
    assert "function small" in project.python("study.py", expected=1).err


@pytest.mark.slow
def test_another_version_of_a_library_is_refused_only_if_trials_are_left(project):
    site = project.path / "env/site-packages"
    project.write(site / "scorer/__init__.py", "")
    project.write(site / "scorer-1.0.dist-info/METADATA", "Name: scorer\nVersion: 1.0\n")
    project.write_study("import scorer, sys\ntrain = lambda trial: 1", "cv=2, only_folds=int(sys.argv[1])")

    def call(fold, expected):
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]])}
        return project.start(sys.executable, "study.py", fold, env=env).finish(expected).err

    call(0, expected=0)
    (site / "scorer-1.0.dist-info").rename(site / "scorer-2.0.dist-info")
    project.write(site / "scorer-2.0.dist-info/METADATA", "Name: scorer\nVersion: 2.0\n")
    assert "scorer" not in call(0, expected=0)
    assert "library scorer (was 1.0, is 2.0)" in call(1, expected=1)
