"""Joins the networks that a config trained on its splits into one, with MONAI's ensemble transforms."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from monai.networks.utils import one_hot
from monai.transforms.post.array import MeanEnsemble, VoteEnsemble

from foldrunner.core.options.checks import choice, public
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.states import TrialState
from foldrunner.core.trial.set_trial import Member, read_members
from foldrunner.core.trial.trial import Trial
from foldrunner.errors import ArgumentError, FoldrunnerError, listing, suggest
from foldrunner.results.choices import Best
from foldrunner.results.run import Run
from foldrunner.results.view import RunView

Method = Literal["mean", "vote"]
Activation = Literal["softmax", "sigmoid", "none"]


class FoldEnsemble(torch.nn.Module):
    """Gives the mean of its members' probabilities, or their majority as zeros and ones, in a member's shape.

    Example:
        >>> labels = FoldEnsemble([first, second, third], "vote")(images).argmax(dim=1)
    """

    @public
    def __init__(
        self, members: Sequence[torch.nn.Module], method: Method = "mean", activation: Activation | None = None
    ) -> None:
        super().__init__()
        self.members = torch.nn.ModuleList(members)
        self.method = choice(method, "method", ("mean", "vote"))
        self.activation = activation and choice(activation, "activation", ("softmax", "sigmoid", "none"))
        if (method, activation) == ("vote", "none"):
            raise ArgumentError("A vote needs classes. Use activation='softmax' or 'sigmoid', or method='mean'.")

    def forward(self, *inputs: Any, **named: Any) -> torch.Tensor:
        outputs = torch.stack([member(*inputs, **named) for member in self.members])  # member, batch, channel, ...
        channels = outputs.shape[2] if outputs.ndim > 2 else 1
        activation = self.activation or ("softmax" if channels > 1 else "sigmoid")
        if self.method == "mean":
            if activation != "none":
                outputs = outputs.softmax(dim=2) if activation == "softmax" else outputs.sigmoid()
            return torch.as_tensor(MeanEnsemble()(outputs))
        if activation == "sigmoid":
            return torch.as_tensor(VoteEnsemble()((outputs > 0).float()))
        # VoteEnsemble takes the channel to follow the members, so it gets one case at a time.
        vote, cases = VoteEnsemble(num_classes=channels), outputs.argmax(dim=2, keepdim=True).unbind(dim=1)
        return one_hot(torch.stack([torch.as_tensor(vote(case)) for case in cases]), channels)


@public
def load_ensemble(
    run: Run | Trial | str | os.PathLike[str],
    build: Callable[[dict[str, Any]], torch.nn.Module],
    *,
    config: Best | str | None = None,
    method: Method = "mean",
    activation: Activation | None = None,
    file: str = "model.pt",
    key: str | None = None,
) -> FoldEnsemble:
    """Join one network from each of a config's trials, on the CPU and in evaluation mode.

    Score it on test cases only: every case of the run was in the training of most members.

    Args:
        run: A run or its folder. Under `Run.test`, the `Trial`, which knows its config.
        build: Makes a new, untrained network from a trial's parameters.
        config: What `Run.best` gives, or a config's id. Not needed if the run has one config.
        method: `"mean"` of the probabilities, or a majority `"vote"`.
        activation: What turns the logits into probabilities. Default: `"sigmoid"` for one channel, else `"softmax"`.
            Give `"sigmoid"` for classes that overlap, and `"none"` for regression.
        file: The state dict in each `trial.dir`: a name, or a pattern that matches one file.
        key: Where the state dict is, if the file holds several things.

    Example:
        >>> ensemble = load_ensemble(run, build_network, config=run.best("dice", mode="max")).to(images.device)
        >>> probabilities = sliding_window_inference(images, (96, 96, 96), 4, ensemble)
    """
    ensemble = FoldEnsemble([], method, activation)
    for trained in _members_of(run, config):
        network = build(trained.params)
        if any(network is member for member in ensemble.members):
            raise ArgumentError("build gave the same network twice. It must make a new one at each call.")
        # weights_only: loading a colleague's weights executes nothing.
        saved = torch.load(_weights_file(Path(trained.dir), file), map_location="cpu", weights_only=True)
        if key is not None and not (isinstance(saved, Mapping) and key in saved):
            known = saved if isinstance(saved, Mapping) else ()
            raise ArgumentError(f"{file} of {trained.id} has no key {key!r}. {suggest(key, known)}")
        network.load_state_dict(saved if key is None else saved[key])
        ensemble.members.append(network)
    return ensemble.eval()


def _members_of(run: Run | Trial | str | os.PathLike[str], config: Best | str | None) -> list[Member]:
    if isinstance(run, Trial):
        if run.stage != "test" or config is not None:
            raise ArgumentError("load_ensemble takes a Trial only under run.test(), and then without config.")
        return read_members(run._folder.trial).trained
    view = RunView(RunFolder(run.dir if isinstance(run, Run) else run))
    return [Member.of(state) for state in _trials_of(view, config)]


def _trials_of(view: RunView, config: Best | str | None) -> list[TrialState]:
    ids = list(view.by_config)
    if config is None and len(ids) > 1:
        raise ArgumentError(f"The run has {len(ids):,} configs. Choose one, as in config=run.best('dice', mode='max').")
    chosen = config.config if isinstance(config, Best) else config or ids[0]
    if chosen not in ids:
        raise ArgumentError(f"The run has no config {chosen!r}. {suggest(chosen, ids)}")
    states = view.by_config[chosen]
    missing = [f"{state.trial.id} ({state.status})" for state in states if state.status != "done"]
    if missing:
        raise FoldrunnerError(f"An ensemble needs all of a config's trials. Resume the run for {listing(missing)}.")
    return states


def _weights_file(folder: Path, pattern: str) -> Path:
    if os.path.isabs(pattern):
        raise ArgumentError(f"file={pattern!r} must be a name inside trial.dir, as each trial has its own.")
    found = [folder / pattern] if (folder / pattern).exists() else sorted(folder.glob(pattern))
    if len(found) != 1:
        raise FoldrunnerError(
            f"{pattern!r} must match one file in {folder}, and matches {len(found)}. "
            "Save the weights in the task: torch.save(network.state_dict(), trial.dir / 'model.pt')."
        )
    return found[0]
