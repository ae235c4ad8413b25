"""Records which environment variables the user's code reads, even if it computes their names."""

import os
import sys
from types import FrameType
from typing import Any

from jaxbench.worker.load.redirect import is_user_file

_MAPPING_MODULES = ("os", "collections.abc", "_collections_abc")


class EnvironmentReadTracker(dict[str, Any]):
    """A dict whose keys are the environment variable names that the user's code has read.

    Each value is the encoded name. `start_tracking` makes this dict the key encoder of
    `os.environ`, so the first read of a name calls `__missing__`, and a repeated read costs only a
    dict lookup.
    """

    def start_tracking(self) -> None:
        self._encode_key, self._decode_key = os.environ.encodekey, os.environ.decodekey
        self._iterated_names: dict[str, str] = {}
        os.environ.encodekey, os.environ.decodekey = self.__getitem__, self._decode_name

    def _decode_name(self, encoded_name: Any) -> str:
        name = self._decode_key(encoded_name)
        self._iterated_names[name] = name
        return name

    def __missing__(self, name: str) -> Any:
        encoded_name = self._encode_key(name)
        # Iterating over the environment, as `os.environ.copy()` does, does not count as reading
        # `name`. Iteration looks up the same string object that `_decode_name` returned.
        if self._iterated_names.get(name) is name:
            return encoded_name
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__") in _MAPPING_MODULES:
            frame = frame.f_back
        if frame and is_user_file(frame.f_code.co_filename):
            self[name] = encoded_name
        return encoded_name
