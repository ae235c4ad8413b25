"""Classify file paths as import roots, native libraries or system directories."""

from collections.abc import Iterable
from pathlib import Path

# The number of namespace package levels that may lie between an import root and a package.
MAX_NAMESPACE_DEPTH = 2
# A larger file is not copied into a code snapshot. Workers do not hash a larger data file either:
# the parent process hashes it once for all of them. This is also the limit on the total size of the
# referenced files that are copied into a snapshot.
LARGE_FILE_BYTES = 64 << 20
# Files under these prefixes are never treated as a benchmark's inputs. /usr is only partly listed,
# because container images often keep the project in /usr/src or /usr/local.
SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/lib", "/usr/share/")


def is_native_library(path: Path) -> bool:
    return not {".so", ".dylib"}.isdisjoint(path.suffixes)


def find_import_roots(files: Iterable[str]) -> dict[str, list[str]]:
    """Map each outermost package or standalone module in `files` to its possible import roots.

    An import root is a directory that would be on `sys.path`. Any directory without `__init__.py`
    may be a namespace package, so "src/a/__init__.py" gives `{"src/a": [""], "a": ["src"]}`.
    """
    split_paths = sorted((file.split("/") for file in files), key=len)
    packages = {(*parts[:-1],) for parts in split_paths if parts[-1] == "__init__.py"}
    roots_by_module: dict[str, dict[str, None]] = {}
    for parts in split_paths:
        end_index = next(
            (depth for depth in range(1, len(parts)) if (*parts[:depth],) in packages), len(parts)
        )
        for start_index in range(max(0, end_index - 1 - MAX_NAMESPACE_DEPTH), end_index):
            roots_by_module.setdefault("/".join(parts[start_index:end_index]), {})[
                "/".join(parts[:start_index])
            ] = None
    return {module_path: list(directories) for module_path, directories in roots_by_module.items()}
