"""Export cases that exist only in this process, so that workers can load them."""

import enum
import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxbench.api.module_sync import capture_user_modules
from jaxbench.api.pickling import serialize_value
from jaxbench.api.stale_traces import hash_cached_trace
from jaxbench.define import hook
from jaxbench.define.case import Case
from jaxbench.define.grid import FAMILIES, Family
from jaxbench.errors import UsageError
from jaxbench.output import write_stderr
from jaxbench.system.directories import create_temporary_directory

EXPORTED_BENCH_PATH = str(Path(__file__).with_name("exported_bench.py"))


def list_latest_families() -> list[Family]:
    """Return the most recently registered family of each name.

    A name can be registered several times, because rerunning a notebook cell registers it again.
    """
    return list({family.name: family for family in FAMILIES}.values())


@contextmanager
def export_cases(
    name: str, cases: Mapping[str, Case], device: str | None, families: Sequence[Family] = ()
) -> Iterator[dict[str, Any]]:
    """Pickle `cases` or `families`, and yield the command options that let a worker load them.

    `cases` become one family called `name`. If there are several, their keys are the values of its
    `impl` axis. `families` is used only if `cases` is empty. The command's target must be
    `EXPORTED_BENCH_PATH`. On exit, the workers' output is written to standard error.
    """
    if hook.on_main:
        raise UsageError(
            "a bench file must not call jb.measure, jb.compare, jb.run, jb.explain or jb.tune; "
            "register its cases with jb.register, and call jb.main()"
        )
    modules = capture_user_modules()
    payload = {
        "name": name,
        "cases": {label: serialize_value(case) for label, case in cases.items()},
        "families": serialize_value(families),
        "modules": serialize_value(modules),
        "traces": {
            label: hash_cached_trace(case, modules, device) for label, case in cases.items()
        },
        "path": [str(Path(directory).absolute()) for directory in sys.path],
        "settings": _get_jax_settings(keep_platform=not device),
    }
    # Disable preallocation by default: this process may already have allocated most GPU memory.
    env = {name: os.environ.get(name, "false") for name in ["XLA_PYTHON_CLIENT_PREALLOCATE"]}
    with create_temporary_directory() as directory, (directory / "log").open("ab") as log_file:
        (payload_path := directory / "cases.pickle").write_bytes(pickle.dumps(payload))
        try:
            yield {
                "file_argv": [str(payload_path)],
                "device": device,
                "env": env,
                "log": log_file.fileno(),
            }
        finally:  # A notebook shows the workers' output only if it goes through `sys.stderr`.
            write_stderr((directory / "log").read_text(errors="replace"))


def _get_jax_settings(keep_platform: bool) -> dict[str, Any]:
    """Return the scalar values of `jax.config`, omitting the platform unless `keep_platform`.

    Also omit the settings of the compilation cache, which workers must not use.
    """
    return {
        name: value
        for name, value in jax.config.values.items()
        if isinstance(value, str | int | float | enum.Enum)
        and "compilation_cache" not in name
        and (keep_platform or not name.startswith("jax_platform"))
    }
