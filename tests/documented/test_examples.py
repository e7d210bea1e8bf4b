"""Runs every example of the README, the docs and the docstrings, each in a folder of its own."""

import ast
import doctest
import inspect
import re
import textwrap
from pathlib import Path

import cast
import pytest
from promises.surface import callables

import foldrunner
from foldrunner import load_run

pytestmark = [pytest.mark.documented, pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")]

ROOT = Path(__file__).parents[2]
_SET_UP = re.compile(r"^(make|pip|exports=|tests/)", re.MULTILINE)  # `.ci/run` does these itself
_TESTED_APART = ("tutorial.md", "nnunet.md")
_HAS_A_RUN = re.compile(r"run_folds\(|load_run\(|hydra\.main|hydra/launcher=|foldrunner (run|demo)\b")
_OF_A_PROTOCOL = ("split", "get_n_splits", "forward")
_CALL = """
if __name__ == "__main__":
    run_folds(train, "cases.csv", cv=2, groups="patient", params={"lr": 1e-3})
"""
_FINISHED_RUN = """
    import study
    from foldrunner import run_folds

    def train(trial):
        if {weights}:
            import torch
            torch.save(torch.nn.Conv3d(1, 2, 1).state_dict(), trial.dir / "model.pt")
        return study.train(trial)

    if __name__ == "__main__":
        run_folds(train, "cases.csv", cv=2, groups="patient", params={{"lr": [1e-3, 1e-4]}}, out="runs/spleen")
        if {baseline}:
            run_folds(train, "cases.csv", cv=2, groups="patient", out="runs/baseline")
    """


def blocks(*languages):
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            assert block[1] in ("python", "sh", "console", "text"), f"{page.name} has a block that nothing would run"
            if block[1] in languages and page.name not in _TESTED_APART and not _SET_UP.search(block[2]):
                yield pytest.param(block[2], id=f"{page.name}:{text.count(chr(10), 0, block.start()) + 1}")


def docstring_examples():
    """From the source, since importing MONAI for them would slow the start of every test run."""
    package = Path(foldrunner.__file__).parent
    for file in sorted(file for file in package.rglob("*.py") if ">>>" in file.read_text()):
        for node in ast.walk(ast.parse(file.read_text())):
            docstring = isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node)
            if examples := doctest.DocTestParser().get_examples(docstring or ""):
                checked = (
                    f"assert repr({one.source.strip()}) == {one.want.strip()!r}\n" if one.want else one.source
                    for one in examples
                )
                yield pytest.param("".join(checked), id=getattr(node, "name", file.stem))


def free_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    bound = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.alias))}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return sorted({node.id for node in names} - bound)


def with_cast(source):
    parts = {}

    def bring_in(text):
        for name in free_names(text):
            if name in cast.NAMES and name not in parts:
                bring_in(cast.NAMES[name])
                parts[name] = cast.NAMES[name]

    bring_in(source)
    return "\n".join([*parts.values(), source])


def as_script(example):
    if "hydra.main" in example:
        return with_cast(example + '\nif __name__ == "__main__":\n    main()\n')
    if {"trial", "current_trial"} & set(free_names(example)):
        example = f"def train(trial):\n{textwrap.indent(example, '    ')}\n    return len(trial.val)\n"
    lacks_a_call = "def train" in example and "run_folds" not in example and "isolated" not in example
    return with_cast(example + _CALL * lacks_a_call)


def assert_every_run_is_done(source):
    plans = list(Path().rglob("foldrunner.json"))
    assert plans or not _HAS_A_RUN.search(source), "the example left no run"
    for plan in plans:
        run = load_run(plan.parent).wait()
        assert run.ok, run.trials()["error"].tolist()
        if "sets" in plan.parts or "isolated" in source:  # these have predictions or values, and no metrics
            continue
        means = run.summary()["mean"]
        is_command_without_patterns = " -- " in source and "--metric" not in source
        assert means.notna().all() and (is_command_without_patterns or not means.empty)


def test_an_example_that_should_leave_a_run_and_does_not_is_caught():
    with pytest.raises(AssertionError, match="no run"):
        assert_every_run_is_done("if False:\n    run_folds(train)")


@pytest.mark.parametrize("example", [*blocks("python"), *docstring_examples()])
def test_python(example, readers_folder, request, monkeypatch):
    if "Slurm(" in example:
        request.getfixturevalue("cluster")
    if "debug=True" in example:  # its run goes to a temporary folder
        monkeypatch.setenv("TMPDIR", str(readers_folder.path))
    script = as_script(example)
    if "load_run(" in script:
        first = _FINISHED_RUN.format(weights="ensemble" in script, baseline="runs/baseline" in script)
        readers_folder.python(readers_folder.write("first.py", first))
    sweep = ["-m", "lr=1e-3", "epochs=2", "cross_validation.folds=2", "data=own", "data.list=cases.csv"]
    readers_folder.python(readers_folder.write("example.py", script), *sweep * ("hydra.main" in script))
    assert_every_run_is_done(script)


@pytest.mark.parametrize("example", list(blocks("sh")))
def test_shell(example, readers_folder, request):
    if re.search("slurm|=cluster", example):
        request.getfixturevalue("cluster")
    if "--gpus 2" in example:
        machine = request.getfixturevalue("gpus")
        machine.add(), machine.add()
    readers_folder.start("bash", "-ec", example).finish()
    assert_every_run_is_done(example)


@pytest.mark.parametrize("example", list(blocks("console")))
def test_shown_output(example, readers_folder):
    command, _, shown = example.removeprefix("$ ").partition("\n")
    assert readers_folder.start("bash", "-ec", command).finish().out.split() == shown.split()


def test_public_functions_have_a_docstring_with_an_example():
    lacking = [
        name
        for name, value in callables()
        if ">>>" not in (inspect.getdoc(value) or "")
        and not name.endswith(_OF_A_PROTOCOL)
        and not (inspect.isclass(value) and issubclass(value, Exception))
    ]
    assert lacking == []


def test_links_lead_to_files_and_headings():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())]
    assert len(links) > 30
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, link)
