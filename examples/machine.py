"""What the memory examples share: a budget that they run into within seconds, on a GPU or without one."""

import functools
import json
import subprocess
import sys


@functools.cache
def count_cards() -> int:
    facts = subprocess.check_output([sys.executable, "-m", "foldrunner", "doctor", "--json"])
    return len(json.loads(facts)["cards"])


def small_budget() -> dict[str, str]:
    """Either leaves about 600 MiB for tensors."""
    return {"gpu_memory": "1300MiB"} if count_cards() else {"memory": "800MiB"}


def show(run) -> None:
    for row in run.trials().to_dict("records"):
        params = {name.removeprefix("params."): value for name, value in row.items() if name.startswith("params.")}
        print(f"\n{params or row['trial']}: {row['status']}, attempts: {row['attempts']}\n  {row['diagnosis']}")
