"""Tests that `ab` times both sides in one process where possible, and still detects differences.

Each bench file or library defines `NEW`, which is false in the commit and true in the working tree.
The timed functions sleep to control their duration. A test that checks whether a row was timed in a
shared process does so after it has checked the verdicts.
"""

import json
import re
import shutil
import subprocess
import textwrap
from collections import defaultdict
from dataclasses import dataclass

import pytest
from conftest import HEADER, run_jaxbench
from repositories import create_commit

PRELUDE_SOURCE = """
X = np.arange(256, dtype=np.float32)


def register_case(name, factory):
    jb.register(factory, name=name)


def register_host_case(name, fn, *args):
    register_case(name, lambda: jb.Case(fn, *args, jit=False))
"""


@dataclass
class AbRunResult:
    """The console output, exit status and rows (by name) of one `ab` run."""

    text: str
    status: int
    rows: dict

    def assert_process_sharing(self, *names, is_shared):
        """Assert that the rows in `names` shared a process if and only if `is_shared` is true."""
        shared_by_name = {name: self.rows[name]["shared_process"] for name in names}
        assert shared_by_name == dict.fromkeys(names, is_shared), self.text
        assert ("in one process" if is_shared else "in separate processes") in self.text


def run_ab(directory, *side_flags):
    """Run `ab` in `directory` with `side_flags`, or against HEAD if there are none.

    Bench files receive `directory` as `sys.argv[1]`, so that both sides can write logs there. The
    before side runs in a checkout, which is a different directory.
    """
    flags = ["--tolerance", 200, "--save", directory / "saved.json"]
    side_flags = side_flags or ("--before", "git:HEAD")
    result = run_jaxbench("ab", "bench.py", *side_flags, *flags, "--", directory, cwd=directory)
    assert result.returncode in (0, 1) and result.stdout, result.stderr
    saved_run = json.loads((directory / "saved.json").read_text())
    rows = {row["name"]: row for row in saved_run["rows"]}
    return AbRunResult(" ".join(result.stdout.split()), result.returncode, rows)


def make_bench_source(body, is_new):
    return f"{HEADER}NEW = {is_new}\n{PRELUDE_SOURCE}{textwrap.dedent(body)}"


def create_versions(directory, make_files):
    """Commit `make_files(False)`, and write `make_files(True)` to the working tree.

    `make_files(is_new)` returns the text of each file by path.
    """
    create_commit(directory, "before", make_files(False))
    for name, text in make_files(True).items():
        (directory / name).write_text(text)


def assert_failure_side(row, side, cause):
    """Assert that the note of `row` names only `side`, and contains `cause`."""
    assert re.findall(r"(before|after|both sides): ", row["note"]) == [side], row
    assert cause in row["note"], row


def assert_only_after_is_wrong(report, name="f"):
    assert (report.rows[name]["verdict"], report.status) == ("wrong", 1), report.text
    assert_failure_side(report.rows[name], "after", "wrong output")


# Process and input sharing

SHARED_INPUT_SOURCE = """
import google_benchmark as gb

STATE = np.zeros(4)


def log_call(name, new, x):
    with open(f"{sys.argv[1]}/{name}.log", "a") as log:
        print(os.getpid(), int(new), x.unsafe_buffer_pointer(), file=log)
    time.sleep(0.008 if new else 0.0002)
    return x


def make_input_writer(is_faulty):
    calls = []

    def fn(x):
        calls.append(time.sleep(0.001))
        # Write only in later calls, so that both sides' first outputs and arguments are equal.
        if is_faulty and len(calls) > 3:
            x[0] = 1
        assert is_faulty or not x.any(), "the other side modified x"
        return len(x)

    return fn


def kernel(new=NEW):
    return jb.Case(lambda x: log_call("kernel", new, x), jnp.asarray(X), jit=False)


def before_writes(new=NEW):
    return jb.Case(make_input_writer(not new), np.zeros(4), jit=False)


def after_writes(new=NEW):
    return jb.Case(make_input_writer(new), STATE, jit=False)


def plain(state):
    new, x = state.range(0) if NEW is None else NEW, jnp.asarray(X)
    while state:
        log_call("plain", new, x)


for family in (kernel, before_writes, after_writes):
    jb.register(jb.args_product(new=[0, 1])(family) if NEW is None else family)
if NEW is None:
    plain = gb.option.arg_name("new")(gb.option.dense_range(0, 1)(plain))
gb.register(plain)
"""


def read_buffer_addresses(log_path):
    """Return one set of input buffer addresses for each process that called both sides.

    A set holds the address from each side's last call, so it has one element if the sides used the
    same buffer.
    """
    addresses_by_pid = defaultdict(dict)
    for pid, side, address in map(str.split, log_path.read_text().splitlines()):
        addresses_by_pid[pid][side] = address
    return [
        set(addresses.values()) for addresses in addresses_by_pid.values() if len(addresses) == 2
    ]


@pytest.mark.parametrize("side_kind", ["git", "file", "axis"])
def test_sides_differing_only_in_python_code_share_process_and_input(tmp_path, side_kind):
    create_versions(
        tmp_path,
        lambda is_new: {
            "bench.py": make_bench_source(
                SHARED_INPUT_SOURCE, None if side_kind == "axis" else is_new
            )
        },
    )
    # Importing Mosaic GPU sets environment variables, which must not prevent sharing.
    old_source = f"import jax.experimental.mosaic.gpu{SHARED_INPUT_SOURCE}"
    (tmp_path / "old.py").write_text(make_bench_source(old_source, False))
    arguments_by_kind = {"git": ["git:HEAD"], "file": ["file:old.py"]}
    arguments_by_kind["axis"] = ["axis:new=0", "--after", "axis:new=1"]
    report = run_ab(tmp_path, "--before", *arguments_by_kind[side_kind])
    assert {name: row["verdict"] for name, row in report.rows.items()} == {
        **dict.fromkeys(["kernel", "plain"], "slower"),
        **dict.fromkeys(["before_writes", "after_writes"], "same"),
    }, report.text

    report.assert_process_sharing("kernel", "plain", is_shared=True)
    assert len(read_buffer_addresses(tmp_path / "plain.log")) > 1
    address_sets = read_buffer_addresses(tmp_path / "kernel.log")
    assert len(address_sets) > 1
    assert all(len(addresses) == 1 for addresses in address_sets)


def test_sides_with_different_environment_variables_do_not_share_process(tmp_path):
    body = 'register_case("f", lambda: jb.Case(lambda x: x + NEW, X, expect=lambda: X))'
    (tmp_path / "bench.py").write_text(make_bench_source(body, "'INJECTED' in os.environ"))
    report = run_ab(tmp_path, "--after", "env:INJECTED=1")
    assert_only_after_is_wrong(report)
    report.assert_process_sharing("f", is_shared=False)


# Programs that did not change

UNCHANGED_PROGRAMS_SOURCE = """
def sleep_if_new():
    if NEW:
        time.sleep(0.005)


class SlowHashOptions:
    def __hash__(self):
        sleep_if_new()
        return 1

    def __eq__(self, other):
        return type(other).__name__ == "SlowHashOptions"


@jax.tree_util.register_pytree_node_class
class SlowFlattenBox:
    def __init__(self, x):
        self.x = x

    def tree_flatten(self):
        sleep_if_new()
        return [self.x], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def sleep_on_host(x):
    time.sleep(0.015 * NEW)
    return x


def run_long_program(x):
    for index in range(40):
        x = jnp.cumsum(jnp.sin(x + index)) / 256
    return x


jit_sine = jax.jit(lambda x: jnp.sin(x))
register_case("hash", lambda: jb.Case(lambda x, options: x + 1, X, SlowHashOptions(), static=1))
register_case("flatten", lambda: jb.Case(lambda box: box.x + 1, SlowFlattenBox(X)))
register_case(
    "wrapper", lambda: jb.Case(lambda x: sleep_if_new() or jit_sine(x), jnp.asarray(X), jit=False)
)
register_case("callback", lambda: jb.Case(lambda x: jax.pure_callback(sleep_on_host, x, x), X))
register_case("long_program", lambda: jb.Case(run_long_program, X))
register_case(
    "donated", lambda: jb.Case(lambda x: x * 1.0001, X * 0, **({"carry": 0} if NEW else {}))
)
"""


@pytest.fixture(scope="module")
def unchanged_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unchanged")
    create_versions(
        directory, lambda is_new: {"bench.py": make_bench_source(UNCHANGED_PROGRAMS_SOURCE, is_new)}
    )
    return run_ab(directory)


@pytest.mark.parametrize("name", ["hash", "flatten", "wrapper", "callback"])
def test_python_overhead_is_detected_when_program_is_unchanged(unchanged_report, name):
    row = unchanged_report.rows[name]
    assert row["verdict"] == "slower", unchanged_report.text
    assert row["after_ns"] > 4e6


def test_row_has_ratio_when_only_one_side_donates_its_buffer(unchanged_report):
    assert unchanged_report.rows["donated"]["ratio"], unchanged_report.text


def test_sides_do_not_share_compilation_cache(unchanged_report):
    row = unchanged_report.rows["long_program"]
    assert row["program_changed"] is False
    assert 1 / 4 < row["after_compile_ns"] / row["before_compile_ns"] < 4
    # A cache hit would take less than 50 ms.
    assert min(row["before_compile_ns"], row["after_compile_ns"]) > 5e7
    unchanged_report.assert_process_sharing("long_program", is_shared=True)


# Side effects after loading

LATE_EFFECTS_SOURCE = """
import copyreg, itertools, pickle
from fractions import Fraction
import google_benchmark as gb


def import_while_tracing(x):
    import while_tracing

    return x + while_tracing.NEW


def import_while_calling(call_counter=itertools.count()):
    import while_calling

    assert while_calling.NEW == NEW, "imported the other side's module"
    if next(call_counter) > 3:
        import after_several_calls

        assert after_several_calls.NEW == NEW, "imported the other side's module"
    time.sleep(0.008 if while_calling.NEW else 0.0002)
    return 1


def make_setting_case(is_enabled):
    def fn():
        time.sleep(0.001)
        assert (jax.config.jax_numpy_rank_promotion == "warn") == is_enabled, "setting leaked"
        return 1

    if is_enabled:
        jax.config.update("jax_numpy_rank_promotion", "warn")
    return jb.Case(fn, jit=False)


register_case("before_sets", lambda: make_setting_case(not NEW))
register_case("after_sets", lambda: make_setting_case(NEW))
register_case("traced", lambda: jb.Case(import_while_tracing, X, expect=lambda: X))
register_host_case("called", import_while_calling)


def reduce_fraction(fraction):
    time.sleep(0.008 if NEW else 0.0002)
    return int, ()


def pickle_fraction():
    return len(pickle.dumps(Fraction(1)))


copyreg.pickle(Fraction, reduce_fraction)
register_host_case("registry", pickle_fraction)


@gb.register
@gb.option.iterations(20)
def plain_registry(state):
    while state:
        pickle_fraction()
"""


@pytest.fixture(scope="module")
def late_effects_report(tmp_path_factory):
    def make_files(is_new):
        modules = ["while_tracing.py", "while_calling.py", "after_several_calls.py"]
        return {"bench.py": make_bench_source(LATE_EFFECTS_SOURCE, is_new)} | dict.fromkeys(
            modules, f"NEW = {is_new}"
        )

    directory = tmp_path_factory.mktemp("late")
    create_versions(directory, make_files)
    return run_ab(directory)


def test_module_imported_while_tracing_is_isolated_per_side(late_effects_report):
    assert_only_after_is_wrong(late_effects_report, "traced")


def test_module_imported_in_timed_call_is_isolated_per_side(late_effects_report):
    assert late_effects_report.rows["called"]["verdict"] == "slower", late_effects_report.text


@pytest.mark.parametrize("name", ["before_sets", "after_sets"])
def test_setting_changed_by_family_is_isolated_per_side(late_effects_report, name):
    assert late_effects_report.rows[name]["verdict"] == "same", late_effects_report.text


def test_rows_that_call_other_side_through_registry_do_not_share_process(late_effects_report):
    report, names = late_effects_report, ["registry", "plain_registry/iterations:20"]
    assert [report.rows[name]["verdict"] for name in names] == ["slower"] * 2, report.text
    report.assert_process_sharing(*names, is_shared=False)
    report.assert_process_sharing("called", is_shared=True)
    # The ratio is large enough for the cross-check too, which would give another reason.
    assert "a side would call the other side's reduce_fraction" in report.text


# Side effects during loading. Each test needs a separate run, because its side effect disables
# process sharing for every row. `has_change()` is true only on the after side, unless one side's
# state leaks to the other. If it is true, the output is wrong, which ends the run immediately.

CHANGE_DETECTION_SOURCE = f"""{HEADER}
import lib

X = np.float32([1, 2])
jb.register(lambda: jb.Case(lambda x: x + bool(lib.has_change()), X, expect=lambda: X), name="f")
"""
IMPORT_SIDE_EFFECTS = {
    "jax_setting": """
        if NEW:
            jax.config.update("jax_default_matmul_precision", "highest")
        has_change = lambda: jax.config.jax_default_matmul_precision == "highest"
    """,
    "jax_function": """
        if NEW:
            jnp.cbrt = lambda x: None
        has_change = lambda: jnp.cbrt(8.0) is None
    """,
    "numpy_function_on_before_side": """
        if not NEW:
            np.hamming = lambda n: None
        has_change = lambda: np.hamming(3) is not None
    """,
    "method": """
        if NEW:
            np.poly1d.deriv = lambda self: None
        has_change = lambda: np.poly1d([1, 2]).deriv() is None
    """,
    "scalar_in_newly_imported_module": """
        import tabnanny
        if NEW:
            tabnanny.verbose = 1
        has_change = lambda: tabnanny.verbose
    """,
    "same_attribute_on_both_sides": """
        np.hamming = lambda n: NEW
        has_change = lambda: np.hamming(3)
    """,
    "thread": """
        import threading
        if NEW:
            threading.Thread(target=time.sleep, args=[999], name="injected", daemon=True).start()
        has_change = lambda: any(thread.name == "injected" for thread in threading.enumerate())
    """,
    "pytree_node_registration": """
        from fractions import Fraction
        jax.tree_util.register_pytree_node(Fraction, lambda f: ([NEW], f), lambda f, _: f)
        has_change = lambda: jax.tree.leaves(Fraction(1))[0]
    """,
    "absl_flag_definition": """
        from absl import flags
        flags.DEFINE_bool("injected", NEW, "help")
        has_change = lambda: flags.FLAGS["injected"].default
    """,
}


def make_library_source(body, is_new):
    return f"{HEADER}NEW = {is_new}\n{textwrap.dedent(body)}"


@pytest.mark.parametrize("name", IMPORT_SIDE_EFFECTS)
def test_import_side_effects_are_isolated_per_side(tmp_path, name):
    create_versions(
        tmp_path,
        lambda is_new: {
            "bench.py": CHANGE_DETECTION_SOURCE,
            "lib.py": make_library_source(IMPORT_SIDE_EFFECTS[name], is_new),
        },
    )
    report = run_ab(tmp_path)
    assert_only_after_is_wrong(report)
    report.assert_process_sharing("f", is_shared=False)


@pytest.mark.parametrize("on_both_sides", [True, False])
def test_environment_variable_set_before_jax_import_takes_effect(
    tmp_path, monkeypatch, on_both_sides
):
    def make_files(is_new):
        preamble = "import os\n"
        if is_new or on_both_sides:
            preamble += 'os.environ["JAX_ENABLE_X64"] = "1"\n'
        # Check the dtype at import time, before the harness can set a case's x64 mode.
        body = f"assert (jnp.ones(1).dtype == np.float64) == {on_both_sides or is_new}"
        return {
            "bench.py": preamble + CHANGE_DETECTION_SOURCE,
            "lib.py": make_library_source(f"{body}\nhas_change = lambda: NEW", is_new),
        }

    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    create_versions(tmp_path, make_files)
    report = run_ab(tmp_path)
    assert_only_after_is_wrong(report)
    if not on_both_sides:
        report.assert_process_sharing("f", is_shared=False)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_each_side_loads_its_native_library(tmp_path):
    # In a shared process, `has_change` in both libraries would resolve `version` to the library
    # that was loaded first.
    loader_source = """
        import ctypes
        path = os.path.join(os.path.dirname(__file__), "libinjected.so")
        has_change = ctypes.CDLL(path, ctypes.RTLD_GLOBAL).has_change
    """

    def make_files(is_new):
        source = (
            f"int version(void) {{ return {is_new:d}; }} "
            "int has_change(void) { return version(); }"
        )
        command = ["cc", "-shared", "-fPIC", "-o", "libinjected.so", "-xc", "-"]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
        return {
            "bench.py": CHANGE_DETECTION_SOURCE,
            "lib.py": make_library_source(loader_source, None),
        }

    create_versions(tmp_path, make_files)
    report = run_ab(tmp_path)
    assert_only_after_is_wrong(report)
    report.assert_process_sharing("f", is_shared=False)


# Faults

FAULTS_SOURCE = """
import ctypes
from pathlib import Path


def register_faulty_case(name, is_faulty, should_fail, fault):
    def fn():
        time.sleep(0.0003)
        if is_faulty:
            log = Path(sys.argv[1], f"{name}.log")
            with log.open("a") as file:
                print(os.getpid(), file=file)
            if should_fail(log.read_text().split()):
                fault()
        return 1

    register_host_case(name, fn)


def has_many_calls(caller_pids):
    return len(caller_pids) > 40


def is_later_process(caller_pids):
    return caller_pids[0] != caller_pids[-1] and caller_pids.count(caller_pids[-1]) > 3


def crash():
    ctypes.string_at(0)


register_host_case("first", time.sleep, 0.008 if NEW else 0.0002)
for side, is_faulty in dict(before=not NEW, after=NEW).items():
    register_faulty_case(f"{side}_crashes_after_many_calls", is_faulty, has_many_calls, crash)
    register_faulty_case(f"{side}_crashes_in_later_process", is_faulty, is_later_process, crash)
    register_faulty_case(f"{side}_raises", is_faulty, has_many_calls, lambda: 1 / 0)
register_host_case("last", time.sleep, 0.008 if NEW else 0.0002)
"""


@pytest.fixture(scope="module")
def faults_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    create_versions(
        directory, lambda is_new: {"bench.py": make_bench_source(FAULTS_SOURCE, is_new)}
    )
    return run_ab(directory)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crashes_after_many_calls", "SIGSEGV"),
        ("crashes_in_later_process", "SIGSEGV"),
        ("raises", "ZeroDivisionError"),
    ],
)
def test_fault_is_attributed_to_failing_side(faults_report, side, fault, cause):
    row = faults_report.rows[f"{side}_{fault}"]
    assert row["verdict"] == "failed", faults_report.text
    assert_failure_side(row, side, cause)


def test_other_rows_are_measured_after_fault(faults_report):
    verdicts = [faults_report.rows[name]["verdict"] for name in ("first", "last")]
    assert (verdicts, faults_report.status) == (["slower", "slower"], 1), faults_report.text


# A JAX version without the private names that jaxbench uses

PRIVATE_NAMES = ["_pjit_call_impl_python", "batched_device_put", "PjitFunctionCache"]
HIDDEN_NAMES_SOURCE = """
from jax._src import pjit
from jax._src.interpreters import pxla
from jax._src.lib import xla_client

# Hide the names from every caller except JAX itself.
for module in (pjit, pxla, xla_client._xla):

    class NameHidingModule(type(module)):
        def __getattribute__(self, name):
            if name in HIDDEN_NAMES and not sys._getframe(1).f_globals["__name__"].startswith(
                "jax."
            ):
                raise AttributeError(name)
            return super().__getattribute__(name)

        def __setattr__(self, name, value):
            if name not in UNUSED_NAMES:  # JAX keeps calling the original
                super().__setattr__(name, value)

    if HIDDEN_NAMES or UNUSED_NAMES:
        module.__class__ = NameHidingModule

jit_sine = jax.jit(lambda x: jnp.sin(x))


def sleep_then_sine(x):
    time.sleep(0.008 if NEW else 0.0002)
    return jit_sine(x)


register_case("correct", lambda: jb.Case(lambda x: x + x, X, expect=lambda: 2 * X))
register_case(
    "sleep", lambda: jb.Case(sleep_then_sine, jnp.asarray(X), jit=False, expect=lambda: np.sin(X))
)
register_case("wrong", lambda: jb.Case(lambda x: x + NEW, X, expect=lambda: X))
"""


def make_files_hiding_names(hidden_names, is_new, unused_names=()):
    return {
        "bench.py": make_bench_source(
            f"HIDDEN_NAMES, UNUSED_NAMES = {hidden_names}, {unused_names}\n{HIDDEN_NAMES_SOURCE}",
            is_new,
        )
    }


@pytest.mark.parametrize(
    ("name", "is_present"),
    [("PjitFunctionCache", False), ("_pjit_call_impl_python", True), ("batched_device_put", True)],
)
def test_run_marks_cases_unguarded_if_private_jax_name_is_missing_or_unused(
    tmp_path, name, is_present
):
    files = make_files_hiding_names(
        [] if is_present else [name], True, [name] if is_present else []
    )
    (tmp_path / "bench.py").write_text(files["bench.py"])
    flags = ["--benchmark_format=json", "--benchmark_min_time=3x"]
    result = run_jaxbench("run", "bench.py", *flags, cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    correct_row, sleep_row, wrong_row = json.loads(result.stdout)["benchmarks"]
    checks = [row["jaxbench"]["check"] for row in (correct_row, sleep_row, wrong_row)]
    assert checks == ["passed", "passed", "wrong"], correct_row.get("error_message")
    assert (
        correct_row["real_time"] > 0
        and sleep_row["real_time"] > 8e6
        and wrong_row["error_occurred"]
    )
    for row in (correct_row, sleep_row):
        assert any(note.startswith("unguarded") for note in row["jaxbench"]["notes"])


def test_ab_gives_verdicts_without_private_jax_names(tmp_path):
    create_versions(tmp_path, lambda is_new: make_files_hiding_names(PRIVATE_NAMES, is_new))
    report = run_ab(tmp_path)
    verdicts = {name: row["verdict"] for name, row in report.rows.items()}
    assert verdicts == {"correct": "same", "sleep": "slower", "wrong": "wrong"}, report.text


def test_bisect_does_not_treat_missing_private_jax_names_as_regression(tmp_path):
    def run_bisect(case_name):
        flags = [
            "--good",
            good_commit,
            f"--benchmark_filter={case_name}",
            "--tolerance=200",
            "--format=json",
        ]
        result = run_jaxbench("bisect", "bench.py", *flags, cwd=tmp_path)
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        return report["status"], report["culprit"]

    good_commit = create_commit(tmp_path, "good", make_files_hiding_names([], False))
    create_commit(tmp_path, "lacks the names", make_files_hiding_names(PRIVATE_NAMES, False))
    assert run_bisect("sleep") == ("no difference", None)
    bad_commit = create_commit(tmp_path, "wrong", make_files_hiding_names(PRIVATE_NAMES, True))
    assert run_bisect("wrong") == ("confirmed", bad_commit)
