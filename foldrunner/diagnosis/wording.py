"""What each verdict says: the evidence, then the next step. Kept apart, so that the rules read without the prose."""

from __future__ import annotations

from collections.abc import Sequence

from foldrunner.diagnosis.gauges import Gauge, Memory
from foldrunner.diagnosis.shape import Growth
from foldrunner.options.spelling import spell
from foldrunner.options.units import MIB, format_duration, format_size, plural

_CURES = {
    "graph": "Keep `.item()` or `.detach()` of a tensor, not the tensor.",
    "garbage": "Call gc.collect() after dropping each one, or build each in a trial of its own.",
    "holder": "Empty or bound it, or keep numbers in place of tensors.",
}
_LOOK_FOR = "Look for what is kept at every step, such as a list of outputs or a loss added up without `.item()`."
_ASK_FOR_REPORTS = "Call trial.report() at every step, and foldrunner can name what holds it."
_LOOK_AT_WORKERS = "The reporting process alone shows no such steady growth, so look at the loader's workers first."
_BUDGET = {"host": "memory", "GPU": "gpu_memory"}
_LADDER = "on_oom=[{'amp': True}, {'batch_size': 2}]"


def leak(memory: Memory, gauge: Gauge, growth: Growth, *, ran_out: bool) -> str:
    outcome = "until it ran out" if ran_out else _forecast(gauge, growth)
    sentences = [", ".join(filter(None, [_rise(gauge, growth), outcome])) + "."]
    if found := _found(memory):
        sentences.append(found)
    elif memory.timeline.by_step:
        is_in_workers = gauge.label.endswith("processes") and gauge.unit != "second"
        sentences.append(_LOOK_AT_WORKERS if is_in_workers else _LOOK_FOR)
    else:
        sentences.append("Seen from outside only, where data that is being loaded or cached looks the same.")
        sentences.append(_ASK_FOR_REPORTS)
    if ran_out:
        sentences.append("A smaller batch only delays this; checkpoints let the trial finish regardless.")
    return " ".join(sentences)


def garbage(memory: Memory) -> str:
    return f"{memory.kind} memory fills with objects that are no longer used. {_found(memory)}"


def cache(start: int, reserved: int, allocated: int, needed: int) -> str:
    return (
        f"GPU memory reserved by torch grew from {format_size(start)} to {format_size(reserved)}, while allocated "
        f"memory stayed at {format_size(allocated)} and never passed {format_size(needed)}. The allocator is keeping "
        "blocks that it cannot reuse, as when input sizes vary. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, "
        "or pad inputs to a few sizes."
    )


def spike(memory: Memory, *, ran_out: bool) -> str:
    shape = memory.gauges[0].shape
    needed = memory.allocator("peak_allocated")
    peak = max(shape.peak, needed.peak) if needed else memory.peak
    evidence = f"{memory.gauges[0].label} has a flat floor of {format_size(shape.floor)}"
    if peak > 1.1 * shape.floor:
        evidence += f", with peaks of up to {format_size(peak)}"
    evidence += _against(memory)
    if ran_out and memory.limit and memory.peak < 0.8 * memory.limit:
        evidence += "; the request that failed is in no reading"
    if not ran_out:
        return f"{evidence}. A slightly larger input would not fit: bound the input size, or allow more memory."
    fewer_workers = "fewer loader workers, " if memory.kind == "host" else ""
    return (
        f"{evidence}. Nothing piles up: a single step needed too much. Bound the largest input, or try "
        f"{fewer_workers}mixed precision or a smaller batch, as with {_LADDER}."
    )


def too_big(memory: Memory, reports: int) -> str:
    when = f"after only {plural(reports, 'report')}" if reports else "before it had settled or reported a step"
    peak = f"; the highest reading was {format_size(memory.peak)}{_against(memory)}" if memory.is_read else ""
    largest = "".join(f" {finding.text}" for finding in memory.findings if finding.kind == "largest")
    less = "a smaller batch or input" if memory.kind == "GPU" else "less data in memory, a smaller batch"
    budget = spell(_BUDGET[memory.kind], "", str).rstrip()  # `memory=`, as the bare word would read as prose
    return (
        f"{memory.kind} memory ran out {when}{peak}.{largest} It does not fit as it is: allow more with "
        f"{budget}, or try {less} or mixed precision, as with {_LADDER}."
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
    return (
        f"{memory.kind} memory ran out with the trial at {format_size(memory.peak)}: other processes {others}. {cure}"
    )


def steady(memories: Sequence[Memory]) -> str:
    levels = [
        f"{memory.kind} memory settled at {format_size(memory.gauges[0].shape.floor)} and peaked at "
        f"{format_size(memory.peak)}"
        for memory in memories
    ]
    return f"{'; '.join(levels)}. Nothing needs to change."


def still_rising(memory: Memory, gauge: Gauge, growth: Growth, *, running: bool) -> str:
    evidence = ", ".join(filter(None, [_rise(gauge, growth), _forecast(gauge, growth)]))
    held = f" {memory.findings[-1].text}" if memory.findings else ""
    wait = "See whether it levels off." if running else "A longer run would tell."
    return f"{evidence}.{held} It is too early to tell a leak from warm-up or a cache that is filling. {wait}"


def uneven(gauge: Gauge) -> str:
    rise = format_size(gauge.shape.rise_since(0.8))
    return f"{gauge.label} has lately risen by {rise}, but not at an even pace. A longer run would tell why."


def too_few(reports: int) -> str:
    return f"too few readings ({plural(reports, 'report')}). Run for longer, or call trial.report() more often."


def never_read(memory: Memory) -> str:
    return (
        f"{memory.kind} memory ran out, but there are too few readings of it to say why. The log shows the request "
        "that failed, and `foldrunner doctor` what can be read on this machine."
    )


def not_the_cause(other: Memory) -> str:
    """Only where there are two kinds of memory to confuse."""
    if not (other.is_read and other.limit and other.timeline.gpu_capacity):
        return ""
    return f" It was not {other.kind} memory, which peaked at {format_size(other.peak)} of {format_size(other.limit)}."


def _against(memory: Memory) -> str:
    return f" against {memory.limit_name} of {format_size(memory.limit)}" if memory.limit else ""


def _rise(gauge: Gauge, growth: Growth) -> str:
    rate, unit = growth.rise / gauge.length(growth) / MIB, str(gauge.unit)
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
    if gauge.unit == "step":
        when = f"at about step {max(growth.last.first + further, gauge.shape.buckets[-1].last):,.0f}"
    elif gauge.unit == "report":
        when = f"in about {plural(round(further), 'more report')}"
    else:
        when = f"about {format_duration(growth.last.first + further)} after its start"
    return f"and at that rate reaches {gauge.limit_name} of {format_size(gauge.limit)} {when}"


def _found(memory: Memory) -> str:
    """The latest look is the most telling: an earlier one may have caught a cache that has filled since."""
    findings = [finding for finding in memory.findings if finding.kind in _CURES]
    if not findings:
        return ""
    latest = [finding for finding in findings if finding.step == findings[-1].step]
    return " ".join([*(finding.text for finding in latest), _CURES[latest[0].kind]])
