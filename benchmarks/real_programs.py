"""Runs the programs of `programs/` under `foldrunner diagnose`, and holds each answer against the program's docstring.

    Verdict: leak               what the diagnosis must begin with
    Names: `a` | `b` & words    what it must contain: one of each group
    Memory: 800MiB              the limit to run it under, if any

The comment `# made here` marks a line that the diagnosis should give.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


@dataclass(frozen=True)
class Answer:
    program: Path
    diagnosis: str
    was_warned: bool  # of a leak, while it ran
    seconds: float

    @property
    def verdict(self) -> str:
        return self.diagnosis.partition(":")[0]

    @property
    def is_healthy(self) -> bool:
        return stated(self.program, "Verdict") == "steady"

    @property
    def is_false_leak(self) -> bool:
        return stated(self.program, "Verdict") != "leak" and (self.was_warned or self.verdict == "leak")

    @property
    def is_right(self) -> bool:
        groups = [group.split(" | ") for group in stated(self.program, "Names").split(" & ")]
        has_names = all(any(name in self.diagnosis for name in group) for group in groups)
        return self.verdict == stated(self.program, "Verdict") and has_names and not self.is_false_leak

    @property
    def has_the_line(self) -> bool | None:
        """Returns whether the diagnosis gives a marked line, or `None` if the program marks none."""
        lines = self.program.read_text().splitlines()
        marked = [number for number, line in enumerate(lines, 1) if line.endswith("# made here")]
        if not marked:
            return None
        return any(re.search(rf"{self.program.name}:{number}\b", self.diagnosis) for number in marked)


def stated(program: Path, field: str) -> str:
    match = re.search(rf"^{field}: (.*)", program.read_text(), re.MULTILINE)
    return match[1] if match else ""


def diagnose_program(program: Path) -> Answer:
    memory, began = stated(program, "Memory"), time.monotonic()
    options = ["--memory", memory] if memory else []
    command = [sys.executable, "-m", "foldrunner", "diagnose", *options, "--", sys.executable, program.name]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=program.parent, env=environment, capture_output=True, text=True)
    if done.returncode and not memory:
        raise RuntimeError(f"{program.name} failed:\n{done.stderr}")
    return Answer(program, done.stderr.splitlines()[-1], "foldrunner: leak:" in done.stderr, time.monotonic() - began)


def choose_programs(patterns: Sequence[str], *, only_held_out: bool) -> list[str]:
    """Returns the paths within `programs/` that hold one of `patterns`, or all if there are none."""
    names = sorted(program.relative_to(PROGRAMS).as_posix() for program in PROGRAMS.glob("*/*.py"))
    if only_held_out:
        lines = (PROGRAMS / "held_out.txt").read_text().splitlines()
        names = [line for line in lines if line and not line.startswith("#")]
    return [name for name in names if not patterns or any(pattern in name for pattern in patterns)]


def judge_programs(names: Sequence[str]) -> None:
    answers = []
    for name in names:
        answer = diagnose_program(PROGRAMS / name)
        answers.append(answer)
        marks = ["right" if answer.is_right else "WRONG", f"{answer.seconds:.0f} s"]
        if answer.has_the_line is False:
            marks.append("without its line")
        if answer.was_warned:
            marks.append("warned")
        print(f"{name} ({', '.join(marks)})\n    {answer.diagnosis}", flush=True)
    healthy = [answer for answer in answers if answer.is_healthy]
    lines = [answer.has_the_line for answer in answers if answer.has_the_line is not None]
    print(f"\nright verdict and holder: {sum(answer.is_right for answer in answers)} of {len(answers)}")
    print(f"healthy programs called a leak: {sum(answer.is_false_leak for answer in healthy)} of {len(healthy)}")
    print(f"right line: {sum(lines)} of {len(lines)}")
