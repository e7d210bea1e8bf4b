"""How often the diagnosis is right, and what it costs.

python benchmarks/diagnosis.py generated --first-seed 100000 --count 900
python benchmarks/diagnosis.py real
python benchmarks/diagnosis.py overhead

The rules were tuned on seeds below 100,000.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from timelines import generate

from foldrunner import FoldrunnerWarning, Trial, run_folds
from foldrunner.diagnosis.verdict import diagnose
from foldrunner.store.folder import RunFolder
from foldrunner.store.timeline import Timeline


@dataclass(frozen=True)
class Outcome:
    name: str
    expected: str
    verdict: str
    warned: bool  # of a leak, at any moment while it ran
    note: str

    @property
    def is_false_leak(self) -> bool:
        return self.expected != "leak" and (self.warned or self.verdict == "leak")


def judge_generated(seeds: Iterable[int]) -> list[Outcome]:
    outcomes = []
    for seed in seeds:
        case, warned, due = generate(seed), False, 1.0
        for seconds in case.play():
            if seconds >= due and not warned:
                due = seconds + min(5.0, max(0.5, seconds / 20))  # as often as the scheduler asks
                warned = diagnose(case.timeline, "running").verdict == "leak"
        verdict = diagnose(case.timeline, case.status).verdict
        outcomes.append(
            Outcome(case.name, case.story.verdict, verdict, warned, f"seed {seed}, {case.view}, {case.status}")
        )
    return outcomes


def judge_real() -> list[Outcome]:
    from loops import VERDICTS

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", FoldrunnerWarning)  # some are meant to fail
        options = {"gpus": 0, "cpus": 1, "memory": "900MiB", "progress": False}
        run = run_folds("loops:train", params={"loop": list(VERDICTS)}, out=f"{folder}/run", **options)
        notices = [notice for notice in RunFolder(run.dir).writer()["notices"] if ": leak: " in notice]
        return [
            Outcome(name, VERDICTS[name], text.partition(":")[0], any(name in notice for notice in notices), text)
            for name, text in run.trials()[["params.loop", "diagnosis"]].values
        ]


def summarise(outcomes: Sequence[Outcome]) -> None:
    by_name = defaultdict(list)
    for outcome in outcomes:
        by_name[outcome.name].append(outcome)
        if outcome.verdict != outcome.expected or outcome.is_false_leak:
            print(f"{outcome.name}: {outcome.verdict}{', warned' * outcome.warned} ({outcome.note})")
    print(f"\n{'':24}{'expected':>10}{'right':>10}{'warned':>8}")
    for name, group in by_name.items():
        right = f"{sum(one.verdict == one.expected for one in group)}/{len(group)}"
        print(f"{name:24}{group[0].expected:>10}{right:>10}{sum(one.warned for one in group):>8}")
    sound = [one for one in outcomes if one.expected != "leak"]
    for label, count, total in (
        ("right", sum(one.verdict == one.expected for one in outcomes), len(outcomes)),
        ("false leaks at the end", sum(one.verdict == "leak" for one in sound), len(sound)),
        ("false leaks at any moment", sum(one.is_false_leak for one in sound), len(sound)),
    ):
        print(f"{label}: {count} of {total} ({count / total:.1%})")


def time_reports(trial: Trial) -> dict[str, float]:
    """CPU time inside report() and outside it, in one healthy loop, so that both see the same load."""
    import torch

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3))
    adam = torch.optim.Adam(model.parameters())
    observe, inspecting = trial._inspector.observe, []

    def timed_observe(*arguments):
        before = time.process_time()
        findings = observe(*arguments)
        inspecting.append(time.process_time() - before)
        return findings

    trial._inspector.observe = timed_observe
    steps, reporting, began = 300, 0.0, time.process_time()
    for step in range(steps):
        loss = model(torch.rand(trial.params["batch"], 3, 64, 64)).square().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        before = time.process_time()
        trial.report(step, loss=loss)
        reporting += time.process_time() - before
    training = time.process_time() - began - reporting
    return {
        "step_ms": training / steps * 1e3,
        "report_ms": reporting / steps * 1e3,
        "percent": 100 * reporting / training,
        "inspector_ms": statistics.mean(inspecting) * 1e3,
        "looks": trial._inspector.looks,
    }


def overhead() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = run_folds(time_reports, params={"batch": [2, 16]}, gpus=0, cpus=1, progress=False, out=f"{folder}/run")
        print(run.trials().filter(regex="params|metrics").round(3).to_string(index=False))
    cases = [generate(seed) for seed in range(36)]
    for case in cases:
        list(case.play())
    for label, timelines in (("full", [case.timeline for case in cases]), ("empty", [Timeline()])):
        costs = []
        for timeline in timelines:
            began = time.process_time()
            for _ in range(20):
                diagnose(timeline, "running")
            costs.append((time.process_time() - began) / 20 * 1e3)
        print(f"diagnose(), {label} timelines: median {statistics.median(costs):.3f} ms, most {max(costs):.3f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["generated", "real", "overhead"])
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--count", type=int, default=900)
    given = parser.parse_args()
    if given.part == "overhead":
        overhead()
    elif given.part == "real":
        summarise(judge_real())
    else:
        summarise(judge_generated(range(given.first_seed, given.first_seed + given.count)))
