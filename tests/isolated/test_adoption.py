"""Four programs in unlike styles adopt `isolated` with two lines, and print the very scores that they print alone."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

IMPORT = "from foldrunner import isolated\n"


def scores(text):
    return [line for line in text.splitlines() if line.startswith("score")]


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        ("kaggle.py", "def run_fold", IMPORT + "@isolated(out='run')\ndef run_fold"),
        ("lightning_loop.py", "def fit", IMPORT + "@isolated(out='run')\ndef fit"),
        (
            "optuna_study.py",
            "study.optimize(lambda trial: objective(trial, loader),",
            IMPORT + "study.optimize(isolated(lambda trial: objective(trial, loader)),",
        ),
    ],
)
def test_a_script(project, script, old, new):
    shutil.copy(Path(__file__).parents[1] / "adopted" / script, script)
    alone = scores(project.python(script).out)
    assert len(set(alone)) > 1 and ("optuna" not in script or "PRUNED" in "".join(alone))
    project.edit(script, old, new)
    assert scores(project.python(script).out) == alone
    if "out=" in new:
        assert scores(project.python(script).out) == alone
        assert set(project.column("attempts")) == {1}


CELLS = [
    """
import numpy as np
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
%time X, y = load_wine(return_X_y=True)
np.random.seed(0)
folds = np.random.permutation(len(y)) % 2
""",
    """
def fit(fold, trees=3):
    forest = RandomForestClassifier(trees).fit(X[folds != fold], y[folds != fold])
    print("score of fold", fold)
    return forest, forest.predict_proba(X[folds == fold])
""",
    """
np.random.seed(1)
oof = np.zeros((len(y), 3))
for fold in range(2):
    forest, oof[folds == fold] = fit(fold)
""",
    "print('score', (oof.argmax(1) == y).mean(), oof[:, 0].sum(), forest.feature_importances_[0])",
]


def run_notebook(cells):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, allow_errors=True)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    return "".join(output.get("text") or f"score {output.ename}: {output.evalue}\n" for output in outputs)


def test_a_notebook(project):
    alone = scores(run_notebook(CELLS))
    cells = [CELLS[0], IMPORT + "@isolated(out='run')" + CELLS[1], *CELLS[2:]]
    losing = "@isolated\ndef fill(): oof[0] = 9\nfill()"
    *adopted, again, lost = scores(run_notebook([*cells, *cells[2:], losing]))
    assert adopted == alone and len(alone) == 3
    assert again == alone[-1] and project.column("attempts") == [1, 1]
    assert "has changed oof" in lost
