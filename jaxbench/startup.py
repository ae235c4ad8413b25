"""Record the process state when jaxbench is imported, so that `jb.main()` can restore it.

`python bench.py` runs the file's top-level code, which may change that state, before it reaches
`jb.main()`. Every import of the package loads this module first, so this module must import little
and must not affect programs other than bench files.
"""

import os
import sys

# If this environment variable is set, `redirect_stdout` exits the process. define/relaunch.py sets
# it to capture what a script prints before the redirection.
EXIT_AT_REDIRECT_VARIABLE = "_JAXBENCH_EXIT_AT_REDIRECT"

environment, arguments = dict(os.environ), sys.argv[1:]
cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
try:
    directory = os.getcwd()  # noqa: PTH109
except FileNotFoundError:
    directory = ""
import_line_number = 0  # the number of the line at which the main script imported jaxbench
saved_stdout_fd: int | None = None  # the original standard output, after `redirect_stdout`
may_have_written = False  # whether the process may have written to any file before the redirection


def redirect_stdout() -> None:
    """Redirect standard output to standard error, as in a worker, unless it is already redirected.

    Keep a duplicate of the original descriptor in `saved_stdout_fd`.
    """
    global saved_stdout_fd, may_have_written
    if EXIT_AT_REDIRECT_VARIABLE in os.environ:
        os._exit(0)  # Exit without flushing buffered output.
    if saved_stdout_fd is not None:
        return
    try:
        with open("/proc/self/io") as io_counters:  # noqa: PTH123
            may_have_written = "wchar: 0\n" not in io_counters.read()
    except OSError:
        may_have_written = True
    saved_stdout_fd = os.dup(1)
    os.dup2(2, 1)


def _has_main_call(script_path: str) -> bool:
    """Return whether the source at `script_path` appears to call or import `jaxbench.main`."""
    import re

    try:
        with open(script_path, encoding="utf-8", errors="replace") as script:  # noqa: PTH123
            source = script.read()
    except OSError:
        return False
    module_aliases = "|".join(["jaxbench", *re.findall(r"\bjaxbench as (\w+)", source)])
    return bool(re.search(rf"\b({module_aliases})\.main\(|from jaxbench import .*\bmain\b", source))


def _inspect_script() -> None:
    """Set `import_line_number`, and prepare the main script if it is run as a benchmark.

    A script is run as a benchmark if it calls `jb.main()`, IPython is not loaded, and either
    BENCHMARK_FORMAT is set or the arguments include `--benchmark_*`, `--axis` or `--`. As in a
    worker, its standard output is then redirected, and `sys.argv` keeps only the arguments after
    `--`.
    """
    global import_line_number
    script_globals, frame = getattr(sys.modules.get("__main__"), "__dict__", {}), sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        import_line_number = (
            frame.f_lineno if frame.f_globals is script_globals else import_line_number
        )
    has_benchmark_flags = any(
        argument.startswith(("--benchmark_", "--axis")) or argument == "--"
        for argument in arguments
    )
    is_benchmarking = (
        has_benchmark_flags or "BENCHMARK_FORMAT" in os.environ
    ) and "IPython" not in sys.modules
    if is_benchmarking and _has_main_call(script_globals.get("__file__") or ""):
        redirect_stdout()
        sys.argv[1:] = arguments[arguments.index("--") + 1 :] if "--" in arguments else []


_inspect_script()
