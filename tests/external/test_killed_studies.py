"""Studies with external sets, through seeded kills. FOLDRUNNER_TEST_SEEDS=7,100-199 gives other seeds."""

from pathlib import Path
from statistics import mean

import pytest
from support import cluster as clusters
from support.killing import Killer, begun, seeds

from foldrunner import load_run

cluster = clusters.cluster
pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")  # of runs that are half done

# A model is one number, which it adds to a case's x. So a score is the mean of the models that gave it.
STUDY = """
    import sys
    from foldrunner import Slurm, load_run, run_folds
    from support import gate

    VERSION = 0

    def train(trial):
        pid = gate.begin(trial.id, VERSION)
        weight = trial.params["add"] + trial.fold + 10 * trial.repeat + 100 * VERSION
        (trial.dir / "model").write_text(f"{{weight}} {{pid}}")
        trial.save_predictions([case["x"] + weight for case in trial.val])
        sign = (-1) ** trial.fold if trial.stage == "inner" else 1
        return gate.end({{"pid": pid, "weight": weight, "score": sign * trial.params["add"] + trial.fold / 100}})

    def predict(trial):
        models = [(folder / "model").read_text().split() for folder in trial.dirs]
        pid = gate.begin(trial.test, models)
        weight = sum(int(weight) for weight, _ in models) / len(models)
        trial.save_predictions([case["x"] + weight for case in trial.val])
        return gate.end({{"pid": pid}})

    if __name__ == "__main__":
        if sys.argv[1:] != ["test"]:
            run_folds(train, [{{"x": x}} for x in range(6)], out="run", {training}, {both})
        sets = {{"Oslo": [{{"x": 50}}, {{"x": 60}}], "Lyon": [{{"x": 70}}]}}
        load_run("run").test(predict, sets, per={per!r}, {both})
    """
SETS = ("Oslo", "Lyon")


def done_rows(folder="run"):
    if not Path(folder, "foldrunner.json").exists():
        return []
    return load_run(folder).wait().trials().query("status == 'done'").to_dict("records")


def done_processes():
    return [int(row["metrics.pid"]) for folder in ["run", *Path().glob("run/sets/*/*")] for row in done_rows(folder)]


def scores():
    """Returns each pooled score that is a number, by set and config. The run's own cases are the set `None`."""
    table = load_run("run").pooled_score(lambda x, predicted: (predicted - x).mean(), target="x")
    rows = table.dropna(subset="value").to_dict("records")
    return {(row["test"] if row.get("test") in SETS else None, row["config"]): row["value"] for row in rows}


def weights():
    """Returns the models that the tables show, by config."""
    found = {}
    for row in done_rows():
        if row["stage"] in ("cv", "outer"):
            found.setdefault(row["config"] if row["stage"] == "cv" else "selected", []).append(row["metrics.weight"])
    return found


def assert_no_score_is_stale():
    if models := weights():
        for (name, config), score in scores().items():
            assert score == pytest.approx(mean(models[config])), name


def assert_scores(expected):
    """`expected` has one number for each config that is whole."""
    found = scores()
    for name in (None, *SETS):
        assert sorted(found[key] for key in found if key[0] == name) == pytest.approx(sorted(expected)), name


class Study(Killer):
    def __init__(self, project, seed, both='start_method="forkserver"'):
        super().__init__(project, seed, done_processes)
        self._fixed = {"per": self.random.choice(["trial", "config"]), "both": both}

    def write(self, training, version=0):
        text = STUDY.format(training=training, **self._fixed)
        self.project.write("study.py", text.replace("VERSION = 0", f"VERSION = {version}"))

    def kill(self, most):
        super().kill(most)
        assert_no_score_is_stale()


def prune(study):
    for adds, repeats, kills in [([40, 39, 1, 0], 1, (8, 6)), ([40, 39, 1, 0, 41], 2, (12,))]:
        study.write(f'cv=3, repeats={repeats}, params={{"add": {adds}}}, maximize="score", prune=True, n_jobs=1')
        for most in kills:
            study.kill(most)
        study.finish()
        whole = set(adds) - set(load_run("run").trials().query("status == 'pruned'")["params.add"])
        assert max(adds) in whole and 0 not in whole
        assert_scores([add + 1 + 5 * (repeats - 1) for add in whole])


def nest(study):
    """Fold 0 and the refit choose the largest config, and fold 1 the smallest."""
    for adds, version, kills in [([2, 6], 0, (12, 8)), ([2, 6, 9], 1, (8,))]:
        options = 'cv=2, inner_cv=2, maximize="score", refit=True, on_change="keep"'
        study.write(f'{options}, params={{"add": {adds}}}', version)
        for most in kills:
            study.kill(most)
        study.finish()
        assert_scores([mean([max(adds) + 100 * version, min(adds) + 1])])
        assert load_run("run").final().params == {"add": max(adds)}


@pytest.mark.parametrize("seed", seeds([], [1]))
@pytest.mark.parametrize("play", [prune, nest])
def test_sets_are_scored_with_the_configs_that_a_killed_search_chose(project, play, seed):
    play(Study(project, seed))


@pytest.mark.parametrize("seed", seeds([], [1]))
def test_sets_are_scored_through_kills_on_slurm(project, cluster, seed):
    study = Study(project, seed, "gpus=0, executor=Slurm()")
    study.write('cv=2, params={"add": 4}')
    for most in (4, 2):
        study.kill(most)
    study.finish()
    assert_scores([4.5])
    clusters.eventually(lambda: str(project.path) not in cluster.call("squeue", "--noheader", "--format=%Z"))


@pytest.mark.parametrize("seed", seeds([1], [2, 3, 4, 5, 6]))
def test_a_study_grows_after_an_edit(project, seed):
    study, on_change = Study(project, seed), ["refuse", "rerun", "keep"][seed % 3]
    study.write('cv=2, params={"add": [0]}')
    study.finish()
    assert_scores([0.5])

    adds, repeats = study.random.choice([([0], 2), ([0, 3], 1), ([3, 0], 2)])
    grown = f'cv=2, params={{"add": {adds}}}, repeats={repeats}, on_change="{on_change}"'
    study.write(grown, version=1)
    if on_change == "refuse":
        before = begun()
        assert "train" in study.finish(expected=1).err.rpartition("Error")[2] and begun() == before
        assert_scores([0.5])
        study.write(grown, version=0)
    study.kill(most=2 * repeats * len(adds))
    study.finish("test", expected=None)  # with whatever models there are
    assert_no_score_is_stale()
    study.kill(most=4)
    study.finish()

    def weight(add, repeat):
        is_old = on_change == "refuse" or (on_change == "keep" and (add, repeat) == (0, 0))
        return add + 0.5 + 10 * repeat + (0 if is_old else 100)

    assert_scores([mean(weight(add, repeat) for repeat in range(repeats)) for add in adds])
