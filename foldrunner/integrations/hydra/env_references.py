"""The environment variables that a config reads. Their values may be secrets, and so are never stored."""

from __future__ import annotations

import os
import re

from omegaconf import DictConfig, OmegaConf

from foldrunner.shipping.digest import SHORTEST_SECRET, secrets_in_environment

_READING = re.compile(r"""oc\.env:[\s'"\\]*(?:\$\{([\w.]+)\}|([\w.-]+))""")


def variables_read(part: object, config: DictConfig) -> set[str]:
    """By `part` of the config, in plain containers. A name may itself come from a key, as in `${oc.env:${name}}`."""
    return {
        name or str(OmegaConf.select(config, key, throw_on_resolution_failure=False))
        for key, name in _READING.findall(repr(part))
    }


def hidden_variables(config: DictConfig) -> list[str]:
    """Those whose values are cut out of whatever a job returns or raises."""
    read = variables_read(OmegaConf.to_container(config), config)
    long_enough = {name for name in read if len(os.environ.get(name, "")) >= SHORTEST_SECRET}
    return sorted({*long_enough, *secrets_in_environment().values()})


def copy_by_reference(config: DictConfig) -> None:
    """Hydra fills in the values for `env_copy` as it composes. A trial inherits the environment and needs no copy."""
    for name in config.hydra.job.env_copy:
        config.hydra.job.env_set[name] = f"${{oc.env:{name}}}"
