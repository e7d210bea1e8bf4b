import types

from support.inside import MIB

from foldrunner.core.scheduler.parts import MemoryLimits
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.memory.readings import ProcessFiles, Reading
from foldrunner.memory.recorder import Recorder
from foldrunner.memory.timeline import read_timeline


def test_workers_are_followed_through_the_steps_that_a_calm_process_does_not_read(tmp_path, monkeypatch):
    now = 100.0
    monkeypatch.setattr("foldrunner.memory.recorder.time", types.SimpleNamespace(time=lambda: now))
    folder = AttemptFolder(tmp_path)
    recorder, process = Recorder(folder, MemoryLimits(), started=now), ProcessFiles(tmp_path, 1)
    for step in range(201):
        now = 100 + step / 100
        if step % 10 == 0:
            recorder.add(ram=(500 + step) * MIB)
        if step % 50 == 0:
            process.append(Reading("optimizer step", step + 1, now + 0.001, {"ram": 300 * MIB}))
    diagnosis = recorder.finish("done")
    levels = [bucket.low // MIB for bucket in read_timeline(folder).by_own_step["ram_tree"].buckets]
    assert levels == [500 + step // 10 * 10 for step in range(201)]
    assert diagnosis.verdict == "leak" and "workers" in diagnosis.explanation
