"""Short names for a run's configs and splits, since an id says nothing and all parameters would fill the line."""

from __future__ import annotations

from collections.abc import Sequence

from foldrunner.core.store.records import Config, SplitInfo


class Labels:
    """A config is named by the parameters that vary in the run, or by all if none of its own does."""

    def __init__(self, configs: Sequence[Config], splits: Sequence[SplitInfo]) -> None:
        first = configs[0].params if configs else {}
        names = {name for config in configs for name in config.params}

        def varies(name: str) -> bool:
            # By repr, as 1 equals True and 1.0. The ellipsis stands for a parameter that a config lacks.
            return any(repr(config.params.get(name, ...)) != repr(first.get(name, ...)) for config in configs)

        self._varying = set(filter(varies, names))
        self._repeated = any(split.repeat for split in splits)

    def config(self, config: Config) -> str:
        names = [name for name in config.params if name in self._varying] or config.params
        return " ".join(f"{name}={config.params[name]}" for name in names)

    def name(self, config: Config) -> str:
        """Never empty: a config without parameters is the task with its defaults."""
        return self.config(config) or ("selected" if config.id == "selected" else "default")

    def split(self, split: SplitInfo) -> str:
        if split.stage == "refit":
            return "refit"
        if split.is_of_refit:
            return f"refit inner {split.inner_fold}"
        name = f"{split.repeat}/{split.fold}" if self._repeated else str(split.fold)
        return name if split.inner_fold is None else f"{name} inner {split.inner_fold}"
