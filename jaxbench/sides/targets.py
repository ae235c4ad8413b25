"""Resolves the TARGET argument to a path, and filters case names."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxbench.errors import UsageError, suggest_choice

PACKAGE_DIRECTORY = Path(__file__).parent.parent
SUITES = ("linalg", "sparse", "reduce", "create")
# A wheel has the suites inside the package. A git clone has them next to the package.
_SUITES_DIRECTORY = PACKAGE_DIRECTORY / "suites"
if not _SUITES_DIRECTORY.is_dir():
    _SUITES_DIRECTORY = PACKAGE_DIRECTORY.parent
_POSIX_CLASSES = {
    **{"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z"},
    **{"upper": "A-Z", "space": r"\s", "xdigit": "0-9a-fA-F", "punct": r"!-/:-@\[-`{-~"},
}


def find_target(target: str) -> Path:
    """Return the absolute path of `target`: a file, a bundled suite's name, or a directory."""
    path = Path(target)
    if path.is_file():
        return path.absolute()
    if target in SUITES:
        return _SUITES_DIRECTORY / f"bench_{target}.py"
    if path.is_dir():
        return path.resolve()
    if "::" in target:
        raise UsageError(
            f"{target} is a pytest node ID; give only the file as the TARGET, and select tests "
            "with --benchmark_filter"
        )
    suggestions = [*SUITES, *map(str, sorted(path.parent.glob("*.py")))]
    raise UsageError(
        f"{target} is neither a file nor a bundled suite.{suggest_choice(target, suggestions)}"
    )


def get_target_directory(target: str | Path) -> Path:
    """Return the absolute path of `target` if it is a directory, or else of its parent."""
    path = Path(target).absolute()
    return path if path.is_dir() else path.parent


def get_project_directory(file: Path) -> Path:
    """Return the directory of the code that the target `file` benchmarks.

    That is the working directory for a bundled suite, and otherwise the target's directory.
    """
    return (
        Path.cwd()
        if file.parent == _SUITES_DIRECTORY and file.is_file()
        else get_target_directory(file)
    )


class NameFilter:
    """A `--benchmark_filter` regex to search for in each name.

    A leading `-` inverts the filter, and "all" matches every name.
    """

    def __init__(self, text: str) -> None:
        self._text, self._is_inverted = text, text.startswith("-")
        pattern = "" if text == "all" else text.removeprefix("-")
        pattern = re.sub(
            r"\[:(\w+):\]", lambda match: _POSIX_CLASSES.get(match[1], match[0]), pattern
        )
        try:
            self._regex = re.compile(pattern)
        except re.error as error:
            remedy = "Write .* for any text" if "repeat" in error.msg else "Escape ( [ + with \\"
            raise UsageError(
                f"--benchmark_filter={text} is not a valid regex: {error}. {remedy}, or did you "
                f"mean '{re.escape(pattern).replace(re.escape('*'), '.*')}'?"
            ) from None

    def matches(self, name: str) -> bool:
        return bool(self._regex.search(name)) != self._is_inverted

    def require_match(self, names: Sequence[str]) -> None:
        """Raise UsageError, with suggestions, unless the filter matches at least one of `names`."""
        if not names:
            raise UsageError(
                "no benchmark is registered; decorate a function with @jb.register or "
                "@google_benchmark.register"
            )
        if not any(map(self.matches, names)):
            # Fuzzy matching of full names is slow, so use only an evenly spaced sample of them.
            sampled_names = names[:: len(names) // 500 + 1] if "/" in self._text else []
            choices = [*(name.partition("/")[0] for name in names), *sampled_names]
            raise UsageError(
                f"--benchmark_filter={self._text} matches none of the {len(names)} cases."
                f"{suggest_choice(self._text, choices)} (jaxbench run --benchmark_list_tests lists "
                "them.)"
            )
