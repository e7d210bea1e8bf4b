"""Trials that cost nothing themselves."""

import time


def empty(trial) -> int:
    return 1


def report_slowly(trial) -> None:
    for step in range(trial.params["seconds"]):
        trial.report(step, loss=1)
        time.sleep(1)
