"""Re-execute `python bench.py FLAGS` as `jaxbench run bench.py FLAGS`.

The new program starts with the original environment, working directory and CPU affinity.
"""

import os
import re
import signal
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from jaxbench import startup
from jaxbench.text import print_message

# Runs the copy of jaxbench that is currently imported, which need not be installed.
_BOOTSTRAP_SCRIPT = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import jaxbench.cli.main
del sys.path[0]
jaxbench.cli.main.main()
"""


def relaunch_script(script_globals: dict[str, Any]) -> NoReturn:
    """Replace this process with `jaxbench run`. `script_globals` is the namespace of `__main__`."""
    startup.redirect_stdout()
    assert startup.saved_stdout_fd is not None
    for stream in filter(None, (sys.stdout, sys.__stdout__, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    os.dup2(startup.saved_stdout_fd, 1)
    environment = _read_initial_environment()
    target, arguments = _split_command_line(script_globals)
    os.chdir(_find_initial_directory(script_globals["__file__"], target, environment))
    if startup.cores:
        os.sched_setaffinity(0, startup.cores)
    _require_clean_stdout(target, arguments, environment)
    if script_globals.get(
        "__spec__"
    ):  # Keep the current directory importable, as `python -m` does.
        inherited_path = environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path.cwd()), inherited_path]))
    # Block SIGINT until `jaxbench.cli.main` has installed its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    # The bench file may have initialized a device on import; `execve` releases the device.
    command = [sys.executable, "-P", "-c", _BOOTSTRAP_SCRIPT, str(Path(__file__).parents[2])]
    os.execve(sys.executable, [*command, "run", target, *arguments], environment)


def _read_initial_environment() -> dict[str, str]:
    """Return the environment variables that this process started with.

    If /proc is unavailable, return their values at the time that jaxbench was imported.
    """
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(startup.environment)
    return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])


def _split_command_line(script_globals: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the script's original path and arguments, even if it has modified `sys.argv`.

    If the script is not found in `sys.orig_argv`, return its `__file__` and `startup.arguments`.
    """
    path, module = script_globals["__file__"], getattr(script_globals.get("__spec__"), "name", None)
    for index, argument in enumerate(sys.orig_argv[1:], 1):
        if (
            module in (argument, f"{argument}.__main__")
            or path == argument
            or path.endswith(f"/{argument}")
        ):
            return path if module else argument, sys.orig_argv[index + 1 :]
    return path, startup.arguments


def _find_initial_directory(script_path: str, target: str, environment: dict[str, str]) -> str:
    """Return the working directory at process start, before any `chdir` by the script.

    `script_path` is the script's `__file__`, and `target` is its path on the command line.
    """
    if script_path != target:  # `script_path` is the initial directory joined with `target`.
        return script_path.removesuffix(target)
    lines_before_import = (
        Path(startup.directory, script_path).read_bytes().splitlines()[: startup.import_line_number]
    )
    shell_directory = environment.get("PWD", "")
    may_have_changed_directory = any(
        re.match(rb"[^#]*\bchdir\(", line) for line in lines_before_import
    )
    if (
        may_have_changed_directory
        and shell_directory
        and not Path(shell_directory).samefile(startup.directory)
    ):
        print_message(
            f"{target} calls chdir before it imports jaxbench; using PWD={shell_directory}"
        )
        return shell_directory
    return startup.directory


def _require_clean_stdout(target: str, arguments: list[str], environment: dict[str, str]) -> None:
    """Remove from standard output the text that the script printed before `redirect_stdout`.

    That text would corrupt JSON, CSV or a list of case names. Do nothing for other formats, or if
    standard output is a terminal or is the same file as standard error. Exit with status 2 if the
    text cannot be removed.
    """
    flags = " ".join([f"--benchmark_format={environment.get('BENCHMARK_FORMAT')}", *arguments])
    result_format = re.findall(r"--benchmark_format[= ](\w*)", flags.partition(" -- ")[0])[-1]
    is_structured = result_format in ("json", "csv") or "--benchmark_list_tests" in arguments
    is_redirected = not os.isatty(1) and not os.path.sameopenfile(1, 2)
    if not is_structured or not is_redirected or not startup.may_have_written:
        return
    if (early_output := _capture_early_output(environment)) and not _truncate_stdout(early_output):
        print_message(
            f"error: {target} wrote to standard output before jaxbench could redirect it, which "
            "corrupts the result. Import jaxbench first and call jb.main() in that file, use "
            f"--benchmark_out=FILE, or use jaxbench run {target}"
        )
        sys.exit(2)


def _capture_early_output(environment: dict[str, str]) -> bytes:
    """Rerun the script until `redirect_stdout`, and return what it wrote to standard output."""
    with tempfile.TemporaryFile() as output:
        subprocess.run(
            [sys.executable, *sys.orig_argv[1:]],
            env=environment | {startup.EXIT_AT_REDIRECT_VARIABLE: "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        output.seek(0)
        return output.read()


def _truncate_stdout(suffix: bytes) -> bool:
    """Remove `suffix` if standard output is a file that ends with it. Return True if removed."""
    stat_result = os.fstat(1)
    if not stat.S_ISREG(stat_result.st_mode) or (offset := stat_result.st_size - len(suffix)) < 0:
        return False
    with suppress(OSError), Path("/dev/stdout").open("rb") as file:
        file.seek(offset)
        if file.read() == suffix:
            os.ftruncate(1, offset)
            os.lseek(1, offset, os.SEEK_SET)
            return True
    return False
