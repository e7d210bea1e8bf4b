"""Run folders written through the store, for results that would take too many processes to produce."""

import json
from dataclasses import replace

from foldrunner import load_run
from foldrunner.core.run.configs import make_config
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import AttemptSpec, DataInfo, Manifest, Report, Result, SplitInfo, TaskSpec, TrialRef

_TASK = TaskSpec("name", "study:train", ".", "python", [], [])


class StoredRun:
    def __init__(self, params, folds, repeats=1, sizes=(None, None), path="run", **manifest):
        self.folder = RunFolder(path)
        self.folder.path.mkdir()
        self.configs = [make_config(one) for one in params]
        self.splits = [SplitInfo(repeat, fold, 0, *sizes) for repeat in range(repeats) for fold in range(folds)]
        self._code = self.folder.write_code({})
        data = DataInfo(sum(sizes), "", "", "") if sizes[0] else None
        plan = {"data": data, "splits": self.splits, "configs": self.configs, "task": _TASK, "code": self._code}
        self.folder.write_manifest(Manifest(seed=0, options={}, version="0.1.0", **plan, **manifest))
        self.run = load_run(path)

    def attempt(self, config, split, status="done", *, started=0.0, cards=(), reports=(), **result):
        """Adds the trial's next attempt. Written plainly, as the store's fsync would take most of the time."""
        trial = TrialRef(self.configs[config], self.splits[split])
        folder = self.folder.trial(trial.id)
        attempt = folder.attempt(len(folder.attempts()) + 1)
        attempt.path.mkdir(parents=True)
        continues = attempt.number - 1 if folder.work.exists() else None
        folder.work.mkdir(exist_ok=True)
        spec = AttemptSpec(
            trial.config, trial.split, attempt.number, _TASK, None, self._code, "writer", started, "node"
        )
        (attempt.path / "spec.json").write_text(
            json.dumps(replace(spec, cards=list(cards), continues=continues).to_json())
        )
        outcome = Result(status, **{"seconds": 1.0, "code": self._code} | result)
        attempt.result_file.write_text(json.dumps(outcome.to_json()))
        if reports:
            attempt.events.add_reports(Report(step, metrics, started, 1, {}) for step, metrics in reports)
        return attempt


def scored(scores, metric="score", repeats=1, **options):
    """A config per name, with its score on each split. `None` is a failed trial."""
    folds = len(next(iter(scores.values()))) // repeats
    stored = StoredRun([{"model": name} for name in scores], folds, repeats, **options)
    for config, values in enumerate(scores.values()):
        for split, value in enumerate(values):
            if value is None:
                stored.attempt(config, split, "error", error="ValueError: no")
            else:
                stored.attempt(config, split, metrics={metric: float(value)})
    return stored
