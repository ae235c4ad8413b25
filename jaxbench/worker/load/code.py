"""Lists and hashes the code and data files that a worker has loaded."""

import re
import sys
from pathlib import Path

from jaxbench.paths import LARGE_FILE_BYTES
from jaxbench.protocol import CodeScanned, ScanCode
from jaxbench.results.origin import hash_file
from jaxbench.worker.load.data_files import DataFileTracker
from jaxbench.worker.load.redirect import (
    get_module_file,
    get_package_files,
    is_user_file,
    is_user_module,
)
from jaxbench.worker.load.variables import EnvironmentReadTracker

_SYSTEM_LIBRARY_PREFIXES = ("/usr/lib", "/lib", "/usr/local/lib", "/usr/local/cuda")


class CodeScanner:
    """The handler of `ScanCode` requests.

    The constructor starts to record which files and environment variables the user's code reads.
    """

    def __init__(self) -> None:
        self._scanned_modules: set[str] = set()
        self.private_root = ""  # a path under it is reported as the path of which it is a copy
        # The file paths and package names that earlier scans have reported.
        self._reported_inputs: set[str] = set()
        self._file_tracker = DataFileTracker()
        self._file_tracker.start_tracking()
        self._environment_reads = EnvironmentReadTracker()
        self._environment_reads.start_tracking()

    def mark_modules_scanned(self) -> None:
        """Exclude the loaded modules from later scans, but still report their packages."""
        self._scanned_modules.update(sys.modules)

    def scan_new_code(self, request: ScanCode) -> CodeScanned:
        """Return the code, data files and packages that were loaded since the previous scan."""
        new_module_names = [name for name in sys.modules if name not in self._scanned_modules]
        user_module_names = {name for name in new_module_names if is_user_module(name)}
        code_files = {
            file for name in user_module_names if (file := get_module_file(name))
        } | list_native_libraries()
        # Source files that were loaded by path are not in `sys.modules`.
        code_files |= self._file_tracker.source_paths - self._file_tracker.written_paths
        package_versions = {}
        for name, file in (
            get_package_files().items() if new_module_names or not self._reported_inputs else ()
        ):
            if name not in self._reported_inputs and not is_user_file(file):
                version = vars(sys.modules[name]).get("__version__")
                size_suffix = (
                    f" {_measure_package_bytes(Path(file))}"
                    if request.includes_package_sizes
                    else ""
                )
                package_versions[name] = (
                    version if isinstance(version, str) else "installed"
                ) + size_suffix
        new_code_paths = [Path(file).absolute() for file in code_files - self._reported_inputs]
        self._scanned_modules.update(new_module_names)
        self._reported_inputs.update(code_files, package_versions)
        code_digests = {str(path): hash_file(path) for path in new_code_paths if path.is_file()}
        data_files, referenced_files = (
            paths - self._reported_inputs
            for paths in self._file_tracker.collect_new_files([*user_module_names, "__main__"])
        )
        large_files = {file for file in referenced_files - data_files if _is_large_file(Path(file))}
        unhashed_files = set() if request.hashes_referenced_files else large_files
        data_files |= referenced_files - unhashed_files
        self._reported_inputs.update(data_files)
        data_digests = {
            str(path): "" if _is_large_file(path) else hash_file(path)
            for path in map(Path, data_files)
            if path.is_file()
        }
        written_files = list(self._reported_inputs & self._file_tracker.written_paths)
        # The fork server preloads these modules. Omit those in a namespace package that also has
        # user code, because preloading them would make all variants use the same copy of that user
        # code.
        installed_module_files = {
            name: get_module_file(name)
            for name in new_module_names
            if name not in user_module_names and not is_user_module(_get_top_level_package(name))
        }
        return CodeScanned(
            {self._locate_original(file): digest for file, digest in code_digests.items()},
            {self._locate_original(file): digest for file, digest in data_digests.items()},
            list(map(self._locate_original, written_files)),
            package_versions,
            installed_module_files,
            [*self._environment_reads],
            list(map(self._locate_original, unhashed_files)),
        )

    def _locate_original(self, file: str) -> str:
        return file.removeprefix(self.private_root)


def list_native_libraries() -> set[str]:
    """Return the paths of the user's loaded shared libraries, including `ctypes` libraries.

    The result is empty outside Linux, because it comes from /proc/self/maps.
    """
    maps_file = Path("/proc/self/maps")
    maps_text = maps_file.read_text() if maps_file.exists() else ""
    mapped_libraries = set(
        re.findall(r" r-xp [^/\n]*(/.*\.so[.\d]*(?: \(deleted\))?)$", maps_text, re.M)
    )
    return {
        path
        for path in mapped_libraries
        if not path.startswith((*_SYSTEM_LIBRARY_PREFIXES, sys.base_prefix)) and is_user_file(path)
    }


def _is_large_file(path: Path) -> bool:
    return path.stat().st_size > LARGE_FILE_BYTES


def _get_top_level_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _measure_package_bytes(module_file: Path) -> int:
    """Return the total size of the code files in the package of `module_file`, imported or not."""
    files = module_file.parent.rglob("*") if module_file.stem == "__init__" else [module_file]
    code_files = (file for file in files if file.suffix in (".py", ".so") and file.exists())
    return sum(file.stat().st_size for file in code_files)
