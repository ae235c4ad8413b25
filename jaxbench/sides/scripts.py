"""Recognizes a script from its source, and translates IPython's syntax to Python."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from textwrap import dedent

from jaxbench.define.pytest_targets import is_pytest_target
from jaxbench.errors import UsageError

SCRIPT_SUFFIXES = (".py", ".ipy", ".ipynb")
_IPYTHON_LINE = re.compile(r"^\s*(?:\w+\s*=\s*)?(?:%%?[a-z]|![a-z]|In \[\d*\]:|>>> |```)", re.M)
_PROMPT = re.compile(r"(?:In \[\d*\]:|\s*\.{3,}:|>>>|\.\.\.)(?: |$)")
# Code fences, and what `%timeit` and `%time` print, which people paste together with the code.
_NON_CODE = re.compile(
    r"\s*(?:>>> )?(?:```|[\d.]+ \w+ (?:±|\+-) .* per loop|\d+ loops?, best of"
    r"|(?:CPU times|Wall time): |The slowest run took)"
)
# The cell magics that only change how their body's output is shown.
_TRANSPARENT_MAGIC = re.compile(r"\A\s*%%(capture|prun)\b.*")
_SHELL_IMPORT = re.compile(r"^from IPython import get_ipython$", re.M)  # the worker has its own
_TIMING_CELL = re.compile(r"%%(timeit|time)\b(.*)\n")


@dataclass(frozen=True)
class ScriptSource:
    source: str = ""  # empty if the file is plain Python
    cell_lines: list[int] = field(default_factory=list)  # where each notebook cell starts


def read_script(file: Path) -> ScriptSource | None:
    """Return the source of the script `file`, or None if it is a bench file or a pytest suite.

    A bench file imports jaxbench or google_benchmark, and refers to `register` or its `main`.
    """
    if file.suffix.lower() == ".ipynb":
        return _translate_notebook(file)
    try:
        text = decode_source(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # a directory, or an error that the worker reports
        return None
    with suppress(SyntaxError, ValueError):
        if _has_registration(ast.parse(text)) or is_pytest_target(file):
            return None
        return ScriptSource(_SHELL_IMPORT.sub("", text) if "get_ipython()." in text else "")
    return ScriptSource(_translate_session(text)) if _IPYTHON_LINE.search(text) else None


def _has_registration(module: ast.Module) -> bool:
    packages, names = set(), set()
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            packages |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            packages.add((node.module or "").partition(".")[0])
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
    return bool(packages & {"jaxbench", "google_benchmark"} and names & {"register", "main", "*"})


def _translate_notebook(file: Path) -> ScriptSource:
    try:
        cells = json.loads(file.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{file} is not a notebook of format 4: {error!r}") from None
    source, cell_lines = "", []
    for text in texts:
        cell_lines.append(source.count("\n") + 1)
        source += _translate_cell(text)
    return ScriptSource(source or "\n", cell_lines)


def _translate_session(text: str) -> str:
    """Translate pasted IPython input, without its prompts and outputs, and keep its line numbers.

    Without prompts, a cell magic extends to the next blank line that unindented code follows.
    """
    lines = text.replace("\N{NO-BREAK SPACE}", " ").split("\n")
    lines = dedent("\n".join("" if _NON_CODE.match(line) else line for line in lines)).split("\n")
    cells = [""]
    has_prompts = any(line.startswith(("In [", ">>>")) and _PROMPT.match(line) for line in lines)
    for line in lines:
        if has_prompts:
            prompt = _PROMPT.match(line)
            starts_cell, line = line.startswith("In ["), line[prompt.end() :] if prompt else ""
        else:
            ends_magic = (
                cells[-1].startswith("%%") and cells[-1].endswith("\n\n") and line[:1].strip()
            )
            starts_cell = line.startswith("%%") or bool(ends_magic)
        if starts_cell:
            cells.append("")
        cells[-1] += line + "\n"
    return "".join(map(_translate_cell, filter(None, cells)))


def _translate_cell(text: str) -> str:
    """Return `text` as Python, with as many lines."""
    from IPython.core.inputtransformer2 import TransformerManager

    text = _SHELL_IMPORT.sub("", _TRANSPARENT_MAGIC.sub("", text.removesuffix("\n"))) + "\n"
    text = re.sub(r"^(?=(pip|conda) install )", "%", text, flags=re.M)
    # A cell magic may follow comments, as in Colab.
    header = re.match(r"(?:[ \t]*(?:#.*)?\n)*", text)[0]  # type: ignore[index]
    body = text[len(header) :]
    if magic := _TIMING_CELL.match(body):  # its body may use magics too
        arguments = magic[1], magic[2].strip(), _translate_cell(body[magic.end() :])
        body = f"get_ipython().run_cell_magic{arguments!r}\n"
    source = header + (body and TransformerManager().transform_cell(body))
    return source + "\n" * (text.count("\n") - source.count("\n"))
