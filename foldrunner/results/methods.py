"""Writes the paragraph on methods for a paper. Each sentence states what the run folder holds, or is left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from foldrunner.core.options.units import plural
from foldrunner.core.store.case_table import CaseTable, read_case_table
from foldrunner.core.store.records import FAILED
from foldrunner.core.store.usage_files import InputStore
from foldrunner.errors import listing
from foldrunner.results.external_sets import external_sets
from foldrunner.results.out_of_fold import named_columns
from foldrunner.results.pooled_table import Scores
from foldrunner.results.view import RunView

_MOST_NAMED = 8  # configs
_LIBRARIES = {"python": "Python", "torch": "PyTorch", "monai": "MONAI", "numpy": "NumPy"}


def methods_paragraph(
    view: RunView, names: Mapping[str, str], call: Callable[[str], str], scores: Scores | None
) -> str:
    """Writes the paragraph. `names` names configs and `call` metrics. With `scores`, it tells how those were made."""
    table = read_case_table(view.folder)
    sentences = [
        _opening(view, names, table),
        *_splits(view, table),
        *_selection(view, names),
        *_outcomes(view),
        *_test_cases(view, names),
        *_statistics(view, names, call, table, scores),
        _versions(view),
    ]
    return " ".join(sentences)


def _cases(view: RunView, count: int, table: CaseTable) -> str:
    if table.groups is None:
        return plural(count, "case")
    column = named_columns(view, table).get("groups")
    return f"{plural(count, 'case')} in {plural(len(set(table.groups)), 'group')}" + (f" by {column}" if column else "")


def _opening(view: RunView, names: Mapping[str, str], table: CaseTable) -> str:
    configs = [config.id for config in view.manifest.configs if config.requested]
    what = plural(len(configs), "configuration")
    if 1 < len(configs) <= _MOST_NAMED:
        what += f" ({'; '.join(names[config] for config in configs)})"
    if view.manifest.data:
        what += f" on {_cases(view, view.manifest.data.count, table)}"
    folds = len({split.fold for split in view.manifest.splits})
    how = f"on {plural(folds, 'fold')}" if folds > 1 else "on a single split"
    if folds > 1 and _validates_each_case_once(view):
        how = f"with {'nested ' if view.is_nested else ''}{folds}-fold cross-validation"
    return f"We evaluated {what} {how}."


def _validates_each_case_once(view: RunView) -> bool:
    """Tells k-fold splits from others by their sizes: the validation sets add up to all that a split has."""
    first = [split for split in view.manifest.splits if split.repeat == view.manifest.splits[0].repeat]
    totals = {(split.train_size or 0) + (split.val_size or 0) for split in first}
    return totals == {sum(split.val_size or 0 for split in first)}


def _splits(view: RunView, table: CaseTable) -> Iterator[str]:
    manifest = view.manifest
    source, columns = manifest.audit.get("source"), named_columns(view, table)
    if source in ("cv", "--cv"):  # the option that held them
        yield "The splits were given as lists of cases."
    elif source:
        is_stratified = "stratify" in columns and "Stratified" in source
        yield f"The splits came from {source}" + (f", stratified by {columns['stratify']}." if is_stratified else ".")
    if manifest.audit.get("leaks"):
        yield "The splits leak between training and validation, which was allowed and inflates the scores."
    elif table.groups is not None:
        yield "No group was in both the training and the validation cases of a split."
    repeats = len({split.repeat for split in manifest.splits})
    if repeats > 1:
        digests = {split.digest for split in manifest.splits}
        if None in digests:  # a run without data
            how = ""
        elif len(digests) * repeats == len(manifest.splits):
            how = " on the same splits"
        else:
            how = " on new splits"
        yield f"The procedure was run {repeats} times{how}."
    yield f"Each split and repeat had a seed of its own, derived from {manifest.seed} and shared by all configurations."


def _selection(view: RunView, names: Mapping[str, str]) -> Iterator[str]:
    selection = view.selection
    if selection.search:
        sampler = "Optuna's TPE sampler" if selection.is_tpe else "random search"
        yield f"The configurations were proposed by {sampler}."
    goal = f"the {'highest' if selection.mode == 'max' else 'lowest'} mean {selection.objective}"
    if view.is_nested:
        folds = len({split.inner_fold for split in selection.inner})
        yield f"Each outer split chose the configuration with {goal} on {folds} inner splits of its training cases."
    elif selection.objective and len(view.competing()) > 1:
        yield f"Configurations were ranked by {goal} on the same splits, so the best one's score is optimistic."
    earlier = sum(not config.requested for config in view.manifest.configs)
    if earlier:
        yield f"Earlier calls had tried {plural(earlier, 'other configuration')}."


def _outcomes(view: RunView) -> Iterator[str]:
    counts = Counter("failed" if state.status in FAILED else state.status for state in view.states)
    done, pruned, failed = counts.pop("done", 0), counts.pop("pruned", 0), counts.pop("failed", 0)
    others = {"were pruned": pruned, "failed": failed, "did not finish": counts.total()}
    told = "".join(f", {count:,} {what}" for what, count in others.items() if count)
    trainings = plural(len(view.states), "training")
    yield f"Of {trainings}, {done:,} completed{told}." if told else f"All {trainings} completed."
    changed = [state for state in view.states if state.status == "done" and state.result.overrides]
    if changed:
        parameters = listing(sorted({name for state in changed for name in state.result.overrides}))
        yield f"After running out of memory, {len(changed):,} of them used other values of {parameters}."
    if view.mixed:
        yield (
            f"For {plural(len(view.mixed), 'configuration')}, some or all trainings used other code, inputs or "
            "parameters than the final version of the study."
        )


def _test_cases(view: RunView, names: Mapping[str, str]) -> Iterator[str]:
    refit = view.refit
    if refit and refit.status == "done":
        split = refit.trial.split
        scored = f", and scored on {plural(split.val_size, 'held-out test case')}" if split.val_size else ""
        cases = plural(split.train_size or 0, "case")
        yield f"The final model ({names[refit.trial.config.id]}) was trained on {cases}{scored}."
    for per, how in (("trial", "the mean prediction of"), ("config", "an ensemble of")):
        described, members = [], set()
        for one in external_sets(view):
            sizes = {each.members for each in one.ensembles(0) if not each.absent} if one.per == per else set()
            if sizes:
                leak = ", which overlaps with the training data" if one.audit.get("leaks") else ""
                described.append(f"{one.name} ({_cases(view, one.count, one.table)}{leak})")
                members |= sizes
        if described:
            models = f"{' or '.join(map(str, sorted(members)))} trained models"
            yield f"External testing used {how} each configuration's {models}, on {' and '.join(described)}."


def _statistics(
    view: RunView, names: Mapping[str, str], call: Callable[[str], str], table: CaseTable, scores: Scores | None
) -> Iterator[str]:
    if scores is None and len(view.splits) > 1:
        metrics = f" of {listing(map(call, view.metric_names))}" if view.metric_names else ""
        yield f"Means{metrics} over splits have 95% t intervals with Nadeau and Bengio's correction."
        digests = [split.digest for split in view.splits.values() if split.digest]
        if len(set(digests)) < len(digests):
            yield "Scores of identical splits were averaged first."
    if scores or any(state.folder.predictions_file.exists() for states in view.done.values() for state in states):
        unit = "cases" if table.groups is None else "groups"
        metric = f" ({call(scores.metric)})" if scores and call(scores.metric) != "score" else ""
        draws = f" ({scores.draws:,} draws)" if scores and scores.draws else ""
        yield (
            f"Pooled scores{metric} were computed on all out-of-fold predictions of a repeat and averaged over "
            f"repeats, with 95% intervals from an expanded percentile bootstrap of {unit}{draws} that holds the "
            "trained models fixed."
        )
    if scores and scores.is_compared:
        yield (
            f"Differences from {names.get(scores.baseline or '', 'the baseline')} came from the same draws for both "
            f"configurations, and their two-sided p-values were adjusted by Holm's method."
        )


def _versions(view: RunView) -> str:
    facts = dict(view.manifest.provenance)
    commit = facts.pop("commit", None)
    store = InputStore(view.folder)
    loaded = [store.read(state.result.inputs).versions for state in view.results if state.status == "done"]
    if loaded and all(loaded):  # else, as with a command, it is not known what the trials loaded
        facts = {name: version for name, version in facts.items() if any(name in one for one in loaded)}
    versions = [f"{_LIBRARIES.get(name, name)} {version}" for name, version in facts.items()]
    installed = f", with {', '.join(versions)} installed" if versions else ""
    return f"The run used foldrunner {view.manifest.version}{installed}" + (f", at commit {commit}." if commit else ".")
