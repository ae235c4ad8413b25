"""Redirects imports to one revision's checkout, even if the working tree is installed.

The working tree is the user's own directory of the repository. A checkout is a directory with the
files of one revision. For the working tree's own side of a comparison, the two are the same.
"""

import importlib.util
import os
import shutil
import sys
from collections.abc import Collection, Sequence
from functools import cache
from importlib.machinery import ExtensionFileLoader, PathFinder
from pathlib import Path
from typing import Any

from jaxbench.protocol import Revision
from jaxbench.worker.load.installed import (
    find_installed_copies,
    is_in_site_packages,
    iter_local_installs,
)

_STDLIB_DIRECTORY = Path(os.__file__).resolve().parent
_HARNESS_PATH_PREFIX = str(Path(__file__).parents[2]) + os.sep
_HARNESS_PACKAGES = ("jaxbench", "threadpoolctl", "pynvml", "google_benchmark", "__main__")
_tree_by_checkout: dict[str, str] = {}  # The working tree that each checkout is a copy of.


def is_installed_path(path: Path) -> bool:
    """Return whether `path` belongs to a Python environment, even one inside the working tree."""
    return (
        is_in_site_packages(path)
        or path.is_relative_to(_STDLIB_DIRECTORY)
        or path == _STDLIB_DIRECTORY.parent
    )


def restore_paths(text: str) -> str:
    """Return `text` with each path into a checkout replaced by the path into its working tree."""
    for checkout, tree in _tree_by_checkout.items():
        text = text.replace(checkout, tree.rstrip("/"))
    return text


def is_harness_file(file: str) -> bool:
    """Return whether `file` is part of jaxbench.

    exported_bench.py, which runs the cases that are passed to the Python API, counts as user code.
    """
    return file.startswith(_HARNESS_PATH_PREFIX) and not file.endswith("exported_bench.py")


@cache
def is_user_file(file: str) -> bool:
    """Return whether `file` is user code: neither installed nor part of jaxbench."""
    if is_harness_file(file) or file.startswith("<frozen"):
        return False
    return not _is_installed_directory(file.rpartition(os.sep)[0])


def is_user_module(name: str) -> bool:
    """Return whether `name` is a loaded module or namespace package that has user code."""
    package = name.partition(".")[0]
    if package in _HARNESS_PACKAGES or name not in sys.modules:
        return False
    if file := get_module_file(name):
        return is_user_file(file)
    spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
    directories = getattr(spec, "submodule_search_locations", None) or ()
    return any(is_user_file(f"{directory}{os.sep}") for directory in directories)


def get_module_file(module_name: str) -> str | None:
    file = getattr(sys.modules[module_name], "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def get_package_files() -> dict[str, str]:
    """Map each loaded top-level module that has a file to that file.

    Omit standard library modules, harness modules, and modules whose name starts with "_".
    """
    names = [name for name in sys.modules if "." not in name and not name.startswith("_")]
    external_names = (
        name
        for name in names
        if name not in sys.stdlib_module_names and name not in _HARNESS_PACKAGES
    )
    return {name: file for name in external_names if (file := get_module_file(name))}


@cache
def _is_installed_directory(directory: str) -> bool:
    return is_installed_path(Path(directory).resolve())


class NotBuilt(ModuleNotFoundError):
    """An extension module exists in the working tree, but has not been built for this revision."""


class _RevisionFinder:
    """A meta path finder that imports the project's modules from the checkout of `revision`."""

    def __init__(self, revision: Revision, forbidden_copies: Collection[Path]) -> None:
        self._forbidden_copies = forbidden_copies  # Installed copies of the project's own code.
        trees = revision.tree, *revision.worktrees, revision.checkout
        # Sort the innermost tree first, because one worktree may be inside another.
        self._trees = sorted(map(Path, trees), reverse=True)
        self._checkout, self._helper_directory = Path(revision.checkout), revision.helper_directory
        self._environment_prefix = Path(sys.prefix).resolve()
        # Set only if the checkout was restored from the snapshot of a saved run.
        self._saved_tree = None if revision.saved_roots is None else Path(revision.tree)

    def redirect_path(self, path: str) -> str:
        """Return the checkout's equivalent of `path`, or `path` if it is not project code."""
        resolved_path = self._resolve_path(Path(path).absolute())
        tree = next(filter(resolved_path.is_relative_to, self._trees), None)
        if tree is None or tree == self._checkout or is_installed_path(resolved_path):
            return path
        is_in_environment = self._environment_prefix.is_relative_to(
            tree
        ) and resolved_path.is_relative_to(self._environment_prefix)
        # A virtual environment inside `tree` can hold code that is not part of the project, such as
        # the clone of an editable dependency.
        if is_in_environment and self._environment_prefix != tree:
            return path
        return str(self._checkout / resolved_path.relative_to(tree))

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        """Return the spec that the other finders find for `name`, redirected to the checkout.

        Raise `ImportError` if the module would come from one of `_forbidden_copies`, or if it
        exists in the working tree but not in the revision. However, if the revision lacks a
        top-level module that is in `_helper_directory`, copy that module to the checkout.
        """
        if name.partition(".")[0] == "jaxbench":
            return None
        other_finders = (
            finder
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in other_finders)), None
        )
        if (
            spec
            and spec.origin
            and any(map(Path(spec.origin).is_relative_to, self._forbidden_copies))
        ):
            raise ImportError(
                f"{name} would come from a copy that was installed from this repository, and not "
                "from this side's own code; add --build 'pip install .', or install the project "
                "as editable",
                name=name,
            )
        redirected_spec = spec and self._redirect_spec(spec)
        if not redirected_spec and path is None and self._helper_directory:
            # A bench file from the working tree may import helper modules that the revision lacks.
            redirected_spec = self._copy_helper_module(name, self._helper_directory)
        if spec and not redirected_spec:
            message = (
                f"No module named {name!r} in this revision (if a build creates it, use --build)"
            )
            is_extension = isinstance(spec.loader, ExtensionFileLoader)
            raise (NotBuilt if is_extension else ModuleNotFoundError)(message, name=name)
        return redirected_spec

    def _resolve_path(self, path: Path) -> Path:
        """Return `path` with its symlinks resolved.

        For a saved run, follow the symlinks in the restored snapshot, not the working tree's
        current ones, if they lead to an existing path inside the snapshot.
        """
        if self._saved_tree and path.is_relative_to(self._saved_tree):
            restored_path = (self._checkout / path.relative_to(self._saved_tree)).resolve()
            is_restored = restored_path.is_relative_to(self._checkout) and restored_path.exists()
            if is_restored and not path.is_relative_to(self._checkout):
                return self._saved_tree / restored_path.relative_to(self._checkout)
        return path.resolve()

    def _copy_helper_module(self, name: str, directory: str) -> Any:
        """Copy the module or package `name` from `directory` to the checkout, and return its spec.

        Only Python source files are copied. Return None if `directory` has no such module.
        """
        if not (spec := PathFinder.find_spec(name, [directory])):
            return None
        source = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
        target_directory = Path(self.redirect_path(directory))
        for file in source.rglob("*.py") if source.is_dir() else [source]:
            if file.suffix == ".py":
                (target := target_directory / file.relative_to(directory)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                # Replace `target` atomically, because other workers may already be importing it.
                Path(shutil.copy2(file, f"{target}.{os.getpid()}")).replace(target)
        importlib.invalidate_caches()
        return PathFinder.find_spec(name, [str(target_directory)])

    def _redirect_spec(self, spec: Any) -> Any:
        """Return the checkout's equivalent of `spec`, or None if the revision lacks the module."""
        if not spec.has_location or (origin := self.redirect_path(spec.origin)) == spec.origin:
            return spec
        if Path(origin).exists():
            return importlib.util.spec_from_file_location(spec.name, origin)
        # A module in one revision may be a package in the other.
        directory = Path(origin).parents[1 if spec.submodule_search_locations else 0]
        return PathFinder.find_spec(spec.name, [str(directory)])


def use_revision(revision: Revision) -> None:
    """Update `sys.path`, `sys.meta_path` and PYTHONPATH to import the code of `revision`."""
    tree, checkout = revision.tree, revision.checkout
    if checkout != tree:
        _tree_by_checkout[checkout] = tree
    # `--build` creates a virtual environment next to the checkout. A copy of the project in that
    # environment was built from this revision, so it may be imported.
    has_build_environment = Path(sys.prefix).parent == Path(checkout).parent and checkout != tree
    source_by_copy = find_installed_copies(revision) if revision.saved_roots is None else {}
    forbidden_copies = [
        copy
        for copy in source_by_copy
        if not (has_build_environment and copy.is_relative_to(sys.prefix))
    ]
    finder = _RevisionFinder(revision, forbidden_copies)
    project_directories = [
        Path(checkout),
        *(Path(finder.redirect_path(str(source))) for _, source, _ in iter_local_installs()),
    ]
    import_roots = [
        str(root)
        for project_directory in dict.fromkeys(
            path for path in project_directories if path.is_relative_to(checkout)
        )
        for root in (project_directory / "src", project_directory)
        if root.is_dir() and not (root / "__init__.py").exists()
    ]
    import_roots = list(
        dict.fromkeys(
            [*import_roots, *(str(directory) for directory in source_by_copy.values() if directory)]
        )
    )
    sys.path[:] = map(finder.redirect_path, sys.path)
    # A child process rereads the .pth files of editable installs, so it needs the redirected paths.
    child_import_roots = [
        *import_roots,
        *(path for path in sys.path if Path(path).is_relative_to(checkout)),
    ]
    child_import_roots = [path for path in child_import_roots if not is_installed_path(Path(path))]
    import_roots = import_roots if revision.saved_roots is None else revision.saved_roots
    # Insert `import_roots` before any installed copy of the project, but after the packages that
    # `--build` installed for this revision.
    site_packages_indices = [
        index for index, path in enumerate(sys.path) if is_in_site_packages(Path(path))
    ]
    insert_index = (
        site_packages_indices[0] + has_build_environment if site_packages_indices else len(sys.path)
    )
    sys.path[insert_index:insert_index] = import_roots
    if checkout != tree or len(revision.worktrees) > 1 or forbidden_copies:
        sys.meta_path.insert(0, finder)
        # PYTHONPATH redirects imports in the child processes that the benchmark starts.
        inherited_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        os.environ["PYTHONPATH"] = os.pathsep.join(
            dict.fromkeys(
                [*map(finder.redirect_path, inherited_paths), *import_roots, *child_import_roots]
            )
        )
