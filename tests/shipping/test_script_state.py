"""A trial sees the script's globals as the parent had them, and a resume knows which of them matter."""

import sys

import pytest
from support.inside import mark, wait_for_mark

HEAD = "import argparse, json, math, os\nfrom foldrunner import run_folds\nfrom support.inside import *\n"


@pytest.fixture
def script(project):
    def write(text):
        path = project.write("study.py", text)
        path.write_text(HEAD + path.read_text())
        return path

    return write


def metrics(project):
    return project.trials().filter(like="metrics.").values.tolist()


@pytest.mark.parametrize("imports", ["cfg, CFG, helper", "*"])
def test_state_that_is_shared_with_a_module_stays_shared(project, script, imports):
    project.write("config.py", "cfg = {'a': 0, 'b': 0}\nclass CFG:\n    c = 0\nhelper = lambda: {**cfg, 'c': CFG.c}")
    script(
        f"""
        from config import {imports}
        def train(trial):
            cfg["b"] = CFG.c - 1
            return helper()
        if __name__ == "__main__":
            cfg["a"], CFG.c = 1, 3
            run_folds(train, out="run")
        """
    )
    project.python("study.py")
    assert metrics(project) == [[1, 2, 3]]
    project.edit("study.py", "1, 3", "1, 4")
    assert "CFG.c" in project.python("study.py", expected=1).err


def test_an_object_built_on_one_that_is_sent_stays_linked_to_it(project, script):
    script(
        """
        class Model:
            def __init__(self):
                self.weights = [0]
        class Optimizer:
            def __init__(self, weights):
                self.weights = weights
        model = Model()
        optimizer = Optimizer(model.weights)
        def train(trial):
            optimizer.weights[0] += 1
            return model.weights[0]
        if __name__ == "__main__":
            model.weights[0] = 10
            run_folds(train, out="run")
        """
    )
    project.python("study.py")
    assert metrics(project) == [[11]]


def test_changes_made_in_a_command_line_app(project, script):
    script(
        """
        import typer
        app, CONFIG, EPOCHS = typer.Typer(), {"lr": 0}, 0
        class CFG:
            act = math.sin
        def train(trial):
            return {"lr": CONFIG["lr"], "act": CFG.act(0), "epochs": EPOCHS}
        @app.command()
        def main(lr: int):
            CONFIG["lr"], CFG.act = lr, math.cos
            globals().update(EPOCHS=5)
            run_folds(train, out="run")
        if __name__ == "__main__":
            app()
        """
    )
    project.python("study.py", "7")
    assert metrics(project) == [[7, 1, 5]]


def test_changes_that_cannot_follow_are_pointed_out(project, script):
    project.write("config.py", "JOURNAL = None")
    script(
        """
        import config, logging, threading
        STATE = {"lock": threading.Lock()}
        def train(trial):
            return STATE["lr"]
        if __name__ == "__main__":
            config.JOURNAL, STATE["lr"] = open(os.devnull, "w"), 7
            logging.basicConfig()
            run_folds(train, out="run")
        """
    )
    shown = project.python("study.py").err
    assert "logging.basicConfig() is set in the parent only" in shown
    assert "JOURNAL" not in shown  # which no trial uses
    assert metrics(project) == [[7]]


def test_what_a_module_defines_only_when_the_guard_asks_arrives(project, script):
    project.write(
        "nets.py",
        """
        def define(width):
            global Net, depth
            class Net:
                size = width
            def depth():
                return 2
        """,
    )
    script(
        """
        import nets
        if __name__ == "__main__":
            nets.define(7)
            run_folds(lambda trial: nets.Net().size * nets.depth(), out="run")
        """
    )
    project.python("study.py")
    assert metrics(project) == [[14]]


def test_a_patch_of_a_library_that_the_task_would_not_get_is_refused(project, script):
    script(
        """
        import statistics
        def train(trial):
            return statistics.mean([1, 2, 6])
        if __name__ == "__main__":
            statistics.mean = statistics.median
            run_folds(train, out="run")
        """
    )
    assert "statistics.mean" in project.python("study.py", expected=1).err
    assert not list(project.path.glob("run/trials/*"))


def test_a_setting_in_a_function_that_the_task_calls_too_is_not_pointed_out(project, script):
    script(
        """
        import logging
        def fit():
            logging.basicConfig()
            return 1
        def evaluate():
            return fit()
        def train(trial):
            return evaluate()
        if __name__ == "__main__":
            fit()
            run_folds(train, out="run")
        """
    )
    assert "parent only" not in project.python("study.py").err


def test_a_config_file_edited_in_mid_run_changes_nothing_and_is_noticed_afterwards(project, script):

    project.write("config.json", '{"width": 1}')
    path = script(
        """
        with open("config.json") as file:
            CONFIG = json.load(file)
        layers = bytearray(CONFIG["width"])
        NAMES = list()
        def register():
            NAMES.append("a")
        register()
        PID = os.getpid()
        def train(trial):
            mark("started")
            wait_for_mark("edited")
            return {"width": CONFIG["width"], "layers": len(layers), "names": len(NAMES), "pid": PID}
        if __name__ == "__main__":
            run_folds(train, cv=2, out="run")
        """
    )
    process = project.start(sys.executable, path)
    wait_for_mark("started")
    project.edit("config.json", "1", "2")
    mark("edited")
    process.finish()
    assert metrics(project) == [[1, 1, 1, process.pid]] * 2
    refusal = project.python(path, expected=1).err
    assert "config.json" in refusal and "PID" not in refusal


def test_only_the_arguments_that_the_task_reads_count(project, script):
    script(
        """
        def train(trial):
            return args.epochs
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("epochs", type=int)
            parser.add_argument("jobs", type=int)
            args = parser.parse_args()
            run_folds(train, n_jobs=args.jobs, out="run")
        """
    )
    project.python("study.py", "1", "1")
    project.python("study.py", "1", "2")
    assert "Changed: value args.epochs." in project.python("study.py", "2", "2", expected=1).err


def test_indirect_changes_count(project, script, monkeypatch):
    script(
        """
        def setup(width):
            os.environ["WIDTH"] = width
        unused = setup("1")
        TOKENIZER = os.environ["TOKENIZER_NAME"]
        def small():
            return 111
        def train(trial):
            return globals()[trial.params["model"]]() + len(TOKENIZER)
        if __name__ == "__main__":
            run_folds(train, params={"model": "small"}, out="run")
        """
    )
    monkeypatch.setenv("TOKENIZER_NAME", "bert-base")
    project.python("study.py")
    monkeypatch.setenv("TOKENIZER_NAME", "roberta-base")
    project.edit("study.py", "111", "222")
    project.edit("study.py", '"1"', '"2"')
    refusal = project.python("study.py", expected=1).err
    assert all(name in refusal for name in ("function small", "the script's top level", "variable TOKENIZER_NAME"))


@pytest.mark.torch
@pytest.mark.slow
def test_a_torch_project_keeps_its_settings_and_its_ways(project, script):
    project.write(
        "config.py",
        """
        import torch
        from omegaconf import OmegaConf
        cfg = OmegaConf.create({"optim": {"lr": 1}})
        model = torch.nn.Linear(2, 2)
        def load(index):
            return int(open(f"{index}.dat").read())
        def spare():
            return 1
        """,
    )
    project.write("0.dat", "3")
    script(
        """
        import torch, config
        class Cases:
            __len__, __getitem__ = lambda self: 1, lambda self, index: config.load(index)
        def scaled(x):
            return x * int(os.environ.get("SCALE", "2"))
        def train(trial):
            if trial.params["compiles"]:
                assert torch.compile(scaled, fullgraph=True, backend="eager")(torch.ones(1)) == 2
            assert torch.get_default_dtype() == torch.float64 and torch.backends.cudnn.benchmark
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            return config.cfg.optim.lr + sum(torch.utils.data.DataLoader(Cases(), num_workers=1))
        if __name__ == "__main__":
            config.cfg.optim.lr = 7
            torch.set_default_dtype(torch.float64)
            torch.backends.cudnn.benchmark = True
            torch.backends.cuda.enable_cudnn_sdp(False)
            run_folds(train, params={"compiles": [False, True]}, start_method="forkserver", out="run")
        """
    )
    assert "Warning" not in project.python("study.py").err
    assert metrics(project) == [[10], [10]]
    project.edit("config.py", "return 1", "return 22")
    assert "1 done trial in" in project.python("study.py", expected=1).err  # only the one that compiled
