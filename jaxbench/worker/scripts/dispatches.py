"""Sees the outputs of the programs that JAX dispatches, even if the caller discards them."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax._src import api, pjit
from jax._src.lib import jax_jit

from jaxbench.worker.guards.monitoring import Activity

# JAX calls a private hook, for `jax_debug_nans`, after each call of a cached program. Other calls
# pass through _SLOW_PATH. In a release without these, only the user's jitted functions are seen.
_SLOW_PATH = "_pjit_call_impl_python"
_set_hook: Callable[[Any], Any]
if hasattr(api, "_post_hook_state"):
    _set_hook = api._post_hook_state.set_global
elif hasattr(jax_jit, "global_state"):
    _set_hook = lambda hook: setattr(jax_jit.global_state(), "post_hook", hook)  # noqa: E731
else:
    _set_hook = lambda hook: None  # noqa: E731


class DispatchLog:
    """A context manager that keeps the outputs of the last `output_count` programs."""

    def __init__(self, output_count: int) -> None:
        self.outputs: deque[Any] = deque(maxlen=output_count)
        self.count = 0
        self._is_hook_free = not (jax.config.jax_debug_nans or jax.config.jax_debug_infs)  # type: ignore[attr-defined]

    def __enter__(self) -> "DispatchLog":
        self._call_uncached: Any = getattr(pjit, _SLOW_PATH, None)
        setattr(pjit, _SLOW_PATH, self._record_uncached_call)
        if self._is_hook_free:
            _set_hook(self._record_output)
        return self

    def __exit__(self, *_: object) -> None:
        setattr(pjit, _SLOW_PATH, self._call_uncached)
        if self._is_hook_free:
            _set_hook(None)

    def _record_uncached_call(self, *args: Any, **params: Any) -> Any:
        result = self._call_uncached(*args, **params)
        self._record_output(None, args, params, result[0])
        return result

    def _record_output(self, _fn: Any, _args: Any, _kwargs: Any, output: Any) -> None:
        self.outputs.append(output)
        self.count += 1


def list_pending_arrays(outputs: Iterable[Any]) -> list[Any]:
    """Return the arrays of those program `outputs` that are still being computed."""
    return Activity(recent_outputs=list(map(jax.tree.leaves, outputs))).list_pending_outputs()
