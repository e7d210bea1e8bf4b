"""Cards that NVML cannot read, and cards whose memory is the host's, on a simulated machine."""

import json

import psutil
import pytest
from support.inside import GIB, MIB, mark, marks, wait_for

HOST = psutil.virtual_memory().total
CARD = "def train(trial):\n    mark(f'card-{trial.fold}', os.environ['CUDA_VISIBLE_DEVICES'])\n    return 1"
GATED = "def train(trial):\n    mark(f'began-{os.getpid()}')\n    wait_for_mark('go')\n    return 1"


@pytest.mark.parametrize(
    ("fault", "visible"), [("lost_cards", None), ("lost_cards", "0,1"), ("lost_cards", "uuids"), ("mute_cards", None)]
)
def test_an_unreadable_card_is_skipped_with_one_warning(project, gpus, monkeypatch, fault, visible):
    cards = [gpus.add(), gpus.add()]
    gpus.set(**{fault: 0b01})
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(cards) if visible == "uuids" else visible)
    assert project.study(CARD, "cv=2").err.count("NVML cannot read card 0") == 1
    assert marks("card-*") == [cards[1]] * 2


@pytest.mark.parametrize("by_uuid", [False, True])
def test_an_unreadable_card_that_is_not_visible_is_not_mentioned(project, gpus, monkeypatch, by_uuid):
    _, healthy = gpus.add(), gpus.add()
    gpus.set(lost_cards=0b01)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", healthy if by_uuid else "1")
    assert "NVML cannot" not in project.study(CARD).err
    assert marks("card-*") == [healthy]


def test_trials_do_not_move_to_the_cpu_when_no_visible_card_can_be_read(project, gpus, monkeypatch):
    gpus.add(), gpus.add()
    gpus.set(lost_cards=0b01)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "card 0" in project.study(CARD, expected=1).err
    assert marks("card-*") == []


def test_doctor_lists_the_healthy_slice_beside_an_unreadable_one(project, gpus):
    gpus.add(40 * GIB)
    _, healthy = gpus.add(GIB, slice_of=0), gpus.add(GIB, slice_of=0)
    gpus.set(mute_cards=0b010)
    assert [card["uuid"] for card in json.loads(project.cli("doctor", "--json").out)["cards"]] == [healthy]
    assert "slice of card 0" in project.cli("doctor").out


@pytest.mark.parametrize("total", [0, HOST], ids=["no size", "the host's size"])
def test_unified_memory_is_packed_by_the_hosts_and_budgets_hold(project, gpus, total):
    gpus.add(total)
    body = """
        def train(trial):
            meet("both", trial.fold, 2)
            if trial.fold:
                hold(GIB)
                hang()
            return 1
    """
    project.study(body, "cv=2, gpu_memory='512MiB'")
    assert project.column("status") == ["done", "gpu_oom"]
    (card,) = json.loads(project.cli("doctor", "--json").out)["cards"]
    assert card["unified_memory"] and 0 < card["free"] <= card["total"] < HOST


def test_a_budget_as_large_as_the_host_is_refused(project, gpus):
    gpus.add(0)
    assert "GpuError" in project.study(CARD, f"gpu_memory={HOST}", expected=1).err


@pytest.mark.slow
def test_host_limits_come_out_of_unified_memory_too_also_those_of_another_run(project, gpus):
    gpus.add(0)
    first = project.start_study(GATED, f"gpu_memory='1%', memory={HOST}", name="first.py", out="first")
    wait_for(lambda: marks("began-*"))
    second = project.start_study(GATED, "gpu_memory='1%'")
    assert "set aside as host memory" in project.wait_until_waiting()
    mark("go")
    first.finish(), second.finish()


@pytest.mark.slow
def test_a_trials_host_memory_is_not_taken_for_gpu_memory_without_an_owner(project, gpus):
    gpus.add(0)
    body = f"""
        import foldrunner.core.system.nvml
        foldrunner.core.system.nvml._SHARE_OF_HOST = 1  # so that a little memory shows on a large machine
        def train(trial):
            ballast = b"x" * {600 * MIB}
            wait_until_seen(trial, "ram", len(ballast))
            ballast += b"x" * {50 * MIB}
            wait_until_seen(trial, "ram", len(ballast))  # a second later
            return 1
    """
    said = project.study(body, "cv=2").err
    assert [words for words in ("NVML cannot tell", "Other programs", "was not free") if words in said] == []


def test_a_card_whose_size_is_only_withheld_is_not_shared(project, gpus):
    gpus.add()
    gpus.set(sizes_withheld=1)
    process = project.start_study(GATED, "cv=2, gpu_memory='1GiB'")
    assert "is leased to 1 trial" in project.wait_until_waiting()
    mark("go")
    process.finish()
