"""The caller's environment variables and arguments: which count as inputs, and which a later trial must be given."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import fields

from foldrunner.core.options.declaring import declared_in
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.system.processes import variables_at_start
from foldrunner.core.system.project import is_project_file
from foldrunner.shipping.digest import is_secret_name
from foldrunner.shipping.syntax import short_hash

VARIABLE = "variable "
ARGUMENTS = "the script's arguments"
# What may change between calls. A script often takes these as arguments, and keeps them with its other settings.
RUN_OPTIONS = {option.name for group in (Options, Policy) for option in fields(group)} | {"out", "executor"}
_SWITCHES = {name for name, declared in declared_in(Options, Policy).items() if declared.typed is bool}

# A scheduler, a terminal or a shell sets these, or they say where things are on one machine.
_OF_THE_PLACE = re.compile(
    r"(SLURM|SBATCH|SRUN|SUBMITIT|PBS|LSB|SGE|PMIX?|OMPI|TORCHELASTIC|PET|MASTER|NCCL|NVIDIA|FOLDRUNNER|SSH|XDG|LC"
    r"|TMUX|VSCODE|JPY|CONDA|LD|DYLD|KMP|OMP|DBUS|PYTEST|TERM|__?)(_.*)?"
    r"|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|.*_(THREADS|VISIBLE_DEVICES)|CUDA_MODULE_LOADING|TORCHINDUCTOR_CACHE_DIR"
    r"|PATH|PYTHONPATH|HOME|USER|LOGNAME|HOST(NAME)?|(OLD)?PWD|SHELL|SHLVL|TMP(DIR)?|TEMP|LANG|DISPLAY|COLUMNS|LINES"
    r"|COLORTERM|(NO|FORCE)_COLOR|CLICOLOR.*|STY|WINDOW(ID)?|VIRTUAL_ENV|JOB_ID|MPLBACKEND|(GIT_)?PAGER|QT_.*"
)
# A new one of these changes no number. A name such as MODEL_KEY or MASK_TOKEN may well be a setting.
_CREDENTIAL = re.compile(
    r"SECRET|PASSW|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY|(API|ACCESS|AUTH|HF|HUB)_?TOKEN", re.IGNORECASE
)
_HAS_PASSWORD = re.compile(r"://[^/\s]*@")
_DIGEST_LENGTH = 6  # enough to notice another value, and too short to find a secret by


def is_of_the_place(variable: str) -> bool:
    return bool(_OF_THE_PLACE.fullmatch(variable))


def variable_digests(given: dict[str, str], root: str) -> dict[str, str]:
    """Of the variables that trials will have, by label."""
    return {
        VARIABLE + name: short_hash(name, value.replace(root, "{project}"))[:_DIGEST_LENGTH]
        for name, value in (os.environ | given).items()
        if not (is_of_the_place(name) or _CREDENTIAL.search(name))
    }


def variables_set_by_the_program() -> tuple[dict[str, str], list[str]]:
    """Those that may be stored, and the names of the secrets.

    There are none under an installed program such as pytest, which sets them for reasons of its own.
    """
    file = getattr(sys.modules["__main__"], "__file__", None)
    at_start = variables_at_start()
    if at_start is None or (file and not is_project_file(file)):
        return {}, []
    own = {
        name: value for name, value in os.environ.items() if value != at_start.get(name) and not is_of_the_place(name)
    }
    secrets = [name for name, value in own.items() if is_secret_name(name) or _HAS_PASSWORD.search(value)]
    return {name: value for name, value in own.items() if name not in secrets}, secrets


def arguments_digest(argv: Sequence[str], root: str) -> str:
    """Without the flags that are named after options of the run, such as --n-jobs 2."""
    counted, is_skipping = [], False
    for word in argv[1:]:
        if word.startswith("--"):
            name, equals, _ = word[2:].partition("=")
            name, is_skipping = name.replace("-", "_"), False
            if name in RUN_OPTIONS:
                is_skipping = not equals and name not in _SWITCHES
                continue
        elif is_skipping:
            is_skipping = False
            continue
        counted.append(word.replace(root, "{project}"))
    return short_hash(*counted)
