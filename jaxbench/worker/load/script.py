"""Runs a bench file as a script, up to the point where it would start its benchmarks."""

import ast
import os
import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from jaxbench.define import hook
from jaxbench.define.grid import FAMILIES
from jaxbench.define.pytest_targets import is_pytest_target
from jaxbench.errors import UsageError
from jaxbench.protocol import Script
from jaxbench.worker.gbench.registry import intercept_library
from jaxbench.worker.load.redirect import use_revision


def set_up_script(script: Script, on_loaded: Callable[[], None]) -> None:
    """Set the working directory, imports and `sys.argv` for `script`, and hook its `main()`.

    The hooked `main()` calls `on_loaded` instead of running the benchmarks. By then, the file's
    `__main__` block has run up to its call of `main()`.
    """

    def call_on_loaded_and_exit() -> None:
        on_loaded()
        sys.exit()

    hook.on_main = call_on_loaded_and_exit
    intercept_library(on_loaded)
    FAMILIES.clear()
    if script.cwd:
        os.chdir(script.cwd)
        os.environ["PWD"] = script.cwd
    if script.revision:
        use_revision(script.revision)
    sys.argv = [script.file, *script.argv]


def run_target(script: Script, on_loaded: Callable[[], None]) -> None:
    """Run `script` as a bench file or, if it is a pytest suite, collect its tests.

    For a suite, call `on_loaded` after collection. A bench file calls it through its `main()`.
    """
    path = Path(script.file)
    if not is_pytest_target(path):
        return _run_bench_file(script.file)
    if not find_spec("pytest"):
        raise UsageError(
            f"{path} is run by pytest, which is not installed for {sys.executable}; install "
            "pytest for that interpreter"
        )
    from jaxbench.worker.pytests.suite import run_suite

    run_suite(str(path.resolve()), script.argv, on_loaded)


def _run_bench_file(file: str) -> None:
    """Run `file` as `python FILE` would or, if it has relative imports, as `python -m` would."""
    module_name = configure_import_path(file, Path(file).read_bytes())
    try:
        if module_name:
            runpy.run_module(module_name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(file, run_name="__main__")
    except SystemExit as system_exit:
        if system_exit.code:
            raise


def configure_import_path(file: str, source: str | bytes) -> str:
    """Extend `sys.path` for `file`. Return its module name if it has relative imports, else ""."""
    path, nodes = Path(file).resolve(), ast.walk(ast.parse(source, file))
    import_level = max(
        (node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0
    )
    import_root = _find_import_root(path, import_level)
    sys.path.insert(0, str(import_root if import_level else path.parent))
    if import_root != path.parent:
        sys.path.append(str(path.parent if import_level else import_root))
    return ".".join(path.relative_to(import_root).with_suffix("").parts) if import_level else ""


def _find_import_root(file: Path, import_level: int) -> Path:
    """Return the directory that contains the outermost package of `file`.

    The result is at least `import_level` levels above the directory of `file`, or is the file
    system root. For a namespace package under the working directory, it is the working directory.
    """
    import_root = file.parents[min(import_level, len(file.parents) - 1)]
    while (import_root / "__init__.py").exists() and import_root != import_root.parent:
        import_root = import_root.parent
    # A namespace package has no __init__.py, so assume it is imported from the working directory.
    is_namespace_package = (
        import_level
        and not (import_root / file.relative_to(import_root).parts[0] / "__init__.py").exists()
    )
    return (
        Path.cwd()
        if is_namespace_package and import_root.is_relative_to(Path.cwd())
        else import_root
    )
