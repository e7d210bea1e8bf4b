"""The Inspector, fed made-up figures. Arrays are left untouched, so that they take no real memory."""

import gc
import random
import subprocess
import sys
import weakref
from collections import deque

import numpy as np
import pytest
from support.inside import MIB

from foldrunner.worker.leaks import holders
from foldrunner.worker.leaks.holders import MOST_LOOKS, Inspector

HISTORY = []


def block():
    return np.empty(4 * MIB, np.uint8)


def watch(take_step, steps=40, size=lambda step: 4 * step):
    inspector, findings = Inspector(), []
    for step in range(steps):
        take_step(step)
        findings += inspector.observe(step, {"ram": int((500 + size(step)) * MIB)})
    return inspector, findings


class Meter:
    __slots__ = ("values",)

    def __init__(self):
        self.values = deque()


class Trainer:
    def __init__(self):
        self.weights = block()
        self.logs = {"epochs": 3, "outputs": {}}
        self.meter = Meter()


@pytest.mark.parametrize(
    ("keep", "name"),
    [
        (lambda trainer, step: trainer.logs["outputs"].update({step: block()}), "trainer.logs['outputs']"),
        (lambda trainer, step: trainer.meter.values.append({"mask": block()[:1]}), "trainer.meter.values"),
    ],
)
def test_the_innermost_name_is_given(keep, name):
    trainer, dataset = Trainer(), [block() for _ in range(100)]
    _, findings = watch(lambda step: keep(trainer, step))
    assert len(dataset) == 100
    (finding,) = findings
    assert f"`{name}` in test_the_innermost_name_is_given() in {__file__}" in finding.text


def test_calling_vars_on_something_does_not_hide_a_function():
    kept = [vars(Trainer())]
    _, findings = watch(lambda step: kept.append(block()))
    assert "`kept` in test_calling" in findings[0].text


def test_a_global():
    _, findings = watch(lambda step: HISTORY.append(block()))
    HISTORY.clear()
    assert f"the global `HISTORY` in {__file__}" in findings[0].text


def test_cycles_are_found_twice_and_then_left_alone(monkeypatch):
    monkeypatch.setattr("foldrunner.worker.leaks.garbage.own_bytes", lambda: None)
    old = []

    def rebuild(step):
        trainer = Trainer()
        trainer.handler = trainer.__init__
        old.append(weakref.ref(trainer))

    thresholds = gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        _, findings = watch(rebuild, steps=80)
    finally:
        gc.set_threshold(*thresholds)
    assert [finding.kind for finding in findings] == ["garbage", "garbage"]
    assert "old Trainer objects" in findings[0].text
    assert (old[0](), old[-1]() is None, gc.garbage, gc.get_debug()) == (None, False, [], 0)


def test_a_collector_that_is_switched_off_stays_off():
    trainer = Trainer()
    trainer.me, old = trainer, weakref.ref(trainer)
    gc.disable()
    try:
        del trainer
        inspector, _ = watch(lambda step: None)
        assert inspector.looks > 1
        assert old() is not None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "size",
    [lambda step: random.uniform(0, 25), lambda step: 300 * min(step, 2), lambda step: 400 * (step % 50 > 47)],
    ids=["noise", "warm-up", "validation"],
)
def test_a_healthy_trial_is_not_looked_into(size):
    assert watch(lambda step: None, 5000, size)[0].looks == 0


def test_looks_are_bounded_and_never_raise(monkeypatch):
    monkeypatch.setattr(holders, "take_census", lambda frames: 1 / 0)
    inspector, findings = watch(lambda step: None, 5000)
    assert (inspector.looks, findings, inspector.after_failure(MemoryError())) == (MOST_LOOKS, [], [])


def test_a_look_runs_none_of_the_tasks_code_and_keeps_nothing_alive():
    calls = []

    class Lazy(list):
        def __getattribute__(self, name):
            calls.append(name)

        def __iter__(self):
            calls.append("iter")

    lazy, batch, inspector = Lazy([1]), block(), Inspector()
    dropped, state = weakref.ref(batch), random.getstate()
    for step in range(15):
        inspector.observe(step, {"ram": 4 * step * MIB})
    del batch
    assert (inspector.looks, calls, dropped(), random.getstate(), type(lazy)) == (1, [], None, state, Lazy)


def test_a_dict_from_locals_is_left_as_it_was():
    inspector = Inspector()
    config = locals()
    before = set(config)
    for step in range(15):
        inspector.observe(step, {"ram": 4 * step * MIB})
    assert (inspector.looks, set(config)) == (1, before)


def test_the_largest_variable_is_named_after_a_failure():
    def load():
        volumes = [block() for _ in range(20)]
        raise MemoryError(len(volumes))

    with pytest.raises(MemoryError) as caught:
        load()
    (largest,) = [finding for finding in Inspector().after_failure(caught.value) if finding.kind == "largest"]
    assert "`volumes` in load()" in largest.text
    assert "80 MiB in 20 items" in largest.text


def test_neither_side_imports_torch_or_numpy():
    code = "import sys, foldrunner.worker.leaks.holders, foldrunner.diagnosis.verdict as v; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy"} & set(loaded)
