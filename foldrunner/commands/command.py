"""Makes any program a task: checks its command line, fills in its placeholders, and finds its source files.

Nothing of a command is pickled, so a change of its code can be seen only in the line and in the files that it names.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from json import dumps
from typing import Any

from foldrunner.core.options.checks import public
from foldrunner.core.store.records import PATTERNS_LABEL, Code, CodePart, Config
from foldrunner.core.system.project import is_project_file
from foldrunner.errors import ArgumentError, TaskError, suggest, suggest_file
from foldrunner.shipping import sources, syntax

BUILT_IN = ("fold", "repeat", "seed", "dir", "train", "val")
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
# Not every file that an argument names: it may as well be an output.
_SHELL_SUFFIXES = (".sh", ".bash", ".bat", ".cmd", ".ps1")
_SOURCE_SUFFIXES = (
    *(".py", *_SHELL_SUFFIXES, ".r", ".jl", ".m", ".lua", ".pl", ".js"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg"),
)


class Command:
    """A program to run once per trial, never through a shell.

    Args:
        argv: The program and its arguments. `{name}` stands for a parameter or for `fold`, `repeat`, `seed`,
            `dir`, `train` or `val` (files of cases). `{--name}` is that flag if the parameter is true.
            `{{` and `}}` are braces.
        metrics: A regular expression per metric. The number in its last match in the output is the value.

    Example:
        >>> Command(["python", "train.py", "--fold", "{fold}", "--lr", "{lr}"], metrics={"dice": r"Dice: ([0-9.]+)"})
    """

    @public
    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str] | float],
        *,
        metrics: Mapping[str, str | re.Pattern[str]] | None = None,
    ) -> None:
        if isinstance(argv, (str, bytes)) or not isinstance(argv, Sequence) or not argv:
            raise ArgumentError(f"Command takes a list of arguments, as in ['python', 'train.py'], not {argv!r}.")
        for argument in argv:
            if not isinstance(argument, (str, os.PathLike, int, float)) or "\0" in str(argument):
                raise ArgumentError(f"{argument!r} cannot be an argument of a command.")
        if not isinstance(metrics or {}, Mapping):
            raise ArgumentError("metrics must map names to patterns, as in {'dice': r'Dice: ([0-9.]+)'}.")
        self.argv = [os.fspath(part) if isinstance(part, os.PathLike) else str(part) for part in argv]
        self.metrics = {str(name): _checked_pattern(name, pattern) for name, pattern in (metrics or {}).items()}
        names = {name for argument in self.argv for name in _placeholders(argument)}
        self._flags = {_parameter_of(name) for name in names if name.startswith("--")}
        self._placeholders = set(map(_parameter_of, names))

    def __repr__(self) -> str:
        return f"Command({self.argv!r}, metrics={self.metrics!r})"


def _checked_pattern(name: str, pattern: str | re.Pattern[str]) -> str:
    """Returns the text of a pattern that compiles and has exactly one group."""
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ArgumentError(f"The pattern for {name!r} is not a regular expression: {error}.") from None
    if compiled.groups != 1:
        raise ArgumentError(
            f"The pattern for {name!r} needs exactly one group, around the number, as in 'Dice: ([0-9.]+)'. "
            "Write other groups as (?:...)."
        )
    # Only the pattern's text is stored, so the flags of a compiled one move into it.
    flags = "".join(letter for letter in "isx" if compiled.flags & getattr(re, letter.upper()))
    return f"(?{flags}){compiled.pattern}" if flags and not isinstance(pattern, str) else compiled.pattern


def _placeholders(argument: str) -> list[str]:
    matches = list(_BRACES.finditer(argument))
    if any(match[0] in "{}" for match in matches):
        raise ArgumentError(
            f"The argument {argument!r} has a brace that is no placeholder. Write {{{{ or }}}} for one."
        )
    return [match[1] for match in matches if match[1] is not None]


def _parameter_of(placeholder: str) -> str:
    """Returns the name of the value that a placeholder needs: `{--use-amp}` needs `use_amp`, as argparse calls it."""
    return placeholder[2:].replace("-", "_") if placeholder.startswith("--") else placeholder


def uses_case_files(command: Command) -> bool:
    return bool(command._placeholders & {"train", "val"})


def substitute(argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Fills in the placeholders of each argument. Lists and mappings are written as JSON."""

    def text(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        value = values[_parameter_of(match[1])]
        if match[1].startswith("--"):
            return match[1] if value else ""
        return dumps(value, separators=(",", ":")) if isinstance(value, (list, tuple, dict)) else str(value)

    filled = [(argument, _BRACES.sub(text, argument)) for argument in argv]
    return [word for argument, word in filled if word or not argument.startswith("{--")]  # a flag that is off


def check(command: Command, configs: Sequence[Config], *, has_data: bool) -> None:
    """Refuses a command with an unknown placeholder, or whose program or script is missing."""
    for config in configs:
        for name in config.params:
            if name in BUILT_IN:
                raise ArgumentError(f"The parameter {name!r} has the name of a built-in placeholder. Rename it.")
        known = [*config.params, *BUILT_IN]
        unknown = command._placeholders.difference(known)
        if unknown:
            name = min(unknown)
            raise ArgumentError(
                f"The command has the placeholder {{{name}}}, but no parameter has that name. "
                f"{suggest(name, known)} For a plain brace, write it twice."
            )
        for name in sorted(command._flags):
            if config.params.get(name) not in (True, False):
                raise ArgumentError(f"The flag of {name!r} is on or off, so it cannot be {config.params.get(name)!r}.")
    if uses_case_files(command) and not has_data:
        raise ArgumentError("{train} and {val} are files of cases, so the run needs data.")
    program = command.argv[0]
    if not _placeholders(program) and not shutil.which(program):
        if os.path.isfile(program):
            raise TaskError(f"{program!r} is not executable. Put its interpreter before it, as in: python {program}")
        raise TaskError(f"The program {program!r} was not found. Give each argument as its own item, program first.")
    script = command.argv[1] if len(command.argv) > 1 else ""
    is_script = script.endswith((".py", ".sh")) and script[0] != "-" and not _placeholders(script)
    is_interpreter = re.match(r"python|(ba|z)?sh$|torchrun", os.path.basename(program))
    if is_interpreter and is_script and not os.path.exists(script):
        raise TaskError(f"There is no script {script!r} in {os.getcwd()}. {suggest_file(script)}")


def code_of(command: Command, configs: Sequence[Config]) -> Code:
    # The same script under another path to Python, as on another machine, is the same code.
    line = [re.sub(r"^.*[\\/](?=python[\d.]*(\.exe)?$)", "", command.argv[0]), *command.argv[1:]]
    code = {
        "command line": CodePart(syntax.short_hash(*line)),
        PATTERNS_LABEL: CodePart(syntax.short_hash(dumps(command.metrics, sort_keys=True))),
    }
    files = _files_of(command, configs, is_python=line[0] != command.argv[0])
    import_path = [os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    for file in sorted(files):
        label, path = f"file {file}", os.path.abspath(file)
        code[label] = sources.file_part(label, path)
        if file.endswith(".py"):
            finder = sources.ModuleFinder([os.path.dirname(path), *import_path])
            code |= finder.project_code(sources.imports_of(label, path))
    for option, module in zip(command.argv, command.argv[1:], strict=False):
        if option == "-m":
            code |= _code_of_main_module(module, sources.ModuleFinder(import_path))
    return code


def _files_of(command: Command, configs: Sequence[Config], is_python: bool) -> set[str]:
    """Finds the project's source files that the command line names, and those that its shell scripts name."""
    # With * for the fold, an argument such as fold{fold}.yaml finds the file of every fold.
    built_in = {name: "*" if name in ("fold", "repeat") else "" for name in BUILT_IN}
    arguments = {word for config in configs for word in substitute(command.argv, {**built_in, **config.params})}
    files = _source_files(arguments)
    program = shutil.which(command.argv[0]) or ""  # on Windows, `train` may be this folder's train.bat
    is_on_path = os.path.isabs(program) and not os.path.dirname(command.argv[0])
    if is_project_file(program) and not is_on_path and not is_python:
        files.add(program)
    scripts = [file for file in files if file.lower().endswith(_SHELL_SUFFIXES) or "." not in os.path.basename(file)]
    return files | _source_files(line for file in scripts for line in _lines_of_script(file))


def _source_files(texts: Iterable[str]) -> set[str]:
    """Finds the source files that texts name, also inside one, as in --config=a.yaml or bash -c "python train.py"."""
    words = {word for text in texts for word in (text, *re.split(r"""[\s=;&|"']+""", text))}
    files: set[str] = set()
    for word in words:
        if word.lower().endswith(_SOURCE_SUFFIXES):
            matches = glob.glob(word) if "*" in word else [word]
            files.update(filter(is_project_file, matches))
    return files


def _lines_of_script(file: str) -> list[str]:
    with open(file, encoding="utf-8", errors="replace") as text:
        return [line for line in text.read(2**20).splitlines() if not line.lstrip().startswith("#")]


def _code_of_main_module(module: str, finder: sources.ModuleFinder) -> Code:
    name = f"{module}.__main__" if finder.find(f"{module}.__main__") else module
    spec = finder.find(name)
    if not spec or not spec.origin or not is_project_file(spec.origin):
        return {}
    label = f"main module {module}"
    imports = sources.imports_of(label, spec.origin, name.rpartition(".")[0])
    return {label: sources.file_part(label, spec.origin), **finder.project_code([name, *imports])}
