"""Trials that open a file per case."""

import os
import subprocess
import sys
import time

FILES = 5000


def open_all(trial) -> int:
    for path in filter(os.path.exists, trial.val):
        open(path, "rb").close()
    return 1


def seconds_per_open(folder: str) -> float:
    began = time.process_time()
    for number in range(FILES):
        open(f"{folder}/{number}.npy", "rb").close()
    return (time.process_time() - began) / FILES


def cost(trial) -> float:
    """What the hooks add to a step, as a share of it. It is too little to show in the difference of two timings."""
    import torch
    from monai.networks.nets import UNet

    folder = trial.params["folder"]
    alone = {name: value for name, value in os.environ.items() if name != "FOLDRUNNER_ATTEMPT"}
    probe = f"import observed; print(observed.seconds_per_open({folder!r}))"
    plain_open = float(subprocess.check_output([sys.executable, "-c", probe], env=alone))
    added = seconds_per_open(folder) - plain_open  # each is a first opening, the only kind that is written down

    net = UNet(2, 1, 2, channels=(8, 16, 32), strides=(2, 2))
    optimizer, batch = torch.optim.Adam(net.parameters()), torch.rand(1, 1, 128, 128)

    def seconds_per_step() -> float:
        began = time.process_time()
        for _ in range(50):
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
        return (time.process_time() - began) / 50

    seconds_per_step()
    step, events = seconds_per_step(), []
    began = time.process_time()
    for _ in range(100_000):
        id(None)  # an audited call, which is nearly all hook
    per_event = (time.process_time() - began) / 100_000
    sys.addaudithook(lambda event, arguments: events.append(event))
    seconds_per_step()
    return (added + per_event * len(events) / 50) / step
