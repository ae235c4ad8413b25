"""Defines the state of a case that is ready to be timed."""

from dataclasses import dataclass, field

from jaxbench.define.case import Case
from jaxbench.protocol import CaseMetadata
from jaxbench.worker.call import (
    CallEffects,
)
from jaxbench.worker.guards import programs
from jaxbench.worker.guards.check import OutputChecker
from jaxbench.worker.guards.inputs import InputFingerprint
from jaxbench.worker.guards.monitoring import Program
from jaxbench.worker.guards.tolerance import Tolerance
from jaxbench.worker.load.catalog import CatalogEntry
from jaxbench.worker.loop import (
    JIT_FUNCTION_TYPE,
    CallResult,
    Loop,
)
from jaxbench.worker.probes.backward import BackwardPass

_STATELESS_PACKAGES = ("jax", "jaxlib", "numpy", "scipy")


@dataclass
class PreparedCase:
    """A `Case` or a plain google_benchmark benchmark that is ready to be timed.

    A plain benchmark does its own setup, so `case`, `loop` and the fields that describe the first
    call keep their defaults.
    """

    entry: CatalogEntry
    metadata: CaseMetadata
    counters: dict[str, float] = field(default_factory=dict)
    # The amount of work in one call, for each counter that is reported as seconds per unit of work.
    # `CaseMetadata.work` holds the amounts for the counters that are reported as work per second.
    inverted_work: dict[str, float] = field(default_factory=dict)
    case: Case | None = None
    loop: Loop | None = None
    backward_pass: BackwardPass | None = None
    # Computed before any call could modify the inputs. Set only in the validation pass.
    input_fingerprint: InputFingerprint | None = None
    tolerance: Tolerance = Tolerance()  # noqa: RUF009 (immutable)
    checker: OutputChecker | None = None
    first_result: CallResult | None = None  # Reset to None when the loop starts, to free it.
    first_output_digest: str = ""  # Set only if later outputs should be compared with the first.
    first_programs: list[Program] = field(default_factory=list)  # Run by the first call.
    effects: CallEffects = field(default_factory=CallEffects)  # The first call's side effects.
    # True if the loop has carried or updated arguments, and they start without NaN or infinity.
    has_finite_initial_state: bool = False
    # A digest of the expected output. Set only in the validation pass, and never for a tuning
    # candidate.
    reference_digest: str = ""
    upload_seconds: float = 0
    # malloc's thresholds after the case's own setup, and before the harness's checks.
    malloc_thresholds: list[int] | None = None
    runs_on_host: bool = False  # True if the call has NumPy arguments and does not use JAX.
    # True if a plain benchmark's loop does not wait for its results.
    has_unawaited_work: bool = False

    def compute_counters(self, call_ns: float) -> dict[str, float]:
        """Return the declared counters, plus the seconds per unit of each `inverted_work` amount.

        `call_ns` is the time of one call.
        """
        return self.counters | {
            name: call_ns / 1e9 / work_per_call
            for name, work_per_call in self.inverted_work.items()
        }

    @property
    def gradient_loop(self) -> Loop | None:
        """The loop that runs the backward pass."""
        return self.backward_pass.loop if self.backward_pass else None

    @property
    def is_captured(self) -> bool:
        """Whether the case repeats a call or a statement of a script or a notebook."""
        return bool(self.case and self.case.is_captured)

    @property
    def was_called_by_script(self) -> bool:
        return bool(self.entry.descriptor.capture_key)

    @property
    def row_count(self) -> int:
        """The number of calls after which the arguments repeat."""
        return len(self.loop.rows) if self.loop else 1

    @property
    def is_pure(self) -> bool:
        """Whether the call is a `jax.jit` function that runs one XLA program and no other code."""
        is_single_jit = (
            self.loop
            and type(self.loop.call) is JIT_FUNCTION_TYPE
            and len(self.first_programs) == 1
        )
        return bool(is_single_jit) and programs.is_pure(self.first_programs[0])

    @property
    def may_be_periodic(self) -> bool:
        """Whether the work of a call can depend on earlier calls, so that slow calls may recur.

        False for a benchmark with a fixed iteration count, which repeats its setup instead.
        """
        if self.entry.get_option("iterations"):
            return False
        if not (loop := self.loop) or len(loop.rows) > 1 or loop.original_arguments:
            return True
        if self.is_pure:
            branch_primitives = {"cond", "while"} & programs.collect_primitive_names(
                self.first_programs[0]
            )
            return bool(loop.carry and branch_primitives)
        fn = getattr(loop.call, "func", loop.call)
        owner_type = type(getattr(fn, "__self__", fn))
        module = getattr(fn, "__module__", None) or getattr(owner_type, "__module__", "")
        return bool(loop.carry) or module.partition(".")[0] not in _STATELESS_PACKAGES
