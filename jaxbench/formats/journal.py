"""Appends a run's finished rows to a log, so that SIGKILL does not lose them.

The journal is the run's JSON without the closing brackets, so the JSON parser reads it in the
same way as a truncated file.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from jaxbench.formats.destination import Destination
from jaxbench.formats.write_json import format_json_header, format_json_row
from jaxbench.output import write_output
from jaxbench.results.rows import Row, Run
from jaxbench.system.files import is_same_file


class Journal:
    """The file `<results_path>.journal`, to which each row is appended when it finishes."""

    def __init__(self, results_path: Path) -> None:
        self.path = results_path.with_name(f"{results_path.name}.journal")
        self._header_version: object = None
        self._stream: TextIO | None = None

    def append_rows(
        self, rows: Sequence[Row], header_version: object, build_run: Callable[[], Run]
    ) -> None:
        """Append `rows` to the journal.

        `header_version` is any value that changes when the run's context changes. Rewrite the whole
        journal from `build_run()` instead of appending if `header_version` differs from the
        previous call's, the previous call failed, or another job has replaced the file.
        """
        is_current, self._header_version = header_version == self._header_version, None
        destination = Destination(self.path)
        with destination.lock():
            if self._stream and is_current and is_same_file(self._stream.fileno(), self.path):
                write_output(self._stream, _format_rows(rows))
            else:
                self._close()
                run = build_run()
                destination.write(format_json_header(run.context) + _format_rows(run.rows))
                self._stream = self.path.open("a", encoding="utf-8")
        self._header_version = header_version

    def remove(self) -> None:
        """Delete the journal, unless another job has replaced the file."""
        if not self._stream or is_same_file(self._stream.fileno(), self.path):
            self.path.unlink(missing_ok=True)
        self._close()

    def _close(self) -> None:
        if self._stream:
            with suppress(OSError):  # if the disk is full, flushing the buffered rows fails
                self._stream.close()
        self._stream = None


def _format_rows(rows: Sequence[Row]) -> str:
    return "".join(f"{format_json_row(row)}," for row in rows)
