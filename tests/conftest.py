import contextlib
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import simulated_card
from support.inside import GIB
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
    """Every test works in an empty folder, and only those marked `gpu` see the machine's own cards."""
    for name in ("project", "outputs"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    has_card = request.node.get_closest_marker("gpu") and "cuda" not in request.fixturenames
    if not has_card:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = Project(tmp_path / "project", tmp_path / "outputs")
    with exclusive(__file__) if has_card else contextlib.nullcontext():
        yield folder
        for process in folder.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def simulated_driver(tmp_path_factory):
    return simulated_card.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(project, simulated_driver, tmp_path, monkeypatch):
    """A simulated machine with no cards yet, for the processes that the test starts."""
    machine = simulated_card.GpuMachine(tmp_path / "gpus", simulated_driver)
    for name, value in machine.variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return machine


@pytest.fixture(scope="session")
def cuda_version():
    asking = [sys.executable, "-c", "import torch; print(torch.version.cuda or '')"]
    return subprocess.check_output(asking, text=True).strip()


@pytest.fixture
def cuda(cuda_version, gpus):
    """A simulated machine with two cards of 8 GiB, on which torch runs."""
    if not cuda_version.startswith("13."):
        pytest.skip("the simulated card needs a CUDA 13 build of torch")
    gpus.add(8 * GIB), gpus.add(8 * GIB)
    return gpus


@pytest.fixture(scope="session")
def card(cuda_version):
    """The first card of the machine that pytest itself runs on, real or simulated."""
    from foldrunner.core.system.nvml import open_driver

    with open_driver() as driver:
        if not driver.cards:
            pytest.skip(driver.why_no_cards)
    if not cuda_version:
        pytest.skip("this build of torch cannot use the card")
    return driver.cards[0]


@pytest.fixture(autouse=True)
def _real_card_if_marked(request):
    if request.node.get_closest_marker("real_card") and request.getfixturevalue("card").name == simulated_card.NAME:
        pytest.skip("it needs a real card: the simulated one computes nothing")


def pytest_collection_modifyitems(items):
    # An inspection searches every library that its process has imported, so these are quick only before the others.
    items.sort(key=lambda item: item.path.name != "test_inspector.py")


def pytest_collection_finish():
    gc.freeze()  # else every full garbage collection goes through all that torch and MONAI have made
