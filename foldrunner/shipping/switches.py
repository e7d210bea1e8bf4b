"""The process-wide switches of libraries. The caller reads them, and a trial sets them alike."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from foldrunner.core.trial.imports import when_imported


class Switch(NamedTuple):
    """`get` and `put` are given the module. Values are plain, so that storing them needs no library."""

    module: str
    default: Any
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


def _flag(path: str, default: Any) -> dict[str, Switch]:
    """One that is an attribute below `torch.backends`."""
    *owners, name = ["backends", *path.split(".")]

    def owner(torch: Any) -> Any:
        return functools.reduce(getattr, owners, torch)

    switch = Switch(
        "torch",
        default,
        lambda torch: getattr(owner(torch), name),
        lambda torch, value: setattr(owner(torch), name, value),
    )
    return {f"torch.backends.{path}": switch}


def _pair(module: str, getter: str, setter: str, default: Any) -> dict[str, Switch]:
    switch = Switch(module, default, lambda one: getattr(one, getter)(), lambda one, value: getattr(one, setter)(value))
    return {f"{module}.{setter}": switch}


def _start_method(multiprocessing: Any) -> str | None:
    chosen = multiprocessing.get_start_method(allow_none=True)
    return None if chosen == multiprocessing.get_all_start_methods()[0] else str(chosen or "") or None


SWITCHES: dict[str, Switch] = {
    **_flag("cudnn.enabled", True),
    **_flag("cudnn.deterministic", False),
    **_flag("cudnn.benchmark", False),
    **_flag("cudnn.allow_tf32", True),
    **_flag("cudnn.benchmark_limit", 10),
    **_flag("mkldnn.enabled", True),
    **_flag("mkldnn.deterministic", False),
    **_flag("opt_einsum.enabled", True),
    **_flag("cuda.matmul.allow_fp16_accumulation", False),
    **_flag("cuda.matmul.allow_fp16_reduced_precision_reduction", True),
    **_flag("cuda.matmul.allow_bf16_reduced_precision_reduction", True),
    # It also stands for torch.backends.cuda.matmul.allow_tf32.
    **_pair("torch", "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
    # From torch 2.9. They follow the older flags above, and each of them passes its value on to those below it.
    **_flag("fp32_precision", "none"),
    **_flag("cudnn.fp32_precision", "none"),
    **_flag("cudnn.conv.fp32_precision", "tf32"),
    **_flag("cudnn.rnn.fp32_precision", "tf32"),
    **_flag("cuda.matmul.fp32_precision", "none"),
    **_flag("mkldnn.fp32_precision", "none"),
    **_flag("mkldnn.matmul.fp32_precision", "none"),
    **_flag("mkldnn.conv.fp32_precision", "none"),
    **_pair("torch.backends.mha", "get_fastpath_enabled", "set_fastpath_enabled", True),
    **_pair("torch.backends.cuda", "fp16_bf16_reduction_math_sdp_allowed", "allow_fp16_bf16_reduction_math_sdp", False),
    **_pair("torch.backends.cuda", "cudnn_sdp_enabled", "enable_cudnn_sdp", True),
    **_pair("torch", "is_anomaly_enabled", "set_anomaly_enabled", False),
    **_pair("torch.backends.cuda", "flash_sdp_enabled", "enable_flash_sdp", True),
    **_pair("torch.backends.cuda", "mem_efficient_sdp_enabled", "enable_mem_efficient_sdp", True),
    **_pair("torch.backends.cuda", "math_sdp_enabled", "enable_math_sdp", True),
    **_pair("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy", "file_descriptor"),
    **_pair("monai.data.meta_obj", "get_track_meta", "set_track_meta", True),
    "torch.set_default_dtype": Switch(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torch.use_deterministic_algorithms": Switch(
        "torch",
        (False, False),
        lambda torch: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda torch, modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    ),
    "numpy.seterr": Switch(
        "numpy",
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy: numpy.geterr(),
        lambda numpy, modes: numpy.seterr(**modes),
    ),
    "sklearn.set_config": Switch(
        "sklearn",
        {"transform_output": "default", "enable_metadata_routing": False},
        lambda sklearn: {name: sklearn.get_config()[name] for name in ("transform_output", "enable_metadata_routing")},
        lambda sklearn, config: sklearn.set_config(**config),
    ),
    "multiprocessing.set_start_method": Switch(
        "multiprocessing", None, _start_method, lambda module, method: module.set_start_method(method, force=True)
    ),
}


def read_switches() -> dict[str, Any]:
    """Of the libraries that are loaded. None is imported for this."""
    values = {}
    for name, switch in SWITCHES.items():
        if switch.module in sys.modules:
            try:
                values[name] = switch.get(sys.modules[switch.module])
            except Exception:  # another release of the library has no such switch
                continue
    return values


def set_switches(values: dict[str, Any]) -> None:
    """Now for a library that is loaded, and for another as it loads."""

    def put(switch: Switch, value: Any, module: Any) -> None:
        if switch.get(module) != value:
            switch.put(module, value)

    for name, value in values.items():
        if value != SWITCHES[name].default or SWITCHES[name].module in sys.modules:
            when_imported(SWITCHES[name].module, functools.partial(put, SWITCHES[name], value))
