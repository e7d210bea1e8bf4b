"""The Inspector, fed made-up figures. Arrays are left untouched, so that they take no real memory."""

import atexit
import functools
import gc
import itertools
import json
import queue
import random
import re
import runpy
import subprocess
import sys
import traceback
import types
import weakref
from collections import deque

import numpy as np
import pytest
from support.inside import MIB

from foldrunner.core.trial.variables import Place, outermost_first
from foldrunner.memory.inspection.census import Walk
from foldrunner.memory.inspection.origins import line_that_adds_to
from foldrunner.memory.trigger import INSPECTIONS_BEFORE_BACKOFF, LazyInspector

HISTORY = []


@pytest.fixture(autouse=True)
def _no_real_figures(monkeypatch):
    monkeypatch.setattr("foldrunner.memory.inspection.garbage.own_bytes", lambda: None)
    monkeypatch.setattr("foldrunner.memory.inspection.holders.idle_heap_bytes", lambda: 0)
    gc.collect()  # what earlier tests have left
    gc.freeze()  # or each inspection would go through all that they have imported


def block():
    return np.empty(4 * MIB, np.uint8)


def watch(take_step, steps=40, size=lambda step: 4 * step):
    inspector = LazyInspector()
    for step in range(steps):
        take_step(step)
        if inspector.is_due(step, {"ram": int((500 + size(step)) * MIB)}):
            inspector.inspect(outermost_first(sys._getframe(1)))
    inspector.stop_tracing()
    return inspector, [finding for finding in inspector.findings if finding.kind != "largest"]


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


def test_cycles_are_found_twice_and_then_left_alone():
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
        assert inspector.trigger.inspections > 1
        assert old() is not None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "size",
    [lambda step: random.uniform(0, 25), lambda step: 300 * min(step, 2), lambda step: 400 * (step % 50 > 47)],
    ids=["noise", "warm-up", "validation"],
)
def test_a_healthy_trial_is_not_inspected(size):
    assert watch(lambda step: None, 5000, size)[0].trigger.inspections == 0


def test_inspections_grow_rare_and_never_raise(monkeypatch):
    monkeypatch.setattr("foldrunner.memory.inspection.inspector.Inspection", lambda frames, notes: 1 / 0)
    inspector, findings = watch(lambda step: None, 5000)
    inspector.after_failure([], {})
    assert INSPECTIONS_BEFORE_BACKOFF <= inspector.trigger.inspections < 2.5 * INSPECTIONS_BEFORE_BACKOFF
    assert findings == inspector.findings == []


def test_an_inspection_runs_none_of_the_tasks_code_and_keeps_nothing_alive():
    calls = []

    class Lazy(list):
        def __getattribute__(self, name):
            calls.append(name)

        def __iter__(self):
            calls.append("iter")

    lazy, batch = Lazy([1]), block()
    dropped, state = weakref.ref(batch), random.getstate()
    gc.disable()  # so that a cycle of ours would show
    try:
        inspector, _ = watch(lambda step: None, 40)
        del batch
        assert (inspector.trigger.inspections > 2, calls, dropped(), random.getstate(), type(lazy)) == (
            True,
            [],
            None,
            state,
            Lazy,
        )
    finally:
        gc.enable()


def test_a_dict_from_locals_is_left_as_it_was():
    config = locals()
    before = set(config)
    inspector, _ = watch(lambda step: None, 15)
    assert (inspector.trigger.inspections, set(config)) == (1, before)


def test_the_largest_variable_is_named_after_a_failure():
    def load():
        volumes = [block() for _ in range(20)]
        raise MemoryError(len(volumes))

    with pytest.raises(MemoryError) as caught:
        load()
    inspector = LazyInspector()
    inspector.after_failure([frame for frame, _ in traceback.walk_tb(caught.tb)], {})
    (largest,) = [finding for finding in inspector.findings if finding.kind == "largest"]
    assert "`volumes` in load()" in largest.text
    assert "80 MiB in 20 items" in largest.text


def keeper_in_a_closure():
    seen = []
    return lambda step: seen.append(block())


def keeper_by_lru_cache():
    return functools.cache(lambda step: block())


def keeper_by_cycle():
    batches = itertools.cycle(block() for _ in itertools.count())
    return lambda step: next(batches)


def keeper_of_exceptions():
    errors = []

    def fail(batch):
        raise ValueError

    def keep(step):
        try:
            fail(block())
        except ValueError as error:
            errors.append(error)

    return keep


@pytest.mark.parametrize(
    ("make", "name", "kind"),
    [
        (keeper_in_a_closure, "`seen` in keeper_in_a_closure()", "holder"),
        (keeper_by_lru_cache, "`keep` in test_holders_that", "holder"),
        (keeper_by_cycle, "`batches` in keeper_by_cycle()", "cycle"),
        (keeper_of_exceptions, "`errors` in keeper_of_exceptions()", "holder"),
    ],
)
def test_holders_that_are_no_plain_variable_are_named_with_the_line(make, name, kind):
    keep = make()
    _, (finding,) = watch(keep)
    assert (finding.kind, name in finding.text) == (kind, True), finding.text
    assert f"made at {__file__}:{block.__code__.co_firstlineno + 1}." in finding.text


def test_a_storage_counts_once_and_no_holder_gets_more_than_the_growth():
    rows = []
    _, (finding,) = watch(lambda step: rows.extend(block().reshape(64, -1)))
    size, items = re.search(r"reached (\d+) MiB in ([\d,]+) items", finding.text).groups()
    assert int(size) == pytest.approx(4 * int(items.replace(",", "")) / 64, rel=0.1)
    _, (finding,) = watch(lambda step: rows.extend([block()] * 3 + [block() for _ in range(9)]), 30)
    assert finding.size <= 4 * 30 * MIB


def test_small_views_of_large_arrays_get_their_own_cure():
    tokens = []
    _, (finding,) = watch(lambda step: tokens.append(block()[:8]))
    assert finding.kind == "views"


def test_a_global_of_a_library(monkeypatch):
    monkeypatch.setattr(json, "registry", {"open": []}, raising=False)
    _, findings = watch(lambda step: json.registry["open"].append(block()))
    assert "`json.registry['open']`, a global of that library" in findings[0].text


@pytest.mark.slow
@pytest.mark.torch
def test_tensors_beyond_every_walk_are_traced_to_their_line(monkeypatch):
    import torch

    library = types.ModuleType("library")
    library.remember = (lambda store: lambda: store)({})  # not searched
    monkeypatch.setitem(sys.modules, "library", library)

    def take_step(step):
        sys.modules["library"].remember()[step] = torch.empty(MIB)

    _, (finding,) = watch(take_step, 60)
    assert finding.kind == "stray" and f"{__file__}:{take_step.__code__.co_firstlineno + 1}." in finding.text


def test_a_cache_that_has_filled_is_no_longer_blamed():
    cache = {}

    def watch_for(steps):
        cache.clear()
        return watch(lambda step: cache.update({step % 30: block()}), steps, lambda step: 4 * min(step, 30))[1]

    assert "`cache`" in watch_for(30)[0].text
    assert watch_for(100) == []


def test_what_grows_once_a_fold_is_named_with_the_line_that_adds_to_it():
    per_fold = {}

    def take_step(step):
        per_fold[step // 40] = [block() for _ in range(25)]

    _, (finding,) = watch(take_step, 120, lambda step: 100 * (step // 40))
    assert "`per_fold`" in finding.text and f"{__file__}:{take_step.__code__.co_firstlineno + 1}." in finding.text


def test_of_several_lines_with_the_name_the_one_that_adds_in_its_own_function_is_given(tmp_path):
    source = tmp_path / "epochs.py"
    source.write_text(
        "def train(scores):\n"
        "    scores.append(1)\n"
        "def validate(scores):\n"
        "    scores.append(1)\n"
        "    scores = sorted(scores)\n"
        "    yield\n"
    )
    frame = runpy.run_path(str(source))["validate"]([]).gi_frame
    assert line_that_adds_to(Place("validate", str(source), ("scores",)), [frame]) == f"{source}:4"
    assert line_that_adds_to(Place("test", str(source), ("scores",)), [frame]) is None


def test_a_queue_is_weighed_as_it_will_be_at_its_bound():
    backlog = queue.Queue(maxsize=500)
    _, (finding,) = watch(lambda step: backlog.put(block()))
    assert (finding.kind, finding.size) == ("bounded", pytest.approx(2000 * MIB, rel=0.01))


def test_a_variable_is_also_named_by_what_it_is_a_part_of():
    trainer = Trainer()
    values = trainer.meter.values
    _, (finding,) = watch(lambda step: values.append(block()))
    assert "`values`" in finding.text and "`trainer.meter.values`" in finding.text


@pytest.mark.torch
def test_a_profiler_that_records_is_named():
    import torch

    with torch.autograd.profiler.profile() as recording:
        _, (finding,) = watch(lambda step: None)
    assert recording.function_events == []
    assert finding.kind == "profiler" and "`recording`" in finding.text


def test_tracing_ends_without_harm_to_threads_that_allocate_outside_the_lock(project):
    script = """
        import threading, time, tracemalloc, zlib
        from foldrunner.memory.inspection.origins import Tracing

        def unpack(packed=zlib.compress(bytes(8192))):
            while True:
                zlib.decompressobj().decompress(packed, 64)

        for _ in range(6):
            threading.Thread(target=unpack, daemon=True).start()
        for _ in range(40):
            tracing = Tracing()
            time.sleep(0.005)
            tracing.stop()
        print(tracemalloc.is_tracing())
        """
    assert project.python(project.write("threads.py", script)).out == "False\n"


@pytest.mark.torch
def test_graphs_of_tensors_without_memory_are_not_blamed():
    import torch

    weights, traced = torch.ones(1, device="meta", requires_grad=True), []
    _, findings = watch(lambda step: traced.append(weights * 2), 25)
    assert [finding.kind for finding in findings] == ["unheld"]


@pytest.mark.torch
def test_the_growing_tensor_of_one_large_step_is_no_holder():
    import torch

    inspector = LazyInspector(is_between_steps=True)
    for tick in range(45):
        activations = torch.empty(tick * MIB)
        if inspector.is_due(0, {"ram": 500 * MIB + activations.nbytes}):
            inspector.inspect([sys._getframe()])
    assert [finding.kind for finding in inspector.findings if finding.kind != "largest"] == ["unheld"]


class Passes:
    """Runs forward passes of 45 layers, and takes a reading with 4 MiB more in the layers that are watched."""

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.weights = [self.torch.ones(1, requires_grad=True) for _ in range(45)]
        self.inspector, self.held = LazyInspector(is_between_steps=True), itertools.count(500 * MIB, 4 * MIB)

    def layer(self, x, weight, is_watched=True):
        x = x * weight
        if is_watched and self.inspector.is_due(0, {"ram": next(self.held)}):
            self.inspector.inspect(outermost_first(sys._getframe()))
        return x

    def forward(self, watched):
        x = self.torch.ones(1)
        for number, weight in enumerate(self.weights):
            x = self.layer(x, weight, number in watched)
        return x

    def findings(self):
        self.inspector.stop_tracing()
        return [finding.kind for finding in self.inspector.findings if finding.kind != "largest"]


@pytest.mark.torch
def test_graphs_in_a_comprehension_are_found_though_each_inspection_comes_later_in_a_pass():
    passes = Passes()
    [passes.forward([number]) for number in range(45)]
    assert passes.findings() == ["graph"]


@pytest.mark.torch
def test_one_long_pass_is_not_blamed_on_a_profiler():
    passes = Passes()
    with passes.torch.profiler.profile():
        passes.forward(range(45))
    assert passes.findings() == ["pass"]


@pytest.mark.torch
def test_the_layers_outputs_of_one_pass_are_no_pile():
    passes = Passes()
    x = passes.torch.ones(MIB)
    [x := passes.layer(x, weight) for weight in passes.weights]
    assert passes.findings() == ["pass"]


class Reader:
    def __init__(self, settings):
        self.settings, self.pages = settings, block()

    def close(self):
        self.pages = None


@pytest.mark.slow
def test_objects_that_only_native_code_holds_are_not_called_native():
    settings, readers = [block() for _ in range(50)], weakref.WeakSet()

    def open_reader(step):
        readers.add(reader := Reader(settings))
        atexit.register(reader.close)

    try:
        _, (finding,) = watch(open_reader, steps=80)
    finally:
        for reader in readers:
            atexit.unregister(reader.close)
    assert finding.kind == "registered" and "`Reader` objects" in finding.text
    assert f"made at {__file__}:{block.__code__.co_firstlineno + 1}." in finding.text


@pytest.mark.slow
def test_light_objects_that_pile_up_beside_native_growth_are_not_blamed():
    meters = []
    _, findings = watch(lambda step: meters.append(Meter()), steps=80)
    assert [finding.kind for finding in findings] == ["native"]


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_that_keep_their_graphs():
    import torch

    probe = torch.nn.Linear(4, 4)
    _, (finding,) = watch(lambda step: probe(torch.ones(4)).tanh().sum().backward(create_graph=True))
    assert finding.kind == "graph" and re.search(r"`probe\.(weight|bias)\.grad`", finding.text)


@pytest.mark.slow
def test_growth_that_python_does_not_hold_is_called_native():
    _, findings = watch(lambda step: None, 80)
    assert [finding.kind for finding in findings] == ["native"]


def test_neither_side_imports_torch_or_numpy():
    modules = ", ".join(
        f"foldrunner.memory.{name}" for name in ("watcher", "inspection.inspector", "diagnosis.verdict")
    )
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy"} & set(loaded)


def test_memory_that_the_heap_keeps_after_it_was_freed_is_told_from_a_leak(project):
    script = """
        import ctypes, sys
        from foldrunner.memory.inspection import garbage
        from foldrunner.memory.trigger import LazyInspector

        garbage.own_bytes = lambda: None
        libc, inspector = ctypes.CDLL(None), LazyInspector()
        libc.malloc.restype = ctypes.c_void_p
        # A hole stays a hole, since its neighbours are in use and each later block is larger.
        for step in range(40):
            blocks = [libc.malloc(100_000 + 64 * step) for _ in range(80)]
            for block in blocks[::2] if sys.argv[1] == "free" else ():
                libc.free(ctypes.c_void_p(block))
            if inspector.is_due(step, {"ram": (500 + 4 * step) * 2**20}):
                inspector.inspect([sys._getframe()])
        print(*(finding.kind for finding in inspector.findings))
        """
    project.write("holes.py", script)
    assert project.python("holes.py", "free").out == "heap\n"
    assert project.python("holes.py", "keep").out == "native\n"


@pytest.mark.torch
def test_a_graph_that_is_longer_than_a_walk_goes_is_still_blamed(monkeypatch):
    import torch

    monkeypatch.setattr("foldrunner.memory.inspection.census._MOST_NODES", 20)
    weight, meter = torch.ones(1, requires_grad=True), types.SimpleNamespace(total=0)

    def take_step(step):
        meter.total = meter.total + weight * step

    _, findings = watch(take_step)
    assert re.search(r"`meter.total`.* over 20 operations long", findings[0].text)


def passes_in(loss):
    place = Place(None, __file__, ("loss",))
    return Walk().measure([(place, loss)])[place].passes


@pytest.mark.torch
def test_a_tied_weight_is_no_second_pass():
    import torch

    layers = [torch.nn.Linear(4, 4) for _ in range(5)]
    layers[-1].weight = layers[0].weight
    model = torch.nn.Sequential(*layers)
    assert round(passes_in(model(torch.ones(4)).sum())) == 1
    assert 3 <= passes_in(sum(model(torch.ones(4)).sum() for _ in range(3))) < 4


@pytest.mark.torch
def test_inputs_that_need_gradients_hide_no_passes():
    import torch

    model = torch.nn.Linear(4, 4)
    assert passes_in(sum(model(torch.ones(4, requires_grad=True)).sum() for _ in range(30))) >= 20
