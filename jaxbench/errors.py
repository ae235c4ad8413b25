"""Define the exceptions that are reported to the user."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """An invalid argument or unreadable input, for which the CLI exits with status 2.

    The message names the cause and any remedy.
    """


class CaseError(Exception):
    """A failure of the function passed to `measure`, `explain` or `tune`.

    The function raised, crashed, timed out, was skipped or returned a wrong output.
    """


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence for an error message that suggests the closest of `choices` to `value`.

    If no choice is close, the sentence lists the first 12 choices. It starts with a space, and is
    empty if `choices` is empty.
    """
    candidates = list(dict.fromkeys(choices))
    if close_matches := difflib.get_close_matches(value, candidates, n=1):
        return f" Did you mean {close_matches[0]}?"
    if not candidates:
        return ""
    return f" Choose from: {', '.join(candidates[:12])}{', ...' if len(candidates) > 12 else '.'}"
