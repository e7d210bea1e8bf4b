"""Every trial pays for each of our modules that it loads."""

from support.inside import marks

SCRIPT = """
    import sys
    from foldrunner import Trial, compare_runs, load_run, run_folds
    from support.inside import mark

    def train(trial: Trial):
        trial.report(0, loss=sum(trial.train))
        mark("modules", " ".join(name for name in sys.modules if name.partition(".")[0] == "foldrunner"))

    if __name__ == "__main__":
        run_folds(train, list(range(4)), cv=2, only_folds=0)
"""


def test_a_plain_trial_loads_at_most_40_of_our_modules(project):
    project.python(project.write("study.py", SCRIPT))
    modules = sorted(marks("modules")[0].split())
    assert "foldrunner.api" in modules
    assert len(modules) <= 40, " ".join(modules)
