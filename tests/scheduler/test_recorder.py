import types

from support.inside import MIB

from foldrunner.scheduler.recorder import Recorder
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.readings import ProcessFiles, Reading
from foldrunner.store.timeline import Timeline


def test_workers_are_followed_through_the_steps_that_a_calm_process_does_not_read(tmp_path, monkeypatch):
    now = 100.0
    monkeypatch.setattr("foldrunner.scheduler.recorder.time", types.SimpleNamespace(time=lambda: now))
    folder = AttemptFolder(tmp_path)
    recorder, process = Recorder(folder, Timeline(), started=now), ProcessFiles(tmp_path, 1)
    for step in range(201):
        now = 100 + step / 100
        if step % 10 == 0:
            recorder.add(ram=(500 + step) * MIB)
        if step % 50 == 0:
            process.append(Reading("optimizer step", step + 1, now + 0.001, {"ram": 300 * MIB}))
    diagnosis = recorder.finish("done")
    levels = [bucket.low // MIB for bucket in folder.timeline().by_own_step["ram_tree"].buckets]
    assert levels == [500 + step // 10 * 10 for step in range(201)]
    assert diagnosis.verdict == "leak" and "workers" in diagnosis.explanation
