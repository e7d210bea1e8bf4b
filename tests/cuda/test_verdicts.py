"""The diagnosis of programs with CUDA tensors, on simulated cards of 8 GiB."""

import re
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

# Its last line is line 15 of train.py.
TRAINING = """
    import sys, time, torch
    from torch import nn
    from support.inside import *

    def new_model(device="cuda"):
        model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3)).to(device)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def batch(size=8, device="cuda"):
        return torch.ones(size, 1, 256, 256, device=device)

    def fit(model, sgd, steps=30, device="cuda"):
        for _ in range(steps):
            model(batch(device=device)).mean().backward()
            sgd.step()
"""


def diagnose(project, script, budget="2GiB", expected=1):
    project.write("train.py", TRAINING + script)
    process = project.cli("diagnose", "--gpu-memory", budget, "--", sys.executable, "train.py", expected=expected)
    return process.err.splitlines()[-1]


@pytest.mark.parametrize("device", [0, 1])
def test_a_quick_leak_is_named_with_its_line_on_either_card(project, device):
    script = f"""
    torch.cuda.set_device({device})
    (model, sgd), masks = new_model(), []
    while True:
        masks.append(torch.ones(2**20, device="cuda"))
        sgd.step()
    """
    assert re.match(r"leak: GPU memory .* until it ran out.*`masks`.* at train.py:20\.", diagnose(project, script))


def test_a_slow_leak_on_one_card_is_not_hidden_by_a_fuller_one(project):
    script = """
    ballast, (model, sgd), masks = tensor(3 * GIB, "cuda:0"), new_model(), []
    for step in range(200):
        masks.append(tensor(4 * MIB, "cuda:1"))
        fit(model, sgd, 1)
    """
    assert re.match(r"leak: GPU memory .*on card 1 grew by (4|3.9).*`masks`", diagnose(project, script, "4GiB", 0))


def test_a_leak_of_a_later_rank_is_named(project):
    script = """
    import os
    from foldrunner import current_trial
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    (model, sgd), masks = new_model(), []
    for step in range(200):
        if rank:
            masks.append(tensor(4 * MIB))
        fit(model, sgd, 1)
        current_trial().report(step, loss=1)
    """
    project.write("train.py", TRAINING + script)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "train.py"]
    project.cli("run", "--gpus", "2", "--gpu-memory", "2GiB", "--out", "run", "--", *launch)
    assert re.match(r"leak: GPU memory .*on card 1 .*`masks`", project.column("diagnosis")[0])


def test_the_card_that_ran_out_is_the_one_explained(project):
    script = """
    (model, sgd), masks, other = new_model(), [], tensor(MIB, "cuda:1")
    for step in range(200):
        masks.append(tensor(4 * MIB, "cuda:0"))
        fit(model, sgd, 1)
    tensor(2 * GIB, "cuda:1")
    """
    assert re.match("spike: GPU memory .*on card 1", diagnose(project, script))


@pytest.mark.parametrize(
    ("validation", "expected"),
    [
        ("total = 0\n    while True:\n        total += model(batch()).mean()", r"`total`.*train.py:21.*no_grad"),
        ("outputs = []\n    while True:\n        outputs.append(model(batch()).detach())", r"`outputs`.*train.py:21"),
        ("by_case = {}\n    while True:\n        by_case[len(by_case)] = tensor(60 * MIB)", "`by_case`"),
    ],
    ids=["graph", "list", "dict"],
)
def test_a_pile_that_fills_the_budget_between_two_readings_is_named(project, validation, expected):
    script = f"\n    model, sgd = new_model()\n    fit(model, sgd)\n    {validation}"
    assert re.match(f"leak: GPU memory piled up .*{expected}", diagnose(project, script))


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        pytest.param(
            """
    cached, (model, sgd) = [tensor(10 * MIB) for _ in range(50)], new_model()
    fit(model, sgd)
    model(batch(64))
    """,
            "spike",
            id="cached cases, and one large batch",
        ),
        pytest.param(
            """
    (model, sgd), total = new_model(), 0
    for size in [8] * 30 + [100]:
        loss = model(batch(size)).mean()
        loss.backward()
        sgd.step()
        total += loss
    """,
            "spike",
            id="a total whose graphs are freed, and one large batch",
        ),
        pytest.param(
            """
    class Deep(nn.Module):
        def __init__(self):
            layers = []
            for _ in range(100):
                layers.append(nn.Linear(4096, 4096, device="cuda"))

    Deep()
    """,
            "too_big",
            id="a model that is being built",
        ),
        pytest.param(
            """
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(24)))
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 2048, device="cuda")).sum().backward()
    adam.step()
    """,
            "too_big",
            id="an optimizer's state",
        ),
        pytest.param(
            """
    class Slow(nn.Linear):
        def _apply(self, *arguments):
            time.sleep(0.05)  # as a real copy takes
            return super()._apply(*arguments)

    model = nn.Sequential(*(Slow(2048, 2048) for _ in range(100))).cuda()
    """,
            "too_big",
            id="a model on its way to the card",
        ),
    ],
)
def test_what_only_looks_like_a_pile_is_no_leak(project, script, verdict):
    assert diagnose(project, script).startswith(f"{verdict}: ")


@pytest.mark.parametrize(
    ("step", "is_leak"),
    [("tensor((300 + 12 * step) * MIB)", False), ("tensor(300 * MIB), take_outside_torch(16 * MIB)", True)],
    ids=["cache that swings at its cap", "the library's own growth"],
)
def test_beside_a_library_only_its_own_growth_is_a_leak(project, step, is_leak):
    script = f"""
    (model, sgd), _ = new_model(), take_outside_torch(900 * MIB)
    for step in range(60):
        fit(model, sgd, 1)
        {step}
        time.sleep(0.1)
    """
    assert diagnose(project, script, "4GiB", 0).startswith("leak: ") == is_leak


PROBING = """
    try:
        tensor(9 * GIB)
    except torch.OutOfMemoryError as error:
        print(error)
    model, sgd = new_model()
"""


@pytest.mark.parametrize(
    ("ending", "is_memory"),
    [
        pytest.param("open('no/such/file')", False, id="another error at once"),
        pytest.param("fit(model, sgd), open('no/such/file')", False, id="another error later"),
        pytest.param("fit(model, sgd), sys.exit(1)", False, id="an exit later"),
        pytest.param(
            "fit(model, sgd)\n    try:\n        tensor(9 * GIB)\n    except Exception as e:\n        sys.exit(e)",
            True,
            id="an exit on the error, as under Hydra",
        ),
    ],
)
def test_memory_is_blamed_only_if_it_ended_the_program(project, ending, is_memory):
    assert diagnose(project, f"{PROBING}    {ending}").startswith(("spike", "too_big", "leak")) == is_memory
    project.cli("run", "--out", "run", "--", sys.executable, "train.py", expected=1)
    assert project.column("status") == ["gpu_oom" if is_memory else "error"]
