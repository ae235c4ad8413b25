"""Defines the messages between the parent process and a worker.

Each request is addressed to one variant, which is one of the implementations that are compared. The
reply is the message that the request's docstring names, or a `Fault`. Messages are serialized as
JSON, because the parent and the worker may run different Python versions.
"""

import json
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Literal

from jaxbench.results.rows import COUNTER_BY_STAGE

BACKWARD_DIGEST_KEY = "backward pass"  # in `CaseMetadata.digests`, if that pass runs no Python code
SCRIPT_ROW = "script"  # the name and the `capture_key` of the row of a whole script
_TYPE_KEY = "\0type"
_MESSAGE_TYPES: dict[str, type] = {}


if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # dataclass_transform is new in Python 3.11, and a worker may run on 3.10
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """The base class of messages. Each subclass becomes a dataclass that a `Channel` can send."""

    def __init_subclass__(cls, frozen: bool = True) -> None:
        _MESSAGE_TYPES[cls.__name__] = dataclass(frozen=frozen)(cls)


class Channel(Connection):
    """A connection that serializes messages as JSON instead of pickling them."""

    def send(self, content: Any) -> None:
        text = json.dumps(
            content, default=lambda message: {_TYPE_KEY: type(message).__name__, **vars(message)}
        )
        self.send_bytes(text.encode())

    def recv(self) -> Any:
        def decode_message(fields: dict[str, Any]) -> Any:
            return (
                _MESSAGE_TYPES[fields.pop(_TYPE_KEY)](**fields) if _TYPE_KEY in fields else fields
            )

        return json.loads(self.recv_bytes(), object_hook=decode_message)


FaultKind = Literal[
    "skipped",  # the case requested a skip
    "wrong",  # the output failed the case's check
    "misdeclared",  # a guard found that the case would give a misleading measurement
    "raised",
    "crashed",
    "killed",  # by an external signal, so the case may not be the cause
    "timed_out",
    "refused",  # a usage error
    "unforkable",  # the bench file requires a new interpreter instead of a fork
    "bench_file",  # a file that was run as a script registers benchmarks
]


class Fault(Message):
    """The reply to a request that failed."""

    kind: FaultKind
    message: str
    variant_index: int = 0
    cause: str = ""  # the exception type, the exit status or signal, or "timeout"
    ends_process: bool = False
    max_error: float | None = None  # set if the output is wrong
    traceback: str = ""  # the stack frames in user code, which the parent prints


class Done(Message):
    pass


# Starting a worker


class Fork(Message):
    """Import `modules`, and fork a worker. Reply: `Forked`.

    The parent sends the new worker's socket descriptor immediately after this message.
    """

    modules: list[str]


class Forked(Message):
    pid: int
    is_usable: bool  # False if an import started threads, which a fork does not copy


class Revision(Message):
    """The directories that one side of a comparison imports its code from."""

    tree: str  # the root of the user's working tree
    checkout: str  # the root of the side's files; equals `tree` if the side is the working tree
    worktrees: list[str]  # the paths of all git worktrees of the repository
    # The bench file's directory in the working tree, if the bench file was copied from there.
    helper_directory: str | None = None
    # Maps each package or module name to the directories that contain it.
    source_directories: dict[str, list[str]] = field(default_factory=dict)
    # For a `saved:` side, the import roots of the packages that are restored from its snapshot.
    saved_roots: list[str] | None = None


class Script(Message):
    """A bench file and the settings to run it with."""

    file: str
    argv: list[str] = field(default_factory=list)
    # Axis values that replace those of the file.
    axes: dict[str, list[str]] = field(default_factory=dict)
    side_axes: list[str] = field(default_factory=list)  # the keys of `axes` that select a side
    cwd: str | None = None
    revision: Revision | None = None


class CaptureOptions(Message):
    """How to run a script that registers no benchmark, and whose calls are captured instead."""

    private_directory: str  # receives everything that the script writes
    timeout: float
    # The `capture_key` of each row that is required. None lists all rows.
    keys_by_name: dict[str, str] | None
    is_quiet: bool  # discard the script's output
    source: str = ""  # the translated code, if the file uses IPython's syntax
    cell_lines: list[int] = field(default_factory=list)  # where each notebook cell starts in it


class Load(Message):
    """Run the bench file up to its `main()`, or a script to its end. Reply: `Loaded`."""

    script: Script
    cache_directory: str | None  # the directory of JAX's compilation cache
    tracks_patches: bool  # record monkeypatches, to decide what can share a process
    capture_options: CaptureOptions | None = None


class CaseDescriptor(Message):
    """The properties of a case that are available before it runs."""

    name: str
    family: str
    axes: dict[str, str]
    # The next five fields are options of a plain google_benchmark family. The repetition, aggregate
    # and time options override the corresponding flags.
    repetitions: int | None = None
    report_aggregates_only: bool | None = None
    display_aggregates_only: bool | None = None
    min_seconds: float = 0
    fits_complexity: bool = False
    is_plain: bool = False  # a google_benchmark function that contains its own loop
    # A pytest test. It contains its own setup and loop, like a plain benchmark, but it is timed by
    # jaxbench instead of google_benchmark.
    is_test: bool = False
    capture_key: str = ""  # identifies a row of a script in each run of that script


class Loaded(Message):
    cases: list[CaseDescriptor]


class ProbeConfig(Message):
    """The quantities to measure in addition to wall time."""

    metric: str = "real_time"
    device_time: bool = False
    memory: bool = False
    roofline: bool = False
    cold: bool = False  # evict the caches before each call
    min_ceiling_timestamp: float = 0  # cached roofline ceilings older than this are remeasured
    ceilings_directory: str = ""  # where the roofline ceilings are cached


class Start(Message):
    """Start the JAX backend. Reply: `Started`."""

    device: str | None
    probe_config: ProbeConfig
    process_count: int  # the number of workers that use the device
    marker_file: str | None  # stores the running variant's index, to attribute a crash to a variant
    include_description: bool  # include the backend description in the reply
    has_candidates: bool  # tuning candidates will be added as variants that share one bench file


class Started(Message):
    backend: dict[str, Any]  # the device, versions, settings and threads, for the JSON context


class ScanCode(Message):
    """List the code that was loaded since the previous scan. Reply: `CodeScanned`."""

    includes_package_sizes: bool  # append each package's size in bytes to its version
    # Report a large data file that the code refers to in `data_digests`, even if the file has not
    # been read. If False, report it in `unhashed_files`.
    hashes_referenced_files: bool


class CodeScanned(Message):
    source_digests: dict[str, str]  # maps each of the user's code files to its digest
    data_digests: dict[str, str]  # maps each input data file to its digest; "" for a large file
    written_files: list[str]  # outputs, which are not input data even if a scan reported them
    package_versions: dict[str, str]
    module_files: dict[str, str | None]  # maps each newly imported installed module to its file
    environment_variable_names: list[str]  # the variables that user code has read
    unhashed_files: list[str]  # large files that user code refers to, but may not read


# Sampling a case


class Activate(Message):
    """Address later requests to the case `name`, and restore its settings. Reply: `Done`.

    The previously active case stays prepared, and its persistent loops stay open.
    """

    name: str


class Reset(Message):
    """Release the active case, and restore the settings that it changed. Reply: `WasReset`."""

    clears_jax_caches: bool


class WasReset(Message):
    is_clean: bool  # False if a case left a thread or other state that would affect the next case


class Prepare(Message):
    """Set up, compile and check the case `name`. Reply: `Ready`."""

    name: str
    cache_directory: str | None
    check: bool = False  # run the case's output check
    is_validation: bool = False  # set in the validation pass, and for a new tuning candidate
    is_repeat: bool = False  # an earlier validation has checked the first output and run the guards
    waits_for_lock: bool = False  # reply `Waiting` before and after the first call
    annotates_layers: bool = False  # add layer names to the metadata of the programs
    is_candidate: bool = False  # the case is a tuning candidate
    computes_digests: bool = False  # fill in `CaseMetadata.digests`
    # A directory that caches the result of `expect`, for reuse by cases with the same `expect`.
    reference_directory: str | None = None
    measures_compilation: bool = False  # the metric is compile time
    is_backward: bool = False  # `Open` enters the loop of the case's backward pass


class Waiting(Message):
    """An intermediate reply to `Prepare`. The worker blocks until it receives `Proceed`."""

    is_compiled: bool  # the first call has nothing left to compile


class Proceed(Message):
    """Continue the pending `Prepare`, and send its next reply."""

    # The (start, end) times of each period in which the worker was suspended, by the monotonic
    # clock.
    suspensions: list[tuple[float, float]]


class Ready(Message):
    has_output: bool
    is_fully_checked: bool  # the case's check passed, and covers all outputs
    max_error: float | None
    # `inputs_digest` and `reference_digest` are set only if `Prepare.is_validation` is set.
    inputs_digest: str
    reference_digest: str
    metadata: "CaseMetadata"
    # The remaining fields are set only for a tuning candidate.
    axis_values: dict[str, Any] = field(default_factory=dict)
    identity: str | None = None  # see `CallTraits.identity`
    input_bytes: int = 0


class SaveOutput(Message):
    """Save the output of the first call, or of a new call if the loop has run. Reply: `Done`."""

    directory: str
    # Also save how far the output moves when the inputs are rounded, which takes seven more calls.
    measures_deviations: bool = False


class CompareOutput(Message):
    """Compare the case's output with the output saved in `directory`. Reply: `Compared`.

    The case's output is selected as in `SaveOutput`.
    """

    directory: str
    baseline_label: str = "before"  # names the source of the saved output in `Compared.note`


class Compared(Message):
    verdict: Literal["equal", "differ", ""]  # "" if the outputs could not be compared
    note: str
    max_error: float | None = None


class Open(Message):
    """Enter the loop of the prepared case, and warm it up. Reply: `Opened`."""

    extra_seconds: float = 0  # lengthens the warm-up
    is_dry_run: bool = False  # make only the call that the loop guards need
    records_call_times: bool = False  # time individual calls, in addition to samples
    pattern: "CallPattern | None" = None  # from an earlier process, to outlast a slow start
    is_persistent: bool = False  # the loop may stay open while other cases are active
    # Before the first sample, verify that a call runs no code of another variant in the process.
    verifies_isolation: bool = False


class CallTraits(Message):
    """The properties of a variant's call that determine how it is timed."""

    hlo: str  # the canonical HLO text of the programs that the call runs
    may_be_stateful: bool = True  # a call may keep state for later calls
    # The remaining fields are used to decide whether the variants can share a process. They are set
    # only if `Load.tracks_patches` was set.
    process_settings: dict[str, str] = field(default_factory=dict)
    # Maps each monkeypatched name to a description of its value, or to None if the value is the
    # variant's own code.
    patches: dict[str, str | None] = field(default_factory=dict)
    # A digest of the program and its inputs. None if the call does more than run that program.
    identity: str | None = None
    # Every call causes page faults. This depends on all allocations of the process.
    has_page_faults: bool = False
    peak_buffer_bytes: float = 0  # the peak memory in XLA's buffer assignment
    # The call returns before its work completes, so that work would delay the next sample.
    leaves_async_work: bool = False


class Opened(Message):
    call_ns: float  # the elapsed time per call in the warm-up
    row_count: int = 1  # the number of calls after which the arguments repeat
    may_be_periodic: bool = False  # the work of a call may depend on earlier calls
    shares_inputs: bool = False  # the loop reuses the input buffers of another variant
    program_signature: str = ""  # a digest of the programs, which must be equal in every process
    traits: CallTraits | None = None  # set only in a validation pass
    # The peak resident size since `Prepare`, and the fraction of the accelerator's memory that the
    # process has reserved. Set only for the cases of `ab`.
    peak_resident_bytes: int = 0
    device_memory_fraction: float = 0
    # The case was measured when it was loaded. It takes no samples, and `Closed` has its times.
    is_recorded: bool = False
    # Set with `Open.records_call_times`, if the calls are too fast to time inside a sample.
    call_times_ns: list[float] = field(default_factory=list)


class WatchCalls(Message):
    """Time many consecutive calls in the open loop, to find their pattern. Reply: `CallPattern`."""

    seconds: float


class CallPattern(Message):
    """How the time of a call depends on the calls before it."""

    iteration_count: int
    mean_ns: float
    mean_cpu_ns: float
    elapsed_ns_per_iteration: float  # includes paused time
    # The number of consecutive calls whose mean is unbiased; 0 if a single call suffices.
    period_iterations: int = 0
    is_uneven: bool = False  # the recurring slow calls cost enough to be reported
    # The loop's first `slow_start_iterations` calls took longer than `min_slow_ns`.
    slow_start_iterations: int = 0
    min_slow_ns: float = 0
    call_times_ns: list[float] = field(default_factory=list)  # set only with a period


class TakeSamples(Message):
    """Time samples of open loops, in the order of `sample_specs`. Reply: `SamplesTaken`."""

    # Each item is (variant index, untimed iteration count, timed iteration count).
    sample_specs: list[tuple[int, int, int]]


class Sample(Message):
    """Consecutive iterations that were timed together."""

    iteration_count: int
    values: dict[str, float]  # each metric's value per iteration
    elapsed_ns_per_iteration: float  # includes paused time
    starved_fraction: float = 0  # the fraction of the time in which threads waited for a core
    call_times_ns: list[float] = field(default_factory=list)


class SamplesTaken(Message):
    samples: list[Sample]


class Close(Message):
    """Exit the loop. Reply: `Closed`.

    Loops that are not persistent must be closed in the reverse order of opening.
    """

    runs_probes: bool = False  # run the probes that `ProbeConfig` enables
    call_ns: float = 0  # the estimated wall time of a call; 0 if no sample was taken
    idle_process_count: int = 0  # the workers of other groups, which also use the device


class CaseMetadata(Message, frozen=False):
    """The check status, digests and other properties of one case in one variant."""

    fault: Fault | None = None
    check: str = "unchecked"  # the check status: "unchecked", "passed" or "wrong"
    compile_ns: float | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)  # the parts of `compile_ns`
    program: str | None = None  # a digest of the compiled programs
    backward_program: str | None = None  # the same for the backward pass, if the case declares one
    x64: bool = False  # the value of `jax_enable_x64`
    matmul_precision: str | None = None
    max_error: float | None = None
    output_types: str | None = None  # the floating-point dtypes of the output
    output_varies: bool = False  # the output of a call after the loop differed from the first
    # The number of consecutive calls that were timed to detect recurring slow calls.
    watched_calls: int | None = None
    is_guarded: bool = True  # False if the loop guards cannot monitor this JAX version
    notes: list[str] = field(default_factory=list)
    # Maps each rate counter, such as "bytes_per_second", to the amount of work in one call.
    work: dict[str, float] = field(default_factory=dict)
    # The digests of the program, the arguments and the captured values.
    digests: dict[str, str] = field(default_factory=dict)

    @property
    def error(self) -> str | None:
        """The fault message if the case failed, or else None."""
        return self.fault.message if self.fault and self.fault.kind != "skipped" else None

    @property
    def skip(self) -> str | None:
        """The reason if the case was skipped, or else None."""
        return self.fault.message if self.fault and self.fault.kind == "skipped" else None

    @property
    def compile_counters(self) -> dict[str, float]:
        """`compile_time` and its parts, in seconds. They are 0 if nothing was compiled."""
        counters = {
            name: round(self.stage_seconds.get(stage, 0), 6)
            for stage, name in COUNTER_BY_STAGE.items()
        }
        return counters | {"compile_time": round(sum(counters.values()), 6)}

    def set_compile_time(self, stage_seconds: dict[str, float]) -> None:
        self.stage_seconds = stage_seconds
        self.compile_ns = sum(stage_seconds.values()) * 1e9 or None

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Closed(Message):
    metadata: CaseMetadata
    counters: dict[str, float]
    runs_on_host: bool = False  # the call does not use JAX
    # The case changed state that another case in the process could read, other than JAX's settings.
    # Set only if `Load.tracks_patches` was set.
    changes_process: bool = False


# Timing plain benchmarks with google_benchmark


class BeginTable(Message):
    """Pass the plain benchmarks `names` to google_benchmark. Reply: `MachineContext`."""

    names: list[str]
    flags: list[str]
    is_dry_run: bool
    is_calibrated: bool  # iteration counts are chosen from the run time, instead of being fixed


class MachineContext(Message):
    context: dict[str, Any]  # the context object of google_benchmark's JSON


class NextRow(Message):
    """Make google_benchmark time its next case. Reply: `TableRow`."""


class TableRow(Message):
    rows: list[dict[str, Any]]  # google_benchmark JSON rows: the case, then any complexity fit
    metadata: CaseMetadata
    counters: dict[str, float] = field(default_factory=dict)
    call_times_ns: list[float] = field(default_factory=list)
    counter_units: dict[str, str] = field(default_factory=dict)
    binary_counters: list[str] = field(default_factory=list)  # counters with base-1024 prefixes


# Explaining a case


class Explain(Message):
    """Break down the time and memory of the prepared case. Reply: `Explained`."""

    wall_ns: float  # the wall time of a typical call
    hlo_file: str | None
    trace_directory: str | None


class Explained(Message):
    explanation: dict[str, Any]  # the entry for the case in the JSON output of `explain`
