"""Define and parse the flags that the measurement commands share."""

import argparse
import os
import re

from jaxbench.cli.parser import Parser, parse_positive_float, parse_positive_int
from jaxbench.define.grid import MAX_CASES
from jaxbench.redaction import register_arguments
from jaxbench.sides.targets import SUITES

TARGET_HELP = (
    f"a bench file, any script or notebook, a pytest suite, or a bundled suite: {', '.join(SUITES)}"
)
_ALLOCATOR_HELP = (
    "system (default) keeps malloc's defaults; steady configures glibc's malloc as in a program "
    "that has already freed large arrays"
)


def add_measurement_flags(parser: Parser) -> None:
    add_option = parser.add_option
    parser.begin_group("what to measure, and where")
    default_filter = os.environ.get("BENCHMARK_FILTER")  # google_benchmark reads this too.
    add_option(
        "--benchmark_filter", "cases to run; -REGEX to exclude", "REGEX", default=default_filter
    )
    add_option(
        "--axis", "replace an axis's values", "NAME=V1,V2", action="append", type=_parse_axis
    )
    add_option("--device", "default: JAX's default device", choices=["cpu", "gpu"])
    add_option("--cores", "restrict the benchmarks to N cores", "N", type=parse_positive_int)
    add_option(
        "--timeout", "for each step of a case (default 120)", "SECONDS", type=parse_positive_float
    )
    add_option("--no-check", "do not check outputs", dest="check", action="store_false")
    add_option("--allocator", _ALLOCATOR_HELP, choices=["steady", "system"])
    parser.begin_group("additional measurements")
    add_option("--device-time", "the execution time on the device: counter device_ns")
    add_option("--memory", "the peak memory usage of one call: counter peak_bytes")
    add_option("--roofline", "fractions of this machine's ceilings, and the bound")
    add_option("--remeasure-ceilings", "do not use the cached roofline ceilings")
    add_option("--cold", "flush the caches before each call, untimed")
    parser.epilog = "Arguments after -- go to the bench file."


def add_shard_flags(parser: Parser, file_flag: str) -> None:
    """Add --shard and --resume. `file_flag` is the flag that names the saved run."""
    parser.begin_group("sharding and resuming")
    parser.add_option(
        "--shard", "run the Ith of N shards, for jaxbench merge", "I/N", type=_parse_shard
    )
    parser.add_option("--resume", f"continue the run saved by {file_flag}, if any")


def add_side_flags(parser: Parser, has_hlo_diff: bool = True) -> None:
    """Add TARGET and the flags of the commands that measure more than one version of the code."""
    parser.add_option("target", TARGET_HELP, "TARGET")
    parser.add_option("--same-bench", "run the working tree's bench file on git: sides")
    parser.add_option("--build", "a shell command to run once in each checkout", "CMD")
    if has_hlo_diff:
        parser.add_option("--hlo-diff", "write the changes in the compiled programs here", "FILE")
    add_measurement_flags(parser)


def parse_measurement_flags(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """Parse `argv`, and store the arguments after `--` as `file_argv`."""
    register_arguments(argv)
    separator_index = argv.index("--") if "--" in argv else len(argv)
    flags = parser.parse_flags(argv[:separator_index])
    flags.file_argv = argv[separator_index + 1 :]
    return flags


def _parse_axis(text: str) -> tuple[str, list[str]]:
    name, _, values_text = text.partition("=")
    values = [value.strip() for value in values_text.split(",")]
    if not name or not all(values):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=V1,V2, as in n=100,1000")
    return name.strip(), values


def _parse_shard(text: str) -> list[int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, as in 1/4")
    if int(match[2]) > MAX_CASES:
        raise argparse.ArgumentTypeError(f"the limit is {MAX_CASES:,} shards; got {match[2]}")
    return [int(match[1]), int(match[2])]
