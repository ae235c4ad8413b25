"""Parse the flags of `jaxbench run`: those of google_benchmark and those that jaxbench adds."""

import argparse
import os
import re
from typing import Any

from jaxbench.cli.measurement_flags import (
    TARGET_HELP,
    add_measurement_flags,
    add_shard_flags,
    parse_measurement_flags,
)
from jaxbench.cli.parser import Parser, parse_non_negative_float, parse_positive_int
from jaxbench.commands.run.command import DEFAULT_MIN_TIME
from jaxbench.results.rows import NS_PER_UNIT
from jaxbench.sides.launch import LIBRARY_FLAGS

_RESERVED_CONTEXT_KEYS = {
    "jaxbench",
    "date",
    "executable",
    "num_cpus",
    "mhz_per_cpu",
    "load_avg",
    "caches",
}
_RESERVED_CONTEXT_KEYS.add("json_schema_version")
_FORMATS = ["console", "json", "csv"]
_TRUE_VALUES = ("true", "t", "yes", "y", "on", "1", "")
_FALSE_VALUES = ("false", "f", "no", "n", "off", "0")
# The help text of each boolean flag, keyed by its name without `--benchmark_`.
_HELP_BY_BOOLEAN_FLAG = {
    "list_tests": "print the selected names and stop",
    "dry_run": "one iteration of each case, checks included",
    "enable_random_interleaving": "run the cases in a new random order in each repetition",
    "report_aggregates_only": "with repetitions, show and save only their aggregates",
    "display_aggregates_only": "with repetitions, show only their aggregates",
    "counters_tabular": "give each counter a column",
}


def parse_run_flags(parser: Parser, argv: list[str]) -> argparse.Namespace:
    def add_library_flag(
        name: str, help_text: str, metavar: str | None = None, **kwargs: Any
    ) -> None:
        parser.add_option(f"--benchmark_{name}", help_text, metavar, dest=name, **kwargs)

    parser.add_option("targets", TARGET_HELP, "TARGET", nargs="+")
    add_measurement_flags(parser)
    add_shard_flags(parser, "--benchmark_out")
    parser.begin_group("google_benchmark's flags")
    add_library_flag(
        "min_time",
        f"0.5s at least, or exactly 100x (default {DEFAULT_MIN_TIME})",
        type=_parse_min_time,
    )
    add_library_flag("min_warmup_time", "extra warm-up", "SECONDS", type=_parse_seconds)
    add_library_flag("repetitions", "each in a new process", "N", type=parse_positive_int)
    add_library_flag("format", "of standard output", choices=_FORMATS, default="console")
    add_library_flag("out", "also save the results here", "FILE")
    add_library_flag("out_format", "of that file (default json)", choices=_FORMATS)
    add_library_flag("color", "default: on a terminal", "auto|true|false", type=_parse_color)
    add_library_flag(
        "context", "add to the context", "KEY=VALUE,...", type=_parse_context_pairs, action="extend"
    )
    add_library_flag("time_unit", "default ns", choices=list(NS_PER_UNIT))
    for name, help_text in _HELP_BY_BOOLEAN_FLAG.items():
        add_library_flag(name, help_text, "true|false", type=_parse_boolean, nargs="?")
    parser.add_option("--v", "google_benchmark's verbosity", "N", type=int)
    # google_benchmark reads its defaults from BENCHMARK_* environment variables.
    environment_values = {
        name: os.environ.get(f"BENCHMARK_{name.upper()}") for name in LIBRARY_FLAGS
    }
    default_arguments = [
        f"--benchmark_{name}={text}"
        for name, text in environment_values.items()
        if text is not None
    ]
    flags = parse_measurement_flags(parser, default_arguments + _expand_boolean_flags(argv))
    flags.min_time = flags.min_time or DEFAULT_MIN_TIME
    return flags


def _expand_boolean_flags(argv: list[str]) -> list[str]:
    """Return `argv` with `=true` appended to each boolean flag before `--` that has no value.

    Otherwise, argparse would parse a following TARGET as the flag's value.
    """
    boolean_flags = {f"--benchmark_{name}" for name in (*_HELP_BY_BOOLEAN_FLAG, "color")}
    separator_index = argv.index("--") if "--" in argv else len(argv)
    return [
        f"{argument}=true"
        if argument in boolean_flags and next_argument not in ("true", "false", "auto")
        else argument
        for argument, next_argument in zip(argv[:separator_index], [*argv[1:], ""], strict=False)
    ] + argv[separator_index:]


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _TRUE_VALUES + _FALSE_VALUES:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in _TRUE_VALUES


def _parse_color(text: str) -> bool | None:
    return None if text == "auto" else _parse_boolean(text)


def _parse_seconds(text: str) -> float:
    return parse_non_negative_float(text.removesuffix("s"))


def _parse_min_time(text: str) -> str:
    """Validate `text`, and return it as seconds ("0.5s") or as an iteration count ("100x")."""
    if re.fullmatch(r"[1-9][0-9]{0,11}x", text):
        return text
    try:
        return f"{_parse_seconds(text)}s"
    except argparse.ArgumentTypeError:
        message = f"{text!r} is neither seconds, as in 0.5s, nor iterations, as in 100x"
        raise argparse.ArgumentTypeError(message) from None


def _parse_context_pairs(text: str) -> list[tuple[str, str]]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(key and separator for key, separator, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE,KEY=VALUE")
    for key in _RESERVED_CONTEXT_KEYS.intersection(key for key, _, _ in pairs):
        raise argparse.ArgumentTypeError(f"the key {key} is reserved; choose another")
    return [(key, value) for key, _, value in pairs]
