import contextlib
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.machine import GpuMachine
from support.project import Project, exclusive

TESTS = Path(__file__).parent
pytest.register_assert_rewrite("support.combinations.checking")
# Tests run side by side, and idle threads that spin would take the cores from them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Started in the background or under nohup, pytest ignores these, and so would the processes that tests signal.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)  # unlike ignoring, a handler is not handed down


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, request):
    """Every test works in an empty folder, and only those marked `gpu` see a real card."""
    for name in ("project", "outputs"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    has_card = request.node.get_closest_marker("gpu")
    if not has_card:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = Project(tmp_path / "project", tmp_path / "outputs")
    with exclusive(__file__) if has_card else contextlib.nullcontext():
        yield folder
        for process in folder.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, TESTS / "support" / "stand_in_nvml.c"], check=True)
    return library


@pytest.fixture
def gpus(project, stand_in_library, tmp_path, monkeypatch):
    """A machine with the stand-in driver and no cards yet, for the processes that the test starts."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_library.parent), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_GPUS", str(tmp_path / "gpus"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return GpuMachine(tmp_path / "gpus")


@pytest.fixture(scope="session")
def real_card():
    from foldrunner.system.nvml import open_driver

    with open_driver() as driver:
        if not driver.cards:
            pytest.skip(driver.why_no_cards)
    if subprocess.run([sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]).returncode:
        pytest.skip("this build of torch cannot use the card")


def pytest_collection_modifyitems(items):
    # A look searches every library that its process has imported, so these are quick only before the others.
    items.sort(key=lambda item: item.path.name != "test_inspector.py")


def pytest_collection_finish():
    gc.freeze()  # else every full garbage collection goes through all that torch and MONAI have made
