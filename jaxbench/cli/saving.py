"""Saves the samples of `ab` and `tune` when the measurement ends."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path

from jaxbench.errors import UsageError
from jaxbench.system.directories import get_cache_directory
from jaxbench.text import print_message


def try_final_save(
    save: Callable[[], None],
    success_message: str,
    is_required: bool,
    stop_error: BaseException | None,
) -> BaseException | None:
    """Call `save`, and return the exception to raise after the report is written, or None.

    `stop_error` is the exception that interrupted the measurement, if any, and takes precedence. A
    UsageError from `save` must not prevent the report: it is returned if `is_required` is True and
    `stop_error` is None, and is printed otherwise.
    """
    try:
        save()
        print_message(success_message)
    except UsageError as error:
        if is_required and not stop_error:
            return error
        print_message(str(error))
    return stop_error


def make_default_save_path(command: str) -> Path:
    directory = get_cache_directory() / "runs"
    directory.mkdir(exist_ok=True)
    return directory / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.json"
