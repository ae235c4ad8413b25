"""Finds installed copies of the project under test.

When git revisions are compared, each revision must import its own code and not an installed copy.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from jaxbench.paths import find_import_roots
from jaxbench.protocol import Revision


def is_in_site_packages(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def iter_local_installs() -> Iterator[tuple[Path, Path, bool]]:
    """Yield a tuple for each distribution that was installed from a local path.

    The tuple holds the dist-info directory, the source path, and whether the installation is a
    non-editable copy of a directory.
    """
    for site_directory in filter(is_in_site_packages, map(Path, sys.path)):
        for url_file in site_directory.glob("*.dist-info/direct_url.json"):
            direct_url = json.loads(url_file.read_bytes())
            if direct_url["url"].startswith("file://"):
                is_copy = "dir_info" in direct_url and not direct_url["dir_info"].get("editable")
                yield (
                    url_file.parent,
                    Path(unquote(direct_url["url"].removeprefix("file://"))),
                    is_copy,
                )


def find_installed_copies(revision: Revision) -> dict[Path, Path | None]:
    """Map each installed copy of the project's code to the checkout directory with its source.

    A package or module in site-packages is a copy if its metadata records a non-editable
    installation from the repository, or if at least half of its Python files (for a module, its
    lines) also exist in the checkout's source of the same name. The value is None if the checkout
    has no such source. jaxbench itself is omitted.
    """
    checkout, recorded_copies = Path(revision.checkout), _find_recorded_copies(revision)
    source_by_copy: dict[Path, Path | None] = dict.fromkeys(recorded_copies)
    for site_directory in filter(is_in_site_packages, map(Path, sys.path)):
        installed_names = {entry.name for entry in site_directory.glob("*")}
        for name, directories in revision.source_directories.items():
            if (
                name.partition("/")[0] in installed_names
                and (copy := site_directory / name).exists()
            ):
                similarities = {
                    checkout / directory: _compute_similarity(copy, checkout / directory / name)
                    for directory in directories
                }
                if copy in recorded_copies or max(similarities.values()) >= 0.5:
                    source_by_copy[copy] = max(similarities, key=similarities.__getitem__)
    return {
        copy: directory for copy, directory in source_by_copy.items() if copy.name != "jaxbench"
    }


def _find_recorded_copies(revision: Revision) -> set[Path]:
    """Return the installed packages and modules that were copied from the project's repository.

    Their metadata records a non-editable installation from a working tree of `revision`.
    """
    copies = set()
    for dist_info, source, is_copy in iter_local_installs():
        repository_roots = (
            directory for directory in (source, *source.parents) if (directory / ".git").exists()
        )
        if is_copy and str(next(repository_roots, source).resolve()) in (
            revision.tree,
            *revision.worktrees,
        ):
            record_lines = (dist_info / "RECORD").read_text(encoding="utf-8").splitlines()
            code_files = (
                file
                for line in record_lines
                if (file := line.partition(",")[0]).endswith((".py", ".so"))
            )
            roots_by_name = find_import_roots(file for file in code_files if file[0] != ".")
            copies |= {
                dist_info.parent / name for name in roots_by_name if "" in roots_by_name[name]
            }
    return copies


def _compute_similarity(copy: Path, source: Path) -> float:
    """Return the fraction of the Python files in the package `copy` that `source` also has.

    If `copy` is a single module, return the fraction of its non-blank lines that `source` also has.
    """
    if copy.is_dir():
        match_flags = [(source / file.relative_to(copy)).exists() for file in copy.rglob("*.py")]
    else:
        source_lines = set(source.read_bytes().splitlines()) if source.is_file() else set()
        match_flags = [
            line in source_lines for line in copy.read_bytes().splitlines() if line.strip()
        ]
    return sum(match_flags) / max(1, len(match_flags))
