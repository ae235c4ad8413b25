"""Run the `jaxbench` command, and map signals and exceptions to a message and an exit status."""

import os
import signal
import sys

# Exit status 1 is reserved for a negative result, such as a failed case, an exceeded regression
# threshold, or a bisection without a culprit.
EXIT_USAGE_ERROR, EXIT_INTERNAL_ERROR = 2, 70
_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received_signals: list[int] = []


def main() -> None:
    try:
        for signal_number in _TERMINATION_SIGNALS:
            # Do not handle a signal that is already ignored, such as SIGHUP under nohup.
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, _handle_termination_signal)
        # Block SIGCONT: system/clock.py detects a suspension by polling for that pending signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        # api/relaunch.py blocks SIGINT before it executes this program.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        from jaxbench.cli.dispatch import dispatch_command

        exit_status = dispatch_command(sys.argv[1:])
        sys.stdout.flush()
        _ignore_signals()
    except (Exception, KeyboardInterrupt) as error:
        _ignore_signals()
        from jaxbench.output import write_output

        exit_status, message = _describe_exit(error)
        for stream, text in ((sys.stdout, ""), (sys.stderr, message)):
            try:
                write_output(stream, text)
            except OSError:
                # Redirect `stream` to /dev/null, or Python's flush at exit would fail too.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_status)


def _handle_termination_signal(signal_number: int, frame: object) -> None:
    _received_signals.append(signal_number)
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


def _describe_exit(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for `error`."""
    import traceback

    from jaxbench.errors import UsageError
    from jaxbench.redaction import redact_message

    # An interrupted import may raise any exception, so check for a received signal first.
    if _received_signals or isinstance(error, KeyboardInterrupt):
        return 128 + (_received_signals or [signal.SIGINT])[0], "jaxbench: interrupted\n"
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE, ""
    if isinstance(error, OSError):
        path_suffix = f": {error.filename}" if error.filename else ""
        return EXIT_USAGE_ERROR, f"jaxbench: error: {error.strerror or error}{path_suffix}\n"
    if isinstance(error, UsageError):
        return EXIT_USAGE_ERROR, f"jaxbench: error: {redact_message(str(error))}\n"
    return EXIT_INTERNAL_ERROR, redact_message("".join(traceback.format_exception(error)))
