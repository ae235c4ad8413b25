"""Create the clone's virtual environment, .venv, if it is missing or out of date."""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_DIRECTORY = ROOT / ".venv"
PYTHON = VENV_DIRECTORY / "bin" / "python"


def ensure_environment(extra: str, *other_extras: str) -> Path:
    """Install jaxbench and the extras into .venv if necessary; return the interpreter's path."""
    extras = (extra, *other_extras)
    if sys.version_info < (3, 11):
        sys.exit(f"jaxbench needs Python 3.11 or later; got {sys.version.split()[0]}")
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()[:12]
    # A stamp file records that an extra was installed for this pyproject.toml and this clone path.
    stamp_files = [VENV_DIRECTORY / f"installed-{extra}-{digest}" for extra in extras]
    if not all(stamp_file.exists() for stamp_file in stamp_files):
        print(f"Installing into {VENV_DIRECTORY}", file=sys.stderr)
        if not PYTHON.exists():
            venv.create(VENV_DIRECTORY, with_pip=True, symlinks=True)
        install_args = [
            "-m",
            "pip",
            "install",
            "--quiet",
            "--editable",
            f"{ROOT}[{','.join(extras)}]",
        ]
        if subprocess.run([str(PYTHON), *install_args], stdout=sys.stderr).returncode:
            sys.exit(f"pip install into {VENV_DIRECTORY} failed; see its output above")
        for stamp_file in stamp_files:
            stamp_file.touch()
    return PYTHON
