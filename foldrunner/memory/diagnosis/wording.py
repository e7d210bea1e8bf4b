"""Words each verdict: the evidence, then the next step. It is kept apart, so that the rules read without the prose."""

from __future__ import annotations

from collections.abc import Sequence

from foldrunner.core.options import MIB
from foldrunner.core.options.checks import spell
from foldrunner.core.options.units import format_budget, format_duration, format_size, plural
from foldrunner.memory.diagnosis.gauges import Gauge, Memory
from foldrunner.memory.diagnosis.shape import Growth
from foldrunner.memory.readings import AT_STEPS, BETWEEN_EARLIER_STEPS, SINCE_LAST_STEP, Finding

HOLDERS = ("holder", "bounded", "figures", "cycle", "views", "stray", "registered", "graph", "profiler")
PILES = ("threads", "child processes")
_CURES = {
    "graph": "Keep `.item()` or `.detach()` of a tensor, not the tensor.",
    "garbage": "Call gc.collect() after dropping each one, or build each in a trial of its own.",
    "holder": "Empty or bound it, or keep numbers in place of tensors.",
    "bounded": "Give it a lower bound.",
    "figures": "These are pyplot's open figures: call plt.close(figure) after saving each.",
    "cycle": "itertools.cycle keeps all that it has given out: loop over the loader again instead.",
    "views": "Each is a small view that keeps a whole tensor alive: keep a `.clone()` of it.",
    "stray": (
        "A library keeps them, as torch does when an autograd Function sets its output on `ctx`, or a pack hook of "
        "saved_tensors_hooks returns its tensor without `.detach()`; or garbage collection is off."
    ),
    "registered": (
        "Native code keeps them alive, as atexit.register does with a bound method. Unregister each when it is done."
    ),
    "threads": "Each keeps all that it refers to: let each end before the next starts, or use the same ones again.",
    "child processes": "End each when its work is done, or use the same ones again.",
    "profiler": "Give it a `schedule`, or stop it after a few steps.",
    "native": "So it is native memory: a library's own leak or cache.",
    "heap": (
        "So it is native memory, and fragmented. If input sizes vary, pad them to a few; else try "
        "MALLOC_MMAP_THRESHOLD_=65536."
    ),
    "unheld": "It may be native memory, such as a library's cache; a longer run would tell.",
}
_NO_GRAD = "If no backward pass needs these graphs, as in validation, run that part under `torch.no_grad()`."
_IN_WORKERS = (
    "The process that trains shows no such growth, so it is in the loader's workers or other child processes. A worker "
    "copies each Python object of the dataset that it reads, and keeps whatever the dataset stores: hold case lists in "
    "arrays, and store nothing in `__getitem__`."
)
_OUTSIDE_TORCH = "torch's tensors show no such growth, so it is in another library or another process."
_FROM_OUTSIDE = "Seen from outside only, where data that is being loaded or cached looks the same."
_NOT_FOUND = "What holds it was not found."
_BUDGET = {"host": "memory", "GPU": "gpu_memory"}


def leak(memory: Memory, gauge: Gauge, growth: Growth, *, ran_out: bool) -> str:
    outcome = "until it ran out" if ran_out else _forecast(gauge, growth)
    sentences = [", ".join(filter(None, [_rise(gauge, growth), outcome])) + "."]
    sentences.append(_holder_and_cure(memory, gauge) or _NOT_FOUND)
    if ran_out and memory.timeline.is_of_a_trial:
        sentences.append("A smaller batch only delays this; checkpoints let the trial finish regardless.")
    return " ".join(sentences)


def pile(memory: Memory, steps: int, *, ran_out: bool) -> str:
    findings = memory.findings(*HOLDERS, when=SINCE_LAST_STEP)
    when = "after the last step" if steps else "with no optimizer step or batch in sight"
    outcome = "until it ran out" if ran_out else f"to {format_size(memory.peak)}"
    cure = _NO_GRAD if findings[0].kind == "graph" else _CURES[findings[0].kind]
    return f"{memory.name} piled up {when}, {outcome}. {_texts(findings)} {cure}"


def garbage(memory: Memory) -> str:
    found = memory.findings("garbage")[-1].text
    return f"{memory.name} fills with objects that are no longer used. {found} {_CURES['garbage']}"


def cache(memory: Memory, start: int, reserved: int, allocated: int, needed: int) -> str:
    return (
        f"{memory.name} reserved by torch grew from {format_size(start)} to {format_size(reserved)}, while allocated "
        f"memory stayed at {format_size(allocated)} and never passed {format_size(needed)}. The allocator is keeping "
        "blocks that it cannot reuse, as when input sizes vary. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, "
        "or pad inputs to a few sizes."
    )


def spike(memory: Memory, *, ran_out: bool) -> str:
    shape = memory.gauges[0].shape
    needed = memory.highest("peak_allocated")
    peak = max(shape.peak, needed) if needed else memory.peak
    evidence = f"{memory.gauges[0].label} has a flat baseline of {format_size(shape.baseline)}"
    if peak > 1.1 * shape.baseline:
        evidence += f", with peaks of up to {format_size(peak)}"
    evidence += _against(memory)
    if ran_out and memory.limit and memory.peak < 0.8 * memory.limit:
        evidence += "; the request that failed is in no reading"
    if not ran_out:
        return f"{evidence}. A slightly larger input would not fit: bound the input size, or allow more memory."
    fewer_workers = "fewer loader workers, " if memory.kind == "host" else ""
    return (
        f"{evidence}. It did not grow from step to step: one step, or the work between two, needed too much. "
        f"Bound the largest input, or try {fewer_workers}mixed precision or a smaller batch{_on_oom_hint(memory)}."
    )


def too_big(memory: Memory, steps: int) -> str:
    when = f"after only {plural(steps, 'step')}" if steps else "before it had settled or taken a step"
    peak = f"; the highest reading was {format_size(memory.peak)}" if memory.peak else ""
    found = memory.findings("pass", when=SINCE_LAST_STEP)  # no variable holds most of that
    found = found or [*memory.findings("loading", when=SINCE_LAST_STEP), *memory.findings("largest")[-1:]]
    largest = "".join(f" {finding.text}" for finding in found)
    less = "a smaller batch or input" if memory.kind == "GPU" else "less data in memory, a smaller batch"
    budget = spell(_BUDGET[memory.kind], "", str).rstrip()  # `memory=`, as the bare word would read as prose
    return (
        f"{memory.name} ran out {when}{peak}{_against(memory)}.{largest} It does not fit as it is: allow more with "
        f"{budget}, or try {less} or mixed precision{_on_oom_hint(memory)}."
    )


def neighbour(memory: Memory, taken: int) -> str:
    if memory.kind == "GPU":
        others = f"held {format_size(taken)} of the card's {format_size(memory.capacity)}"
        cure = (
            f"See who in nvidia-smi, and run it again; with {spell('gpu_memory')} set, "
            "a trial waits for room before it starts."
        )
    else:
        others = f"had taken {format_size(taken)} of the {format_size(memory.capacity)} that was free at its start"
        cure = f"Lower {spell('n_jobs')}, or run it again when the machine is less busy."
    return f"{memory.name} ran out with the trial at {format_size(memory.peak)}: other processes {others}. {cure}"


def steady(memories: Sequence[Memory]) -> str:
    levels = []
    for memory in memories:
        baseline = memory.gauges[0].shape.baseline
        levels.append(f"{memory.name} settled at {format_size(baseline)} and peaked at {format_size(memory.peak)}")
    for memory in memories:
        if graphs := memory.findings("graph", when=BETWEEN_EARLIER_STEPS):
            return f"{'; '.join(levels)}. Between two steps it rose for a while. {_texts(graphs)} {_NO_GRAD}"
        held = memory.findings(*HOLDERS, when=SINCE_LAST_STEP)
        if held and memory.gauges[0].unit != "second":
            return f"{'; '.join(levels)}. It rose after the last step, as in a validation. {_texts(held)}"
    heap = "".join(f" {finding.text}" for memory in memories for finding in memory.findings("heap", when=AT_STEPS))
    return f"{'; '.join(levels)}.{heap} Nothing needs to change."


def still_rising(memory: Memory, gauge: Gauge, growth: Growth, *, running: bool) -> str:
    evidence = ", ".join(filter(None, [_rise(gauge, growth), _forecast(gauge, growth)]))
    held = "".join(f" {finding.text}" for finding in _latest(memory, gauge))
    wait = "See whether it levels off." if running else "A longer run would tell."
    return f"{evidence}.{held} It is too early to tell a leak from warm-up or a cache that is filling. {wait}"


def uneven(gauge: Gauge) -> str:
    rise = format_size(gauge.shape.rise_since(0.8))
    return f"{gauge.label} has lately risen by {rise}, but not at an even pace. A longer run would tell why."


def too_few(steps: int) -> str:
    return f"too few readings ({plural(steps, 'step')}). Run it for longer."


def never_read(memory: Memory) -> str:
    return (
        f"{memory.name} ran out, but there are too few readings of it to say why. The log shows the request "
        "that failed, and `foldrunner doctor` what can be read on this machine."
    )


def not_the_cause(other: Memory) -> str:
    """Clears the other kind of memory, where there are two kinds to confuse."""
    if not (other.is_read and other.limit and other.timeline.gpu_capacity):
        return ""
    return f" It was not {other.name}, which peaked at {format_size(other.peak)} of {format_size(other.limit)}."


def _on_oom_hint(memory: Memory) -> str:
    return ", as with on_oom=[{'amp': True}, {'batch_size': 2}]" if memory.timeline.is_of_a_trial else ""


def _against(memory: Memory) -> str:
    cap = memory.timeline.allocator_cap if memory.kind == "GPU" else None
    return f" against {memory.limit_name} of {format_budget(memory.limit, cap)}" if memory.limit else ""


def _rise(gauge: Gauge, growth: Growth) -> str:
    rate, unit = growth.rise / gauge.length(growth) / MIB, gauge.unit
    if unit == "second" and rate < 1:
        rate, unit = rate * 60, "minute"
    amount = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    return (
        f"{gauge.label} grew by {amount} MiB per {unit}, from {format_size(growth.start)} to {format_size(growth.end)}"
    )


def _forecast(gauge: Gauge, growth: Growth) -> str | None:
    room = gauge.room(growth)
    if room is None:
        return None
    further = room / growth.rise * gauge.length(growth)
    if gauge.unit not in ("report", "second"):
        when = f"at about {gauge.unit} {max(growth.last.first + further, gauge.shape.buckets[-1].last):,.0f}"
    elif gauge.unit == "report":
        when = f"in about {plural(round(further), 'more report')}"
    else:
        when = f"about {format_duration(growth.last.first + further)} after its start"
    return f"and at that rate reaches {gauge.limit_name} of {format_size(gauge.limit)} {when}"


def _holder_and_cure(memory: Memory, gauge: Gauge) -> str | None:
    if piles := memory.findings("child processes" if gauge.is_of_others else "threads"):
        holders = [] if gauge.is_of_others else memory.findings(*HOLDERS)
        return f"{_texts([piles[0], *holders])} {_CURES[piles[0].kind]}"
    if gauge.is_of_others and not (gauge.is_from_outside and _latest(memory, gauge)):
        return _OUTSIDE_TORCH if memory.kind == "GPU" else _IN_WORKERS
    findings = _latest(memory, gauge)
    if not findings:
        is_unseen = gauge.is_from_outside or (memory.kind == "GPU" and "torch" not in gauge.label)
        return _FROM_OUTSIDE if is_unseen else None
    return f"{_texts(findings)} {_CURES[findings[0].kind]}"


def _latest(memory: Memory, gauge: Gauge) -> list[Finding]:
    """Returns what was found of the growth that this gauge shows."""
    for when in (SINCE_LAST_STEP, AT_STEPS) if gauge.unit == "second" else (AT_STEPS, SINCE_LAST_STEP):
        for kinds in (HOLDERS, ("garbage",), ("native", "unheld", "heap")):
            if findings := memory.findings(*kinds, when=when):
                return findings if kinds == HOLDERS else findings[-1:]
    return []


def _texts(findings: Sequence[Finding]) -> str:
    return " ".join(finding.text for finding in findings)
