"""Runs the `--build` command in a checkout, without changing the user's Python environment."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.sides.environments import run_uv
from jaxbench.system import reaper
from jaxbench.text import print_message

# The side's interpreter runs this script to print a .pth line that adds its site-packages
# directories. `addsitedir` also processes the .pth files of editable installs.
_PRINT_PTH_SCRIPT = """
import site
directories = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
print(f"import site; list(map(site.addsitedir, {directories!r}))")
"""


def run_build(command: str, checkout: Path, label: str, python: str, env: Mapping[str, str]) -> str:
    """Run `command` in `checkout`, and return an interpreter that can import what it installed.

    `command` runs in a new virtual environment that extends the interpreter `python`, with the
    additional variables in `env`. `label` names the side in messages.
    """
    print_message(f"building {label}")
    venv_directory = checkout.with_name(f"{checkout.name}-environment")
    venv_python = _create_layered_venv(venv_directory, python)
    search_path = os.pathsep.join(
        [str(venv_directory / "bin"), str(Path(python).parent), *os.get_exec_path()]
    )
    env = {**os.environ, "PATH": search_path, "VIRTUAL_ENV": str(venv_directory), **env}
    if exit_status := reaper.run_command(
        command, shell=True, cwd=checkout, env=env, stdout=2
    ).returncode:
        raise UsageError(f"--build exited with status {exit_status} in {label}")
    return venv_python


def _create_layered_venv(directory: Path, python: str) -> str:
    """Create an empty virtual environment in `directory`, and return its interpreter.

    The environment can import the packages of `python`, but new packages are installed in
    `directory`.
    """
    run_uv("venv", "--python", python, directory)
    [site_packages] = directory.glob("lib/*/site-packages")
    # Python reads .pth files in alphabetical order, so it reads this one after the build's files.
    (site_packages / "zz_base.pth").write_bytes(
        subprocess.check_output([python, "-c", _PRINT_PTH_SCRIPT])
    )
    venv_python = str(directory / "bin" / "python")
    for name in ("pip", "pip3"):
        (directory / "bin" / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(venv_python)} -m pip "$@"\n'
        )
        (directory / "bin" / name).chmod(0o755)
    return venv_python
