import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from foldrunner import load_run

TUTORIAL = Path(__file__).parents[2] / "tutorials" / "paper.py"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_study_compiles_and_a_second_run_starts_no_process(project):
    shutil.copy(TUTORIAL, "paper.py")
    assert "Warning" not in project.python("paper.py").err
    attempts, table = set(Path("runs/study").rglob("attempt-*")), Path("runs/paper/main.tex").read_text()
    assert len(attempts) == 3 * 45

    predictions = load_run("runs/study").predictions().query("test == 'Lyon'")
    labels = pd.read_csv("runs/cohorts/lyon.csv")["label"]
    for _, rows in predictions.groupby("config"):
        assert f"${roc_auc_score(labels, rows['prediction']):.2f}\\ [" in table

    project.write("main.tex", r"\documentclass{article}\begin{document}\noindent\input{runs/paper/main}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "main"]
    compiled = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert compiled.returncode == 0 and "Overfull" not in compiled.stdout, compiled.stdout

    assert "Warning" not in project.python("paper.py").err
    assert set(Path("runs/study").rglob("attempt-*")) == attempts
    assert Path("runs/paper/main.tex").read_text() == table
