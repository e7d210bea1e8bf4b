"""However a trial becomes several processes, rank 0 alone writes its result, reports and predictions."""

import pickle
import sys

import pytest

from foldrunner import Command, FoldrunnerWarning, RunFailed, load_run, run_folds
from foldrunner.core.store.folder import RunFolder

# Rank 1 goes last, so that it would have the last word.
WRITING = """
import os, torch
from foldrunner import Command, current_trial, run_folds
from support.inside import *

def write(rank, trial=None):
    trial = trial or current_trial()
    if rank:
        wait_for_mark("rank-0")
    trial.report(1, rank=rank)
    trial.save_predictions([rank])
    mark(f"rank-{rank}")
    wait_for_mark("rank-1")
"""
LIGHTNING = """
import pytorch_lightning as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def on_train_end(self):
        write(self.global_rank)

def fit(strategy):
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy=strategy, barebones=True)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=2))
    return trainer.global_rank
"""
TASKS = {
    "mp.spawn": """
def train(trial):
    trial.report(0, loss=1)
    torch.multiprocessing.spawn(write, args=[trial], nprocs=2)
""",
    "own processes": """
def in_group(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    current_trial().report(0, loss=1 + rank)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    write(rank)
def train(trial):
    ranks = [torch.multiprocessing.Process(target=in_group, args=[rank]) for rank in range(2)]
    [process.start() for process in ranks], [process.join() for process in ranks]
""",
    "Lightning": LIGHTNING + "def train(trial):\n    fit('ddp')",
    "Lightning, forked": LIGHTNING + "def train(trial):\n    fit('ddp_fork')",
}
COMMANDS = {
    "torchrun": ("-m torch.distributed.run --nproc-per-node=2", "write(int(os.environ['RANK']))"),
    "accelerate": (
        "",
        "import accelerate\naccelerate.debug_launcher(lambda: write(accelerate.PartialState(cpu=True).process_index))",
    ),
    "Lightning": ("", LIGHTNING + "fit('ddp')"),
}


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")


def check_that_rank_0_wrote(loss=None):
    run = load_run("run")
    (row,) = run.trials().to_dict("records")
    assert (row["status"], row["metrics.rank"], row.get("metrics.loss")) == ("done", 0, loss)
    reports = RunFolder("run").trial(row["trial"]).attempt(1).reports()
    assert [report.metrics["rank"] for report in reports if "rank" in report.metrics] == [0]
    assert run.predictions()["prediction"].tolist() == [0]


def slow_if_large(names):
    return [pytest.param(name, marks=[] if name == "own processes" else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("launcher", slow_if_large(TASKS))
def test_in_a_task(project, launcher):
    project.study(WRITING + TASKS[launcher], "[7, 8], cv=[([0], [1])]")
    check_that_rank_0_wrote(loss=None if "Lightning" in launcher else 1)  # these tasks report no loss


@pytest.mark.parametrize("launcher", slow_if_large(COMMANDS))
def test_in_a_command(project, launcher):
    words, code = COMMANDS[launcher]
    project.write("train.py", WRITING + code)
    project.study(f"train = Command({[sys.executable, *words.split(), 'train.py']})", "[7, 8], cv=[([0], [1])]")
    check_that_rank_0_wrote()


@pytest.mark.slow
def test_the_sweeper_gets_what_rank_0_of_a_hydra_job_returned(project):
    app = """
import atexit, hydra
def write(rank):
    pass
@hydra.main(config_path=None, version_base="1.3")
def main(cfg):
    if rank := fit("ddp"):
        wait_for_mark("stored")
        atexit.register(mark, "rank-1 ended")
    else:
        atexit.register(lambda: (mark("stored"), wait_for_mark("rank-1 ended")))
    return rank
if __name__ == "__main__":
    main()
"""
    project.write("app.py", WRITING + LIGHTNING + app)
    project.python("app.py", "-m", "hydra/launcher=foldrunner", "+fold=0", "hydra.sweep.dir=run")
    assert project.column("metrics.score") == [0]
    assert [pickle.loads(file.read_bytes()) for file in project.path.rglob("outcome-*")] == [0]


RANKS_IN_TURN = "for rank in 0 1; do RANK=$rank WORLD_SIZE=2 {} train.py || exit; done"


def test_patterns_read_rank_0_and_only_what_it_lacks_from_the_others(project):
    project.write(
        "train.py",
        """
        import os, foldrunner
        rank = int(os.environ["RANK"])
        print("dice", 9 - rank, "loss 3" * rank)
        foldrunner.current_trial().report(0, **{"both": [1, 2], f"of_{rank}": 1})
        """,
    )
    command = Command(
        ["sh", "-c", RANKS_IN_TURN.format(sys.executable)], metrics={"dice": r"dice (\d)", "loss": r"loss (\d)"}
    )
    with pytest.warns(FoldrunnerWarning, match="'of_1'"):
        assert run_folds(command).trials()[["metrics.dice", "metrics.loss"]].values.tolist() == [[9, 3]]


def test_the_failure_of_another_rank_is_in_the_log(project):
    project.write("train.py", "import os\nif os.environ['RANK'] == '1':\n    raise MemoryError")
    with pytest.raises(RunFailed, match="ram_oom"):
        run_folds(Command(["sh", "-c", RANKS_IN_TURN.format(sys.executable)], metrics={"dice": r"dice (\d)"}))


def test_each_rank_goes_on_with_its_own_random_numbers(project):
    body = """
        import multiprocessing, random
        def draw(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            trial = current_trial()
            random.seed(rank)
            is_first_try = trial.load_checkpoint() is None
            meet(f"loaded-{trial.attempt}", rank, 2)  # else one rank may load what the other has just saved
            if is_first_try:
                random.random()
                trial.save_checkpoint(1)
            mark(f"draw-{trial.attempt}-{rank}", random.random())
        def train(trial):
            ranks = [multiprocessing.Process(target=draw, args=[rank]) for rank in range(2)]
            [process.start() for process in ranks], [process.join() for process in ranks]
            assert trial.attempt == 2
            return len(set(marks("draw-1-*"))) == 2 and marks("draw-1-*") == marks("draw-2-*")
    """
    project.study(body, "retries=1")
    assert project.column("metrics.score") == [1]
