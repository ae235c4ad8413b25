"""Intercepts the outermost jitted calls of a script.

A call is inspected only if it is a function's first call or if JAX lowers a new program for it, so
any other call stays cheap.
"""

import operator
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import MethodType
from typing import Any
from unittest.mock import patch

import jax
from jax._src import core

from jaxbench.worker.guards.monitoring import STAGE_BY_EVENT, CompilationLog
from jaxbench.worker.scripts.bindings import Bindings
from jaxbench.worker.scripts.calls import (
    JitCall,
    JitState,
    build_call_case,
    describe_call,
    find_outermost_call,
    has_donated_arrays,
    list_option,
)
from jaxbench.worker.scripts.captures import MAX_FUNCTION_ROWS, Capture, CaptureStore
from jaxbench.worker.scripts.dispatches import DispatchLog, list_pending_arrays
from jaxbench.worker.scripts.findings import Findings, Progress
from jaxbench.worker.scripts.frames import find_user_site
from jaxbench.worker.scripts.signatures import (
    Signature,
    get_function_name,
    list_code_objects,
)

_AHEAD_OF_TIME_METHODS = ("trace", "lower", "compile")


class RecordedJit:
    """A stand-in for `jitted`, the result of applying `jax.jit` or `jax.pmap` with `options`."""

    # `functools.wraps` copies `__dict__` to other functions, so it holds only that of `jitted`.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_state")

    def __init__(self, recorder: "JitRecorder", jitted: Any, options: dict[str, Any]) -> None:
        self._state = state = JitState(self, jitted, options)
        self.__call__ = _make_recorded_call(recorder, state)  # a closure is faster than a method
        self.__dict__.update(getattr(jitted, "__dict__", {}))
        self.__doc__, self.__module__ = jitted.__doc__, getattr(jitted, "__module__", "jax")

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state.jitted, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._state.jitted], 0)

    def __repr__(self) -> str:
        return repr(self._state.jitted)

    # `isinstance(fn, jax.stages.Wrapped)` does not see the attributes from `__getattr__`.
    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.jitted.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.jitted.trace(*args, **kwargs)


class _ThreadState:
    call: tuple[JitState, tuple[Any, ...], dict[str, Any]] | None = None  # the outermost one
    # The capture of `call`, and the leaves of the script's own arguments, which it may donate.
    pending_capture: tuple[Capture, list[list[Any]]] | None = None
    signatures: tuple[Signature, Signature] | None = None  # of its arguments and its variables


class _ThreadLocal(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()  # whose attributes are faster than a thread-local object's


def _make_recorded_call(recorder: "JitRecorder", state: JitState) -> Callable[..., Any]:
    jitted, local, store = state.jitted, recorder.local, recorder.store
    intervals, clear_outputs = recorder.log.intervals, recorder.dispatch_log.outputs.clear
    may_donate = any(list_option(state.options, f"donate_arg{kind}") for kind in ("nums", "names"))

    def call(*args: Any, **kwargs: Any) -> Any:
        thread = local.state
        if thread.call or not recorder.is_active:
            return jitted(*args, **kwargs)
        recorder.latest_output = None  # release the previous outputs, as the script may have done
        clear_outputs()
        thread.call, start_index = (state, args, kwargs), len(intervals)
        try:
            if state.is_new or (may_donate and store.shared_captures):
                recorder.inspect_call(is_lowered=False)
            recorder.latest_output = output = jitted(*args, **kwargs)
        except BaseException as error:
            if thread.pending_capture:
                thread.pending_capture[0].skip_for_error(error)
            raise
        finally:
            pending_capture = thread.pending_capture
            thread.call = thread.signatures = thread.pending_capture = None
        recorder.latest_function = state.name
        recorder.call_count += 1
        if pending_capture:
            recorder.finish_capture(*pending_capture, start_index)
        return output

    return call


class JitRecorder:
    """Adds a script's jitted calls to `store`, and its recompilations to `findings`.

    `exclude_time` returns a context for work that is not the script's. `on_captured` is called
    when a captured call has returned.
    """

    def __init__(
        self,
        store: CaptureStore,
        findings: Findings,
        exclude_time: Callable[[], AbstractContextManager[Any]],
        on_captured: Callable[[], None],
    ) -> None:
        self.store, self._findings = store, findings
        self._exclude_time, self._on_captured = exclude_time, on_captured
        self.local, self.is_active = _ThreadLocal(), True
        self._is_inspecting = False
        self.log = CompilationLog(lambda: self.is_active and not self._is_inspecting)
        self.dispatch_log = DispatchLog(1)
        self.call_count = 0
        self.latest_output: Any = None
        self.latest_function = ""
        self._compiled_wrappers: dict[int, RecordedJit] = {}
        self._latest_lowerings: dict[str, tuple[Any, Signature, Signature]] = {}  # by family name

    @property
    def thread(self) -> _ThreadState:
        return self.local.state

    def list_pending_arrays(self) -> list[Any]:
        return list_pending_arrays([self.latest_output, *self.dispatch_log.outputs])

    def read_progress(self) -> Progress:
        dispatch_count = self.dispatch_log.count + self.call_count
        is_pending = bool(self.list_pending_arrays())
        return Progress(dispatch_count, self.call_count, self.latest_function, is_pending)

    def list_patches(self) -> list[AbstractContextManager[Any]]:
        """Return the contexts in which the script's calls are intercepted."""
        jax.monitoring.register_event_duration_secs_listener(self._handle_event)  # type: ignore[arg-type]
        call_compiled = jax.stages.Compiled.__call__

        def record_compiled_call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.thread.call:
                return call_compiled(compiled, *args, **kwargs)
            if id(compiled) not in self._compiled_wrappers:
                is_donating = any(info.donated for info in jax.tree.leaves(compiled.args_info))
                options = {"donate_argnames": "any"} if is_donating else {}
                self._compiled_wrappers[id(compiled)] = RecordedJit(self, compiled, options)
            return self._compiled_wrappers[id(compiled)](*args, **kwargs)

        return [
            *(
                patch.object(jax, name, self._wrap_transformation(getattr(jax, name)))
                for name in ("jit", "pmap")
                if hasattr(jax, name)
            ),
            patch.object(jax.stages.Compiled, "__call__", record_compiled_call),
            self.dispatch_log,
        ]

    def _wrap_transformation(self, transformation: Any) -> Any:
        @wraps(transformation)
        def transform(*args: Any, **options: Any) -> Any:
            if not args and "fun" not in options:
                return partial(transform, **options)
            jitted = transformation(*args, **options)
            options = options | {"fun": transformation.__name__}
            return RecordedJit(self, jitted, options) if self.is_active else jitted

        transform.__module__ = "jax"  # so that it can be pickled
        return transform

    def _handle_event(self, event: str, seconds: float, **details: Any) -> None:
        if (stage := STAGE_BY_EVENT.get(event)) in (None, "trace") or not self.log.is_monitored():
            return
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if not self.thread.call and any(
            code.co_name in _AHEAD_OF_TIME_METHODS and "stages" in code.co_filename
            for code in codes
        ):
            return
        state = self.thread.call[0] if self.thread.call else None
        self._findings.record_compile_time(seconds, state.name if state else "")
        # While a function is traced, it may compile and run other programs on constants.
        if stage != "lower" or any(code.co_name.startswith("trace_to_jaxpr") for code in codes):
            return
        if not self.inspect_call(is_lowered=True) and not state:
            name = str(details.get("fun_name", ""))
            self._findings.record_eager_compilation(find_user_site(sys._getframe()), name)

    def inspect_call(self, is_lowered: bool) -> bool:
        """Capture the outermost call before it runs. Return False if there is no concrete call."""
        if not self.thread.call:
            return False
        state, args, kwargs = self.thread.call
        if not getattr(core, "trace_state_clean", lambda: True)():
            return False
        with self.inspect_script():
            if state.is_new or is_lowered:
                leaves = jax.tree.leaves((args, kwargs))
                if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                    return False
                state.is_new = False
                try:
                    self._capture_call(find_outermost_call(state, args, kwargs), is_lowered)
                except Exception as error:  # such as from a pytree's own methods
                    self._findings.record_capture_error(find_user_site(sys._getframe()), error)
            if has_donated_arrays(state.options, args):
                self.store.copy_shared_arrays()
        return True

    def inspect_script(self) -> AbstractContextManager[Any]:
        """Return a context whose time and compilations are not the script's."""
        stack: Any = self._exclude_time()
        stack.enter_context(patch.object(self, "_is_inspecting", True))
        return stack

    def finish_capture(
        self, capture: Capture, original_leaves: list[list[Any]], start_index: int
    ) -> None:
        capture.stage_seconds = self.sum_stage_seconds(start_index)
        capture.donated_indices = [
            index
            for index, leaves in enumerate(original_leaves)
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves)
        ]
        self._on_captured()

    def sum_stage_seconds(self, start_index: int = 0) -> dict[str, float]:
        """Return the time of each stage of compilation since `log.intervals[start_index]`."""
        return CompilationLog(bool, self.log.intervals[start_index:]).sum_seconds_by_stage()

    def _capture_call(self, call: JitCall, is_lowered: bool) -> None:
        assert self.thread.call
        state = self.thread.call[0]
        if isinstance(call.fn, jax.stages.Compiled):
            module = call.fn.runtime_executable().hlo_modules()[0]  # type: ignore[union-attr]
            name, code = module.name.removeprefix("jit_"), (module.name,)
        else:
            name, code = get_function_name(call.fn), list_code_objects(call.fn)
        key = code, repr(state.options)
        family = self.store.get_family(key, name, MAX_FUNCTION_ROWS, call.wrapper)
        state.name = family.name
        # A first call is inspected twice. In between, tracing may change the function's variables.
        if not self.thread.signatures:
            bindings, arguments = Bindings({"function": call.fn}), describe_call(call)
            self.thread.signatures = arguments, Signature().add_bindings(bindings)
            signature = arguments.add_bindings(bindings)
            if (capture_key := self.store.add_variant(family, signature)) is not None:
                capture = self._create_capture(call, signature, bindings, capture_key)
                self.store.add_capture(family, capture)
        if is_lowered:
            self._record_lowering(family.name, call.wrapper, *self.thread.signatures)

    def _create_capture(
        self, call: JitCall, signature: Signature, bindings: Bindings, key: str
    ) -> Capture:
        values = [value for key, value in call.arguments.items() if key not in call.static_keys]
        static_values = {key: call.arguments[key] for key in call.static_keys}
        make_case = partial(build_call_case, call.fn, list(call.arguments), static_values)
        capture = Capture(signature, bindings, make_case, values, key)
        self.thread.pending_capture = capture, list(map(jax.tree.leaves, values))
        return capture

    def _record_lowering(
        self, name: str, wrapper: Any, arguments: Signature, variables: Signature
    ) -> None:
        if name in self._latest_lowerings:
            old_wrapper, old_arguments, old_variables = self._latest_lowerings[name]
            is_anew = old_wrapper is not wrapper
            cause = old_arguments.describe_change(arguments) or (
                "it is jitted anew each time; apply jit once, outside the loop"
                if is_anew
                else "JAX's settings or caches changed"
            )
            is_other_function = is_anew and old_variables != variables
            site = find_user_site(sys._getframe())
            self._findings.record_recompilation(site, name, cause, is_other_function)
        self._latest_lowerings[name] = wrapper, arguments, variables


def unwrap_jit(value: Any) -> Any:
    return value._state.jitted if type(value) is RecordedJit else value
