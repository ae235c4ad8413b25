"""Parses the values of `--before` and `--after`. Each value is a KIND:VALUE string, or spec."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxbench.errors import UsageError, suggest_choice
from jaxbench.redaction import redact_arguments

SPEC_KINDS = ("git", "saved", "python", "pip", "env", "file", "axis")


@dataclass(frozen=True)
class Side:
    """One side of a comparison. Fields named in SPEC_KINDS hold the values of its specs."""

    label: str = "working tree"
    git: str | None = None
    saved: str | None = None
    python: str | None = None
    file: str | None = None
    pip: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)  # environment variables to remove
    # Whether this is a `saved:` side with no python:, pip: or env: spec to override the saved run.
    is_as_saved: bool = False
    axis: dict[str, str] = field(default_factory=dict)


def parse_side(specs: Sequence[str]) -> Side:
    """Return the side that the KIND:VALUE strings in `specs` describe.

    If `specs` is empty, the side is the working tree.
    """
    side = Side(" ".join(redact_arguments(specs))) if specs else Side()
    for spec in specs:
        kind, _, value = spec.partition(":")
        if kind not in SPEC_KINDS or not value:
            hint = (
                suggest_choice(kind, SPEC_KINDS) if value else f" For a revision, write git:{kind}."
            )
            raise UsageError(f"{spec!r} is not KIND:VALUE ({', '.join(SPEC_KINDS)}).{hint}")
        if kind == "pip":
            side.pip.append(value)
        elif kind in ("env", "axis"):
            name, separator, assigned_value = value.partition("=")
            if not name or not separator:
                raise UsageError(f"{spec!r} is not {kind}:NAME=VALUE")
            if getattr(side, kind).setdefault(name, assigned_value) != assigned_value:
                raise UsageError(f"one side gives {kind}:{name} two values; remove one of them")
        elif getattr(side, kind):
            raise UsageError(f"one side takes only one {kind}: spec; remove the others")
        else:
            side = replace(side, **{kind: value})  # type: ignore[arg-type]
    if side.saved and (side.git or side.file):
        raise UsageError(
            f"saved:{side.saved} restores its own code, so it cannot be combined with git: or "
            "file:; remove one of these specs"
        )
    return side


def resolve_interpreter(side: Side) -> str:
    """Return the path of the `python:` interpreter of `side`, or else of the current interpreter.

    The environment for any `pip:` specs is created from this interpreter.
    """
    python = sys.executable
    if side.python:
        path = Path(side.python).expanduser()
        executable = shutil.which(path / "bin" / "python" if path.is_dir() else path)
        if not executable:
            raise UsageError(
                f"python:{side.python} is neither an interpreter nor an environment; give the "
                "path of a Python executable or of a virtual environment"
            )
        python = os.path.abspath(executable)  # noqa: PTH100 - resolve() follows the venv symlink
    return python
