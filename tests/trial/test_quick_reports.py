"""Reports of very quick steps are written in batches, and no reader can tell."""

import pytest

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Report

LOOP = """
    import numpy

    def loop(trial):
        for step in range(1000):
            scores = [1, 2] if step == 700 else numpy.float32(step)
            trial.report(step, loss=float("nan") if step == 600 else step / 2, score=scores)
"""


def reports(project):
    (trial,) = project.column("trial")
    return list(RunFolder(project.path / "run").trial(trial).attempts()[-1].reports())


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("return", "done"),
        ("raise ValueError", "error"),
        ("trial.save_checkpoint(1); os._exit(1)", "crashed"),
        ("os.wait() if os.fork() else sys.exit()", "done"),
        ("wait_for(lambda: trial._folder.last_report().step == 999); os._exit(1)", "crashed"),
    ],
    ids=["returns", "raises", "saves", "forks", "pauses"],
)
def test_all_are_written_once_and_in_order(project, ending, status):
    project.study(f"{LOOP}\n    def train(trial):\n        loop(trial)\n        {ending}\n", expected=None)
    written = reports(project)
    assert project.column("status") == [status]
    assert [report.step for report in written] == list(range(1000))
    assert written[700].metrics == {"loss": 350, "score.0": 1, "score.1": 2}
    assert written[999].metrics == {"loss": 499.5, "score": 999}
    assert written[600].metrics["loss"] != written[600].metrics["loss"]
    if status == "done":
        assert project.column("metrics.loss") == [499.5]


def test_names_that_look_like_the_seam_between_two_reports_stay_whole(project):
    names = ["step", '},{"step":', "},{", "a\nb"]
    batch = [Report(step, dict.fromkeys(names, 0.5), 1.0, 2, {"ram": 3}) for step in range(3)]
    attempt = AttemptFolder(project.path)
    attempt.events.add_reports(batch)
    assert list(attempt.reports()) == batch
