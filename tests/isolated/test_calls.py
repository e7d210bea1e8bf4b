"""One call of an isolated function: what goes in, what comes back, and how it fails."""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.inside import GIB, hang, mark, marks, meet, wait_for, wait_for_mark

from foldrunner import FoldrunnerError, isolated


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def test_each_call_has_a_fresh_process_and_leaves_nothing(scratch):
    @isolated
    def train(fold, scale=2):
        """Trains."""
        return os.getpid(), np.arange(30) * scale + fold, None

    first, second = train(0), train(fold=1, scale=3)
    assert len({first[0], second[0], os.getpid()}) == 3
    assert (first[1][-1], second[1][-1], first[2]) == (58, 88, None)
    assert (train.__name__, train.__doc__) == ("train", "Trains.")
    assert os.listdir(scratch) == os.listdir() == []


def test_a_script_needs_no_guard_and_gets_its_own_classes_back(project):
    project.write("settings.py", "class CFG:\n    scale = 1\n")
    project.write("plugin.py", "import builtins\nbuiltins.REGISTERED = 5\n")
    script = """
        import dataclasses, os, threading, xml.dom.minidom
        import plugin
        from foldrunner import isolated
        from settings import CFG
        print("top level")
        unread = threading.Lock()

        @dataclasses.dataclass
        class Score:
            value: int

        class Study:
            offset = 100

            @isolated
            def train(self, fold):
                assert xml.dom.minidom.parseString and inner() == os.getpid()
                return Score(self.offset + fold * CFG.scale + REGISTERED)

        inner = isolated(lambda: os.getpid())
        for CFG.scale in (1, 10):
            score = Study().train(2)
            print(type(score) is Score, score.value)
        """
    assert project.python(project.write("loop.py", script)).out == "top level\nTrue 107\nTrue 125\n"


def test_a_modules_isolated_function_sees_what_the_script_has_set(project):
    module = """
        import os
        from foldrunner import isolated
        RATE = 1
        def rate(): return RATE
        @isolated
        def train(): return RATE, rate(), os.getpid()
        """
    project.write("training.py", module)
    script = "import os, training\ntraining.RATE = 7\n*rates, pid = training.train()\nprint(rates, pid != os.getpid())"
    assert project.python(project.write("loop.py", script)).out == "[7, 7] True\n"


def test_an_exception_keeps_its_type_and_frames_and_is_not_printed_twice(capsys):
    class Diverged(ArithmeticError):
        pass

    def step():
        raise Diverged("at step 3")

    with pytest.raises(Diverged, match="at step 3") as caught:
        isolated(lambda: step())()
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["<lambda>", "step"]
    assert capsys.readouterr().err == ""


def test_exiting_exits_the_caller():
    with pytest.raises(SystemExit) as caught:
        isolated(sys.exit)(3)
    assert caught.value.code == 3


@pytest.mark.parametrize(
    ("options", "work", "cause"),
    [
        ({"timeout": 0.5}, hang, "timeout"),
        ({"memory": "2MiB"}, hang, "ram_oom"),
        ({}, lambda: bytearray(2**60), "ram_oom"),
        ({}, lambda: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV"),
        ({}, lambda: (1, {"log": threading.Lock()}), r"tuple\[1\]\['log'\] \(lock\)"),
    ],
)
def test_other_failures_name_their_cause_and_a_log_that_stays(options, work, cause):
    with pytest.raises(FoldrunnerError, match=cause) as caught:
        isolated(work, **options)()
    assert Path(str(caught.value).rpartition("Log: ")[2]).exists()


def test_a_failure_is_retried():
    @isolated(retries=1)
    def flaky():
        mark(f"try-{os.getpid()}")
        return 1 / (len(marks("try-*")) - 1)

    assert flaky() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: isolated("6GiB"), "function itself"),
        (lambda: isolated(gpu_memroy="6GiB"), "Did you mean 'gpu_memory'"),
        (lambda: isolated(gpu_memory="6"), "needs a unit"),
        (lambda: isolated(out=3), "path of a folder"),
        (lambda: isolated(lambda: (yield)), "without async or yield"),
        (lambda: isolated(mark, gpus=1)("called"), "gpus=1"),
        (lambda: isolated(mark)("called", threading.Lock()), "'text'.*cannot be pickled"),
    ],
)
def test_bad_input_is_refused_before_any_call(make, message, scratch):
    with pytest.raises(FoldrunnerError, match=message):
        make()
    assert marks("called") == os.listdir(scratch) == []


def test_output_shows_as_it_happens_and_ctrl_c_ends_the_child(project):
    script = """
        import logging, os, sys, warnings
        from foldrunner import isolated
        from support.inside import *
        logging.basicConfig(level=logging.INFO, filename="study.log", format="%(name)s says %(message)s")
        warnings.filterwarnings("ignore")

        @isolated
        def train():
            print("epoch 1")
            warnings.warn("ignored")
            print("50%", end="\\r", file=sys.stderr)
            logging.getLogger("study").info("loss %d", 3)
            logging.getLogger("study").debug("hidden")
            mark("pid", os.getpid())
            hang()

        train()
        """
    process = project.start(sys.executable, project.write("loop.py", script))
    pid = int(wait_for_mark("pid"))
    wait_for(lambda: (process.out, process.err) == ("epoch 1\n", "50%\n"))
    assert Path("study.log").read_text() == "study says loss 3\n"
    process.send_signal(signal.SIGINT)
    assert process.finish(None).err.rstrip().endswith("KeyboardInterrupt")
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("out", [None, "run"])
def test_threads_run_at_once_and_draw_different_numbers(out):
    @isolated(out=out)
    def train(fold):
        meet("folds", fold, 2)
        return np.random.random()

    with ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(train, range(2)))) == 2


def test_threads_share_a_card_by_their_budgets(project, gpus):
    gpus.add(8 * GIB)
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from foldrunner import isolated
        from support.inside import *

        @isolated(gpu_memory="3GiB")
        def train(fold):
            mark(f"running-{fold}")
            meet("folds", fold, 2)
            together = len(marks("running-*"))
            meet("counted", fold, 2)
            os.remove(f"running-{fold}.mark")
            return together

        print(max(ThreadPoolExecutor(3).map(train, range(3))))
        isolated(lambda: (hold(4 * GIB), hang()), gpu_memory="3GiB")()
        """
    ended = project.python(project.write("loop.py", script), expected=1)
    assert ended.out == "2\n"
    assert "gpu_oom" in ended.err.partition("TrialFailed")[2]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_only_forkserver_imports_a_library_once_for_calls_of_any_thread(project, monkeypatch, method):
    library = project.write("site-packages/library.py", "import os\nIMPORTED_BY = os.getpid()")
    monkeypatch.setenv("PYTHONPATH", str(library.parent), prepend=os.pathsep)
    script = f"""
        import threading, library
        from foldrunner import isolated

        train = isolated(lambda: print(library.IMPORTED_BY), start_method={method!r})
        thread = threading.Thread(target=train)
        thread.start(), thread.join()
        train()
        """
    first, second = project.python(project.write("loop.py", script)).out.split()
    assert (first == second) == (method == "forkserver")


@pytest.mark.torch
def test_torch_draws_and_computes_as_it_does_alone(project):
    script = """
        import random, sys
        import numpy as np, torch
        from foldrunner import isolated
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        torch.set_default_dtype(torch.float64), torch.set_num_threads(1)
        rng = np.random.default_rng(4)

        def train():
            model = torch.nn.Linear(2, 1)
            return model, random.random(), np.random.rand(), rng.random(), torch.get_num_threads()

        for _ in range(2):
            model, *draws = (isolated(train) if sys.argv[1:] else train)()
            print(model.weight.tolist(), draws, torch.rand(1).item(), random.random(), rng.random())
        """
    project.write("loop.py", script)
    assert project.python("loop.py", "isolated").out == project.python("loop.py").out


@pytest.mark.parametrize("waiting", ["list(pool.map(train, range(2)))", "with pool: list(pool.map(train, range(2)))"])
def test_ctrl_c_ends_the_calls_of_other_threads(project, waiting):
    script = f"""
        import os
        from concurrent.futures import ThreadPoolExecutor
        from foldrunner import isolated
        from support.inside import *
        train, pool = isolated(lambda fold: (mark(f"pid-{{fold}}", os.getpid()), hang())), ThreadPoolExecutor(2)
        {waiting}
        """
    process = project.start(sys.executable, project.write("loop.py", script))
    pids = [int(wait_for_mark(f"pid-{fold}")) for fold in range(2)]
    process.send_signal(signal.SIGINT)
    assert process.finish(None).err.rstrip().endswith("KeyboardInterrupt")
    assert not any(map(psutil.pid_exists, pids))


def test_a_large_array_is_mapped_and_not_copied_again():
    large = np.ones(2**24)

    @isolated
    def train():
        large[0] = 2  # a copy of the page
        return psutil.Process().memory_info()

    memory = train()
    assert memory.rss - memory.shared < 2**27
