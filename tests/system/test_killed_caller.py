"""The throw-away process that imports a script does not outlive its caller."""

import psutil
from support.inside import wait_for, wait_for_mark

from foldrunner.core.system.ending import is_alive


def test_a_call_that_is_killed_while_its_script_is_imported_again_leaves_nothing(project, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    body = """
        if __name__ != "__main__":
            mark("importing", os.getpid())
            hang()

        def train(trial):
            return trial.fold
        """
    caller = project.start_study(body, "cv=2")
    importer = psutil.Process(int(wait_for_mark("importing")))
    caller.kill()
    wait_for(lambda: not is_alive(importer))
    assert not list((tmp_path / "scratch").iterdir())
