"""A loop of kept calls with GPU budgets, through seeded kills. FOLDRUNNER_TEST_SEEDS=7,100-199 gives other seeds."""

import json
from pathlib import Path

import pytest
from support.inside import GIB
from support.killing import Killer, seeds

from foldrunner import load_run

CALLS = 4
LOOP = """
    import json, time
    from concurrent.futures import ThreadPoolExecutor
    from foldrunner import isolated
    from support import gate
    from support.inside import GIB, hold, tensor

    @isolated(gpu_memory={budget!r}, out="calls")
    def train(fold):
        start = time.time()
        held = {take}(2 * GIB)
        pid = gate.begin(fold)
        return gate.end({{"pid": pid, "square": fold**2, "start": start, "end": time.time()}})

    with ThreadPoolExecutor(3) as pool:
        print(json.dumps(list({map}(train, range({calls})))))
    """


def done_calls():
    if not Path("calls", "foldrunner.json").exists():
        return []
    return [value["pid"] for value in load_run("calls").returned().values()]


def play(project, seed, machine, take):
    killer = Killer(project, seed, done_calls)
    budget = killer.random.choice(["3GiB", "3GiB", "auto"])
    project.write("study.py", LOOP.format(budget=budget, take=take, map=["map", "pool.map"][seed % 2], calls=CALLS))
    for _ in range(3):
        killer.kill(most=2)
    values = json.loads(killer.finish().out)
    assert [value["square"] for value in values] == [fold**2 for fold in range(CALLS)]
    assert sorted(done_calls()) == sorted(value["pid"] for value in values)
    at_once = max(sum(other["start"] <= value["start"] < other["end"] for other in values) for value in values)
    assert budget == "auto" or at_once <= 2 * len(machine.uuids)
    assert not list(Path("calls", "trials").glob("*/input.pickle"))  # each is a copy of the data


@pytest.mark.parametrize("seed", seeds([1], [2, 3, 4, 5]))
def test_a_killed_loop_loses_no_call_and_leaves_nothing_behind(project, gpus, seed):
    gpus.add(8 * GIB)
    play(project, seed, gpus, "hold")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds([1], []))
def test_a_killed_loop_with_torch_does_the_same(project, cuda, seed):
    play(project, seed, cuda, "tensor")
