"""Parse command lines and common flag values, with errors that suggest a fix."""

import argparse
import dataclasses
import math
from typing import Any, NoReturn, TypeVar

from jaxbench.errors import UsageError, suggest_choice

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """A subcommand's argument parser, which raises `UsageError` instead of exiting."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"jaxbench {command}", description=description, allow_abbrev=False)
        self._group: Any = self

    def add_option(
        self, names: str, help_text: str, metavar: str | None = None, **kwargs: Any
    ) -> None:
        """Add an argument to the current group. `names` lists its aliases, separated by spaces.

        Without `metavar` or `kwargs`, the argument is a boolean flag that takes no value.
        """
        kwargs = kwargs | {"metavar": metavar} if metavar else kwargs or {"action": "store_true"}
        self._group.add_argument(*names.split(), help=help_text, **kwargs)

    def begin_group(self, title: str) -> None:
        self._group = self.add_argument_group(title)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def parse_flags(self, argv: list[str]) -> argparse.Namespace:
        namespace, unknown_arguments = self.parse_known_intermixed_args(argv)
        if not unknown_arguments:
            return namespace
        unknown_flags = [
            argument.partition("=")[0] for argument in unknown_arguments if argument.startswith("-")
        ]
        if not unknown_flags:
            self.error(f"unexpected argument {unknown_arguments[0]!r}")
        hint = suggest_choice(unknown_flags[0], self._option_string_actions)
        raise UsageError(f"unknown flag {unknown_flags[0]}.{hint}")

    def build_options(
        self, flags: argparse.Namespace, options_class: type[T], **overrides: Any
    ) -> T:
        """Return an `options_class` whose fields are the `flags` and `overrides` of the same names.

        `overrides` take precedence. A field keeps its default if its flag is None.
        """
        field_names = {field.name for field in dataclasses.fields(options_class)}  # type: ignore[arg-type]
        flag_values = {name: value for name, value in vars(flags).items() if value is not None}
        return options_class(
            **{name: flag_values[name] for name in field_names & flag_values.keys()} | overrides
        )


def parse_non_negative_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")
    return value


def parse_positive_float(text: str) -> float:
    if (value := parse_non_negative_float(text)) == 0:
        raise argparse.ArgumentTypeError(f"must be greater than 0; got {text!r}")
    return value


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)


def parse_percent(text: str) -> float:
    """Parse a percentage such as "5" or "5%", and return it as a fraction."""
    return parse_non_negative_float(text.removesuffix("%")) / 100
