"""Decide whether to use color, and report progress on standard error."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jaxbench.redaction import redact_secrets
from jaxbench.text import print_message

STATUS_INTERVAL_SECONDS = 30


def should_use_color(is_terminal: bool) -> bool:
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Progress:
    """A progress bar that redraws only on an update, so it uses no CPU while a case is timed.

    If standard error is not a terminal, the status is printed every STATUS_INTERVAL_SECONDS.
    """

    def __init__(self) -> None:
        self._bar: Any = None
        self._start_time = time.monotonic()
        self._description, self._is_done = "starting", threading.Event()
        if sys.stderr.isatty():
            from rich import console, progress, table

            label_column = table.Column(no_wrap=True, overflow="ellipsis", max_width=48)
            self._bar = progress.Progress(
                progress.BarColumn(24),
                progress.TextColumn("{task.fields[remaining_time]}"),
                progress.TextColumn("{task.description}", markup=False, table_column=label_column),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("starting", total=1, remaining_time="")

    def __enter__(self) -> "Progress":
        if self._bar:
            self._bar.start()
        else:
            threading.Thread(target=self._print_statuses, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_done.set()
        if self._bar:
            self._bar.stop()

    def _print_statuses(self) -> None:
        while not self._is_done.wait(STATUS_INTERVAL_SECONDS):
            with suppress(OSError):  # the main thread reports a closed stream
                print_message(
                    f"after {time.monotonic() - self._start_time:.0f} s: {self._description}"
                )

    def show_status(self, fraction: float, description: str) -> None:
        """Redraw the bar with `description` and the `fraction` of the work that is complete."""
        self._description = description
        if self._bar:
            remaining_seconds = round(
                (time.monotonic() - self._start_time) * max(0, 1 / (fraction or 1) - 1)
            )
            remaining_text = (
                f"{remaining_seconds // 60}:{remaining_seconds % 60:02} left" if fraction else ""
            )
            self._bar.update(
                self._task,
                completed=fraction,
                description=redact_secrets(description),
                remaining_time=remaining_text,
            )
            self._bar.refresh()

    @contextmanager
    def hide_bar(self) -> Iterator[None]:
        if self._bar:
            self._bar.stop()
        yield
        if self._bar:
            self._bar.start()
