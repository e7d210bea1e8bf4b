import pytest

from foldrunner import load_run

pytestmark = pytest.mark.documented


def test_the_demo_learns_and_ends_with_its_table(project):
    shown = project.cli("demo", "--out", "run").out
    best = load_run("run").best("dice", mode="max")
    assert best.mean > 0.7
    assert any(
        line.split()[:3] == [f"lr={best.params['lr']}", "dice", f"{best.mean:.4f}"] for line in shown.splitlines()
    )
