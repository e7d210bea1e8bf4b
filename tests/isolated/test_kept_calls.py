"""With `out`, a rerun loads the finished calls, and never a stale one."""

import csv
import os
from pathlib import Path

import pytest
from support.inside import marks

from foldrunner import FoldrunnerError, isolated, load_run, run_folds

SCRIPT = """
    import os, random
    import numpy as np
    import helpers
    from foldrunner import isolated
    from support.inside import mark
    np.random.seed(0)
    SCALE, UNREAD = 2, 1

    @isolated(out="run", timeout=100)
    def train(rows, offset=0):
        mark(f"call-{os.getpid()}")
        random.random()  # unseeded
        print("training")
        return helpers.twice(rows.sum()) * SCALE + float(open("level.txt").read()) + np.random.rand()

    print([train(np.arange(size)) for size in (2, 2)], np.random.rand())
    """


@pytest.fixture
def first(project):
    project.write("helpers.py", "def twice(x): return 2 * x\ndef spare(): return 0\n")
    project.write("level.txt", "1")
    return project.python(project.write("loop.py", SCRIPT))


def test_a_rerun_loads_each_call_and_draws_what_it_drew_before(project, first):
    project.edit("loop.py", "2, 1", "2, 5")
    project.edit("loop.py", "timeout=100", "timeout=200")
    project.edit("loop.py", "train(np.arange(size))", "train(offset=0, rows=np.arange(size))")
    project.edit("helpers.py", "return 0", "return 1")
    again = project.python("loop.py")
    assert len(marks("call-*")) == 2 == again.err.count("is loaded")
    assert first.out == "training\n" * 2 + again.out
    assert len(set(load_run("run").returned().values())) == 2
    status = project.cli("status", "run").out
    assert "2 done" in status.replace(" of 2", "") and "mixed" not in status and "metric" not in status
    assert "training" in project.cli("logs", "run").out
    assert "again" in project.cli("resume", "run", expected=None).err


def test_nothing_stale_is_served(project, first):
    for file, old, new, named in [
        ("loop.py", "* SCALE", "/ SCALE", "function train"),
        ("loop.py", "2, 1", "3, 1", "SCALE"),
        ("loop.py", "seed(0)", "seed(1)", "numpy.random"),
        ("helpers.py", "2 * x", "3 * x", "twice"),
        ("level.txt", "1", "22", "level.txt"),
    ]:
        project.edit(file, old, new)
        assert named in project.python("loop.py", expected=1).err.partition("Changed:")[2]
        project.edit(file, new, old)
    assert len(marks("call-*")) == 2
    project.edit("loop.py", "2, 1", "3, 1")
    project.edit("loop.py", "timeout=100", "on_change='keep'")
    assert project.python("loop.py").out in first.out
    assert project.column("mixed") == [True, True]
    project.edit("loop.py", "'keep'", "'rerun'")
    assert project.python("loop.py").out != first.out
    assert len(marks("call-*")) == 4 and project.column("mixed") == [False, False]


def test_a_global_that_the_loop_changes_is_part_of_the_call(project):
    script = """
        import os, random, sys
        from foldrunner import isolated
        from support.inside import mark
        random.seed(0)
        config = {}

        @isolated(out="run")
        def train():
            mark(f"call-{os.getpid()}")
            random.seed(5)  # so that the calls before it do not matter
            return rate * config["depth"] + int(random.random())

        for rate in map(int, sys.argv[1:]):
            config["depth"] = rate + 1
            print(train())
        """
    project.write("loop.py", script)
    assert project.python("loop.py", "1", "2").out.split() == ["2", "6"]
    assert project.python("loop.py", "3", "2", "1").out.split() == ["12", "6", "2"]
    assert len(marks("call-*")) == 3


def test_a_failed_call_runs_again_and_two_functions_share_a_folder(project):
    script = """
        import os
        from foldrunner import isolated
        print(isolated(lambda: os.getpid(), out="run")())

        @isolated(out="run")
        def evaluate():
            os.stat("ready")

        evaluate()
        """
    failed = project.python(project.write("loop.py", script), expected=1)
    Path("ready").touch()
    assert project.python("loop.py").out == failed.out
    assert project.column("attempts") == [1, 2] and load_run("run").ok


def test_a_folder_of_folds_is_refused():
    run_folds(lambda trial: 1, out="run")
    with pytest.raises(FoldrunnerError, match="holds a run of folds"):
        isolated(os.getpid, out="run")()


def test_calls_with_two_versions_of_a_library_do_not_mix_unasked(project, monkeypatch):
    """The library lies in a plain folder, as after `pip install --target`."""
    monkeypatch.setenv("PYTHONPATH", str(project.write("plain/optics.py", "").parent), prepend=os.pathsep)
    project.write("plain/optics-1.0.dist-info/RECORD", "optics.py,,\n")
    project.write("plain/optics-1.0.dist-info/METADATA", "Name: optics\nVersion: 1.0\n")
    script = """
        import sys, optics
        from foldrunner import isolated
        train = isolated(lambda fold: hasattr(optics, "NEW"), out="run", on_change=sys.argv[1])
        print(*(train(int(fold)) for fold in sys.argv[2:]))
        """
    project.python(project.write("loop.py", script), "refuse", "0")
    project.write("plain/optics.py", "NEW = 1")
    Path("plain/optics-1.0.dist-info").rename("plain/optics-2.0.dist-info")
    project.edit("plain/optics-2.0.dist-info/METADATA", "1.0", "2.0")
    assert project.python("loop.py", "refuse", "0").out == "False\n"  # nothing is left to run
    assert "library optics (was 1.0, is 2.0)" in project.python("loop.py", "refuse", "0", "1", expected=1).err
    assert project.column("attempts") == [1]
    assert project.python("loop.py", "keep", "0", "1").out == "False True\n"
    assert project.column("mixed") == [True, False]
    assert "library optics" in project.python("loop.py", "refuse", "1", "0", expected=1).err
    assert project.python("loop.py", "rerun", "0", "1").out == "True True\n"
    assert project.column("mixed") == [False, False] and project.column("attempts") == [2, 1]


FILES = """
    import os, sys
    from pathlib import Path
    from foldrunner import isolated
    from support.inside import mark

    @isolated(out="run")
    def train(fold, rate):
        mark(f"call-{os.getpid()}")
        Path("best.txt").write_text(str(fold))
        Path(f"weights{fold}.txt").write_text(rate)
        with open("train.log", "a") as log:
            print(Path("best.txt").read_text(), file=log)

    for fold in range(2):
        train(fold, sys.argv[1])
        pass
    """


def test_a_call_runs_again_if_the_script_reads_its_file_and_that_has_changed(project):
    project.write("loop.py", FILES.replace("pass", "print(Path(f'weights{fold}.txt').read_text())"))
    for rate in "121":
        assert project.python("loop.py", rate).out.split() == [rate, rate]
    os.utime("weights0.txt", (1, 1))
    os.remove("weights1.txt")
    again = project.python("loop.py", "1")
    assert again.out.split() == ["1", "1"] and "weights1.txt" in again.err and len(marks("call-*")) == 7
    os.remove("weights1.txt")
    project.edit("loop.py", "print(Path(f'weights{fold}.txt').read_text())", "pass")
    assert project.python("loop.py", "1").err.count("is loaded") == 2


def test_a_table_that_the_script_begins_and_each_call_adds_to_is_whole_on_a_rerun(project):
    script = FILES.replace("    for fold", '    Path("train.log").write_text("")\n    for fold')
    project.write("loop.py", script + "print(Path('train.log').read_text().split(), len('a secret'))")
    assert [project.python("loop.py", "1").out for _ in range(2)] == ["['0', '1'] 8\n"] * 2
    notes = [path.read_text() for path in Path("run").rglob("readers.json")]
    assert notes and "secret" not in "".join(notes)


def test_logs_and_scratch_files_outdate_no_call(project):
    project.write("loop.py", FILES.replace("pass", "Path('train.log').read_text()") + "print(open('best.txt').read())")
    project.python("loop.py", "1")
    os.remove("weights0.txt")
    assert project.python("loop.py", "1").out == "1\n" and len(marks("call-*")) == 2
    project.edit("loop.py", "range(2)", "range(3)")
    assert [project.python("loop.py", "1").out for _ in range(2)] == ["2\n"] * 2 and len(marks("call-*")) == 3


@pytest.mark.parametrize("read", ["Path('best.txt').read_text()", "isolated(lambda: open('best.txt').read())()"])
def test_a_new_reader_never_gets_the_file_of_another_call(project, read):
    project.python(project.write("loop.py", FILES), "1")
    project.edit("loop.py", "pass", f"print({read})")
    refused = project.python("loop.py", "1", expected=1)
    assert not refused.out and "best.txt" in refused.err
    assert project.python("loop.py", "1").out.split() == ["0", "1"]


def test_keep_gives_the_result_that_an_undone_edit_brought_back(project):
    script = """
        from foldrunner import isolated
        print(isolated(lambda: "{}", out="run", on_change="{}")())
        """
    steps = [("A", "rerun"), ("B", "rerun"), ("A", "rerun"), ("C", "keep"), ("C", "rerun")]
    assert [project.python(project.write("loop.py", script.format(*step))).out[0] for step in steps] == list("ABAAC")


@pytest.mark.filterwarnings("ignore:These configs are mixed")
def test_run_folds_keeps_that_result_too(project):
    def score(value, on_change):
        run_folds(lambda trial: {"score": value}, out="run", on_change=on_change)
        return project.trials().filter(like="score").squeeze()

    assert [score(1, "rerun"), score(2, "rerun"), score(1, "rerun"), score(3, "keep")] == [1, 2, 1, 1]


def test_only_the_flags_that_a_call_can_read_count(project):
    script = """
        import argparse, sys
        from foldrunner import isolated
        reads = isolated(lambda args: [args.rate for _ in "a"][0], out="reads")
        passes_on = isolated(lambda args: str(args), out="passes")
        args = argparse.Namespace(rate=sys.argv[1], save=sys.argv[2])
        print(reads(args), passes_on(args))
        """
    project.python(project.write("loop.py", script), "1", "a")
    again = project.python("loop.py", "1", "b")
    assert "save='b'" in again.out and "loaded from" in again.err and "Namespace that" in again.err
    assert project.python("loop.py", "2", "b").out.startswith("2 ")


def test_a_changed_flag_is_not_called_code(project):
    script = """
        import argparse, sys
        from foldrunner import isolated
        args = argparse.Namespace(rate=sys.argv[1])
        isolated(lambda: args.rate, out="run")()
        """
    project.python(project.write("loop.py", script), "1")
    assert "other code" not in project.python("loop.py", "2", expected=1).err


def test_status_does_not_advise_a_resume_that_is_refused(project):
    with pytest.raises(ZeroDivisionError):
        isolated(lambda: 1 / 0, out="run")()
    status = project.cli("status", "run", expected=1).out
    assert "script" in status and "foldrunner resume" not in status


def test_an_argument_that_cannot_be_sent_is_named():
    with open(os.devnull, "w") as file, pytest.raises(FoldrunnerError, match="'table'"):
        isolated(lambda fold, table: None)(0, csv.writer(file))


def test_the_advice_on_memory_names_no_option_that_calls_lack():
    with pytest.raises(FoldrunnerError, match="smaller batch") as raised:
        isolated(lambda: bytearray(2**60))()
    assert "on_oom" not in str(raised.value)
