"""Write text with its secrets redacted. All text output passes through these functions."""

import sys
from typing import TextIO

from jaxbench.redaction import redact_secrets


def write_output(stream: TextIO, text: str) -> None:
    """Write `text` to `stream` with secrets redacted, and flush it."""
    stream.write(redact_secrets(text))
    stream.flush()


def write_stdout(text: str) -> None:
    write_output(sys.stdout, text)


def write_stderr(text: str) -> None:
    write_output(sys.stderr, text)
