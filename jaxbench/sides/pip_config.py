"""Translates pip's package index settings for uv, which does not read them."""

import configparser
import os
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import tomllib

_INDEX_SETTINGS = (
    "index",
    "default-index",
    "index-url",
    "extra-index-url",
    "find-links",
    "no-index",
    "index-strategy",
)


def translate_pip_config() -> tuple[list[str], dict[str, str]]:
    """Return the flags and environment variables that make `uv pip` use pip's package sources.

    Both are empty if uv has index settings of its own. URLs go in variables, because they may hold
    credentials, and a command line is visible to other users.
    """
    if _has_uv_index_settings():
        return [], {}
    settings = _read_pip_settings()

    def list_locations(name: str) -> list[str]:
        """Return the values of `name`, except missing paths, which pip ignores and uv rejects."""
        return [
            location
            for location in map(os.path.expanduser, settings.get(name, "").split())
            if "://" in (path := unquote(location.removeprefix("file://"))) or Path(path).exists()
        ]

    env = {
        "UV_INDEX_URL": settings.get("index-url", ""),
        "UV_EXTRA_INDEX_URL": " ".join(list_locations("extra-index-url")),
        "UV_FIND_LINKS": ",".join(list_locations("find-links")),
    }
    if env["UV_EXTRA_INDEX_URL"]:
        # pip takes a version from any index. uv would use only the first that has the package.
        env["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    has_no_index = settings.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on")
    return ["--no-index"] * has_no_index, {name: value for name, value in env.items() if value}


def _read_pip_settings() -> dict[str, str]:
    """Return the settings of `pip install` from pip's files and variables, with its precedence."""
    *system_directories, user_directory = _list_config_directories()
    files = [directory / "pip/pip.conf" for directory in system_directories]
    files.append(Path("/etc/pip.conf"))
    explicit_file = os.environ.get("PIP_CONFIG_FILE", "")
    if not Path(explicit_file).is_file():
        user_files = "~/.pip/pip.conf", "~/Library/Application Support/pip/pip.conf"
        files += [*map(Path, map(os.path.expanduser, user_files)), user_directory / "pip/pip.conf"]
    files += [Path(sys.prefix, "pip.conf"), Path(explicit_file)]
    parser = configparser.RawConfigParser()
    for file in files if explicit_file != os.devnull else ():
        with suppress(configparser.Error, UnicodeError):
            parser.read(file)
    items = [
        item for name in ("global", "install") if name in parser for item in parser.items(name)
    ]
    items += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in items if value}


def _has_uv_index_settings() -> bool:
    variables = (f"UV_{name.upper().replace('-', '_')}" for name in _INDEX_SETTINGS)
    if any(map(os.environ.get, variables)):
        return True
    files = [directory / "uv/uv.toml" for directory in (Path("/etc"), *_list_config_directories())]
    for directory in (Path.cwd(), *Path.cwd().parents):
        files += [directory / "uv.toml", directory / "pyproject.toml"]
    if explicit_file := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(explicit_file)]
    for file in files:
        with suppress(OSError, ValueError):
            table = tomllib.loads(file.read_text())
            table = table.get("tool", {}).get("uv", {}) if file.name == "pyproject.toml" else table
            if {*table, *table.get("pip", ())} & {*_INDEX_SETTINGS}:
                return True
    return False


def _list_config_directories() -> list[Path]:
    """Return the system's XDG configuration directories, and then the user's."""
    system_directories = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user_directory = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return [*map(Path, map(os.path.expanduser, [*system_directories, user_directory]))]
