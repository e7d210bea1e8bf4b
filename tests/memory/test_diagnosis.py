"""Verdicts from timelines, and from commands that know nothing of foldrunner."""

import re
import sys
from pathlib import Path

import pytest
from support.inside import GIB, MIB

from foldrunner.memory.diagnosis.verdict import diagnose
from foldrunner.memory.readings import SINCE_LAST_STEP, Finding
from foldrunner.memory.timeline import Timeline


def reported(values, name="ram", steps=None, **limits):
    timeline = Timeline(**limits)
    for index, value in enumerate(values):
        timeline.add_step(steps[index] if steps else index, {name: int(value * MIB)})
    return timeline


def watched(values, name="ram", **limits):
    timeline = Timeline(**limits)
    for tick, value in enumerate(values):
        timeline.add_outside(tick / 10, {name: int(value * MIB)})
    return timeline


@pytest.mark.slow
def test_accuracy_on_generated_timelines(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from diagnosis import judge_generated

    outcomes = judge_generated(range(50_000, 50_216))
    sound = [one for one in outcomes if one.expected != "leak"]
    assert len({one.verdict for one in outcomes}) == 7
    assert sum(one.verdict == one.expected for one in outcomes) >= 0.95 * len(outcomes)
    assert sum(one.is_false_leak for one in sound) <= 0.02 * len(sound)


def test_a_leak_is_forecast_in_the_tasks_own_steps():
    timeline = reported([200 + 2 * n for n in range(300)], steps=range(5000, 8000, 10), ram_budget=850 * MIB)
    text = str(diagnose(timeline, "running"))
    assert text.startswith("leak: host memory grew by 0.2 MiB per step")
    assert int(re.search(r"about step ([\d,]+)", text)[1].replace(",", "")) == pytest.approx(8250, abs=20)


def test_steps_that_start_again_are_counted_as_reports():
    timeline = reported([200 + 2 * n for n in range(300)], steps=[n % 50 for n in range(300)], ram_budget=GIB)
    assert re.search(r"2 MiB per report.* more reports", diagnose(timeline, "done").explanation)


def test_growth_with_room_to_spare_is_a_leak_only_once_it_is_over_or_explained():
    timeline = reported([200 + 2 * n for n in range(300)], ram_budget=8 * GIB)
    timeline.findings = [Finding("holder", "It is held by `cache`.", 200 * MIB)]
    assert [diagnose(timeline, status).verdict for status in ("running", "done")] == ["unknown", "leak"]
    timeline.findings = [Finding("graph", "It is held by `total`.", 200 * MIB)]
    assert re.match(r"leak: .*`total`.*\.item\(\)", str(diagnose(timeline, "running")))


def test_one_collection_of_garbage_is_no_leak_but_two_are():
    timeline = reported([300] * 50)
    for verdict in ("steady", "leak"):
        timeline.findings.append(Finding("garbage", "A garbage collection frees it.", 64 * MIB))
        assert diagnose(timeline, "running").verdict == verdict


def test_a_little_garbage_that_python_clears_by_itself_is_no_leak():
    timeline = reported([300 + 3 * (n % 20) for n in range(200)])
    timeline.findings = [Finding("garbage", "A garbage collection frees it.", 20 * MIB)] * 2
    assert diagnose(timeline, "done").verdict == "steady"


def test_the_climb_of_one_forward_pass_is_too_big():
    timeline = Timeline(ram_budget=900 * MIB, last_read_inside=4)
    for tick in range(80):
        timeline.add_tick(tick / 20, {"ram": (200 + 9 * tick) * MIB})
    timeline.findings = [Finding("pass", "It went to one forward pass.", 64 * MIB, when=SINCE_LAST_STEP)]
    assert diagnose(timeline, "ram_oom").verdict == "too_big"


@pytest.mark.parametrize("status", ["running", "done", "error"])
def test_slow_imports_are_no_leak(status):
    assert diagnose(watched([2 * tick for tick in range(140)], ram_budget=400 * MIB), status).verdict == "unknown"


@pytest.mark.parametrize("seconds", [12, 50])
def test_slow_imports_and_then_a_huge_step_are_too_big(seconds):
    imports = [30 * tick / seconds for tick in range(10 * seconds)]
    assert diagnose(watched([*imports, 500, 700, 950], ram_budget=900 * MIB), "ram_oom").verdict == "too_big"


@pytest.mark.parametrize("status", ["running", "done", "gpu_oom", "ram_oom", "crashed"])
def test_nothing_read_is_unknown(status):
    assert diagnose(Timeline(), status).verdict == "unknown"


def test_a_host_leak_is_not_blamed_for_a_gpu_failure():
    timeline = reported([500 + 9 * n for n in range(100)], ram_budget=8 * GIB, gpu_capacity=8 * GIB)
    for step in range(100):
        timeline.add_step(step, {"allocated": GIB})
    assert re.match(r"spike: GPU memory.*It was not host memory", str(diagnose(timeline, "gpu_oom")))
    assert re.match(r"leak: host memory.*It was not GPU memory", str(diagnose(timeline, "ram_oom")))


@pytest.mark.parametrize(
    ("flat", "rising", "words"),
    [("ram", "ram_tree", "loader's workers"), ("allocated", "gpu", "outside torch's allocator")],
)
def test_growth_that_the_reporting_process_does_not_see(flat, rising, words):
    timeline = reported([500 + 9 * n for n in range(100)], rising)
    for step in range(100):
        timeline.add_step(step, {flat: 300 * MIB})
    assert re.match(f"leak: .*{words}", str(diagnose(timeline, "done")))


def test_growth_that_the_process_sees_unevenly_is_not_blamed_on_workers():
    timeline = reported([500 + 9 * n for n in range(100)], "ram_tree")
    for step in range(100):
        timeline.add_step(step, {"ram": (500 + 800 * (step > 50)) * MIB})
    text = str(diagnose(timeline, "done"))
    assert text.startswith("leak: ") and "workers" not in text


@pytest.mark.parametrize(("others", "verdict"), [(5, "steady"), (900, "leak")])
def test_workers_are_blamed_only_if_there_were_any_that_held_as_much(others, verdict):
    timeline = reported([500 + 9 * n for n in range(100)], "ram_tree", ram_of_others=others * MIB)
    for step in range(100):
        timeline.add_step(step, {"ram": (1400 if step % 10 else 500) * MIB})
    assert diagnose(timeline, "done").verdict == verdict


@pytest.mark.parametrize(("buffer", "verdict"), [(0, "leak"), (300, "unknown")])
def test_a_creep_in_workers_after_a_buffer_has_filled_is_no_leak_yet(buffer, verdict):
    sizes = [400 + buffer * min(n, 60) / 60 + n for n in range(240)]
    timeline = reported(sizes, "ram_tree", ram_budget=20 * GIB, last_read_inside=20)
    for step in range(240):
        timeline.add_step(step, {"ram": 300 * MIB})
    assert diagnose(timeline, "done").verdict == verdict


def test_growth_with_room_to_spare_that_no_inspection_has_met_is_unknown():
    timeline = reported([700 + n for n in range(200)], ram_budget=20 * GIB, last_read_inside=20)
    assert diagnose(timeline, "done").verdict == "unknown"
    timeline.findings = [Finding("native", "No Python object grew with it.", 100 * MIB)]
    assert diagnose(timeline, "done").verdict == "leak"


@pytest.mark.parametrize(("others", "verdict"), [(3, "spike"), (6.8, "neighbour")])
def test_a_neighbour_is_blamed_only_if_it_took_from_the_budget(others, verdict):
    timeline = watched([1024] * 400, "gpu", gpu_budget=4 * GIB, gpu_capacity=8 * GIB)
    for tick in range(400):
        timeline.add_outside(tick / 10, {"gpu_others": int(others * GIB)})
    assert diagnose(timeline, "gpu_oom").verdict == verdict


def test_a_slight_drift_is_not_blamed_for_a_spike():
    timeline = reported([170 + 4 * n for n in range(20)], ram_budget=800 * MIB)
    for tick in range(30):
        timeline.add_outside(tick / 10, {"ram": (200 if tick < 8 else 790) * MIB})
    assert [diagnose(timeline, status).verdict for status in ("running", "ram_oom")] == ["unknown", "spike"]


def test_the_climb_within_one_slow_step_is_a_spike():
    timeline = reported([170] * 20, ram_budget=800 * MIB, first_step_seconds=40)
    for tick in range(450):
        timeline.add_outside(tick / 10, {"ram": (170 + 13 * max(0, tick - 400)) * MIB})
    assert diagnose(timeline, "ram_oom").verdict == "spike"


def test_a_near_miss_is_a_spike():
    timeline = reported([950 if n % 37 == 36 else 400 for n in range(200)], ram_budget=1000 * MIB)
    assert diagnose(timeline, "done").verdict == "spike"


@pytest.mark.slow
def test_an_unmodified_command_gets_a_verdict_from_outside(project, gpus):
    gpus.add()
    project.write(
        "train.py",
        """
        import time
        from support.inside import MIB, hold
        start = time.monotonic()
        while True:
            hold((400 + 120 * (time.monotonic() - start)) * MIB)
            time.sleep(0.02)
        """,
    )
    failed = project.cli("run", "--gpu-memory", "1GiB", "--out", "run", "--", sys.executable, "train.py", expected=1)
    (diagnosis,) = project.column("diagnosis")
    rate = re.match(r"leak: GPU memory grew by (\d+) MiB per second.*from outside only", diagnosis)
    assert int(rate[1]) == pytest.approx(120, rel=0.2)
    assert "leak: GPU memory" in failed.err
    assert "leak: GPU memory" in project.cli("status", "run", expected=None).out


def test_a_host_spike_beside_two_steady_cards(project, gpus):
    gpus.add(), gpus.add()
    body = """
        def train(trial):
            hold(GIB, card=0), hold(2 * GIB, card=1)
            wait_for(lambda: trial._folder.control().peaks.get("gpu:1") == 2 * GIB)
            for step in range(20):
                trial.report(step)
            batch = b"x" * 300 * MIB
            hang()
    """
    project.study(body, "gpus=2, memory='200MiB'", expected=1)
    (diagnosis,) = project.column("diagnosis")
    assert re.match(
        r"spike: host memory.*It was not GPU memory on card 1, which peaked at 2.00 GiB of 8.00 GiB", diagnosis
    )


@pytest.mark.parametrize(("per_step", "verdict"), [(0.6, "steady"), (2, "unknown"), (6, "leak")])
def test_a_heap_that_keeps_freed_memory_is_a_leak_only_once_it_has_doubled_the_process(per_step, verdict):
    timeline = reported([700 + per_step * n for n in range(200)], ram_budget=20 * GIB, last_read_inside=20)
    timeline.findings = [Finding("heap", "The heap keeps much.", 100 * MIB)]
    assert re.match(f"{verdict}: .*The heap keeps much", str(diagnose(timeline, "done")))


def test_a_climb_of_a_process_that_is_alone_is_not_blamed_on_workers():
    timeline = reported([300] * 50, ram_budget=900 * MIB, last_read_inside=4, ram_of_others=0)
    for tick in range(80):
        timeline.add_tick(tick / 20, {"ram": (300 + 500 * (tick % 2)) * MIB, "ram_tree": (300 + 7 * tick) * MIB})
    assert diagnose(timeline, "ram_oom").verdict == "spike"


@pytest.mark.parametrize("seconds", [0.5, 4, 40])
def test_a_climb_after_flat_steps_in_which_nothing_piles_up_is_a_spike_however_long_it_takes(seconds):
    timeline = reported([220] * 50, ram_budget=900 * MIB, last_read_inside=seconds)
    for tick in range(80):
        timeline.add_tick(seconds * tick / 80, {"ram": (220 + 8 * tick) * MIB})
    assert diagnose(timeline, "ram_oom").verdict == "spike"


def test_a_few_jumps_that_fill_the_memory_are_a_leak_once_a_holder_was_seen_to_grow():
    timeline = reported([300 + 150 * (n // 60) for n in range(200)], ram_budget=900 * MIB)
    assert diagnose(timeline, "ram_oom").verdict == "spike"
    timeline.findings = [Finding("holder", "It is held by `masks`.", 150 * MIB)]
    assert re.match("leak: .*`masks`", str(diagnose(timeline, "ram_oom")))


@pytest.mark.parametrize(("when_full", "verdict"), [(GIB, "unknown"), (60 * GIB, "leak")])
def test_a_bound_excuses_growth_only_if_it_fits(when_full, verdict):
    timeline = reported([200 + 2 * n for n in range(200)], ram_budget=8 * GIB)
    timeline.findings = [Finding("bounded", "It is held by `backlog`.", when_full)]
    assert diagnose(timeline, "done").verdict == verdict


def test_imports_that_take_minutes_are_no_leak():
    sizes = [tick / 3 for tick in range(1200)]
    assert diagnose(watched(sizes, ram_budget=420 * MIB), "running").verdict == "leak"
    assert diagnose(watched(sizes, ram_budget=420 * MIB, last_read_inside=120), "running").verdict == "unknown"


@pytest.mark.parametrize(
    ("kind", "steps", "verdict"), [("holder", 250, "unknown"), ("bounded", 380, "unknown"), ("holder", 380, "leak")]
)
def test_a_running_cache_is_called_a_leak_only_if_it_is_unbounded_and_nearly_out_of_room(kind, steps, verdict):
    timeline = reported([200 + 2 * n for n in range(steps)], ram_budget=1000 * MIB)
    timeline.findings = [Finding(kind, "It is held by `cache`.", 200 * MIB)]
    assert diagnose(timeline, "running").verdict == verdict
