"""`isolated` on the machine's own card, real or simulated."""

import re
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]

TUTORIAL = Path(__file__).parents[2] / "tutorials" / "one_line.py"


def test_the_tutorials_gpu_memory_climbs_and_one_line_makes_it_flat(project):
    def held(*flags):
        return [int(size) for size in re.findall(r"(\d+) MiB of GPU memory", project.python(TUTORIAL, *flags).out)]

    alone, isolated = held(), held("--isolated")
    assert max(alone) > 2 * alone[0]
    assert isolated == pytest.approx([alone[0]] * 6, rel=0.1)


def test_tensors_come_back_on_the_cpu_and_an_overrun_has_a_diagnosis(project):
    script = """
        import torch
        from foldrunner import FoldrunnerError, isolated
        torch.manual_seed(5)

        @isolated(gpu_memory="2GiB")
        def train(size):
            model = torch.nn.Linear(2, 2).cuda()
            torch.empty(size, dtype=torch.uint8, device="cuda")
            return model, torch.cuda.initial_seed()

        for _ in range(2):
            model, seed = train(1)
            print(model.weight.device, seed, torch.cuda.is_initialized())
        try:
            train(3 * 2**30)
        except FoldrunnerError as error:
            print("gpu_oom" in str(error), len(str(error).splitlines()) > 2)
        """
    assert project.python(project.write("loop.py", script)).out == "cpu 5 False\n" * 2 + "True True\n"
