"""Serves the row of a whole script, which was measured once, when the worker loaded it."""

from collections.abc import Callable
from dataclasses import replace

from jaxbench import protocol
from jaxbench.protocol import SCRIPT_ROW, Closed, Fault, Message


class ScriptRow:
    """Handles the requests for the row whose outcome is `result`."""

    def __init__(
        self, result: Closed | Fault, notes: list[str], clean_up: Callable[[], None]
    ) -> None:
        self._clean_up = clean_up
        self._result, self._notes, self._is_active = result, notes, False

    def handle_request(self, request: Message) -> Message | None:
        """Return the reply to `request`, or None if it does not concern this row."""
        result = self._result
        if isinstance(request, protocol.Prepare | protocol.Activate):
            self._is_active = request.name == SCRIPT_ROW
        if not self._is_active:
            return None
        if isinstance(result, Fault):
            return result if isinstance(request, protocol.Prepare) else None
        match request:
            case protocol.Prepare():
                result.metadata.notes += self.take_notes()
                return protocol.Ready(False, False, None, "", "", result.metadata)
            case protocol.Open():
                traits = protocol.CallTraits("", may_be_stateful=False)
                return protocol.Opened(
                    result.counters["real_time"], traits=traits, is_recorded=True
                )
            case protocol.Close():
                return result
        return None

    def finish_request(self, reply: Message) -> Message:
        """Delete the files that a repeated statement has created, and return the reply to send.

        The script's own call has succeeded, so an exception in a repetition only skips the row.
        """
        self._clean_up()
        if isinstance(reply, Fault) and reply.kind == "raised" and not self._is_active:
            message = f"it cannot be repeated: {reply.message}"
            return replace(reply, kind="skipped", message=message, traceback="")
        return reply

    def take_notes(self) -> list[str]:
        """Return the findings once: for this row or, if it failed or is omitted, for the next."""
        notes, self._notes = self._notes, []
        return notes
