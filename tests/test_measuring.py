"""Tests that `run` times each valid case as declared, and reports an error for each other case."""

import json
import re

import pytest
from conftest import run_jaxbench, write_bench

BENCH_SOURCE = """
import dataclasses, functools
from jax.experimental import sparse

X = np.random.default_rng(0).standard_normal((64, 64), np.float32)
DEVICE_X = jnp.asarray(X)
SPARSE_X = sparse.BCOO.fromdense(DEVICE_X)
INT64S = np.int64(2) ** 40 + np.arange(4)


def iterate_sine(x):
    return jax.lax.fori_loop(0, 40, lambda _, y: jnp.sin(y), x)


def make_async_case(wrap):
    # Dispatch two programs. Only the second is slow.
    fast_fn, slow_fn = jax.jit(lambda x: x + 1), jax.jit(iterate_sine)
    return jb.Case(
        lambda a, b: wrap(fast_fn(a), slow_fn(b)), DEVICE_X[0], jnp.ones(30_000), jit=False
    )


@dataclasses.dataclass
class Box:
    value: object


def assert_condition(condition):
    assert condition, "custom message"


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def check_without_return(out):
    np.allclose(out, 0)


def make_x64_case():
    jax.config.update("jax_enable_x64", True)
    return jb.Case(lambda: jnp.zeros(3), check=is_x64)


FLOAT8 = jnp.float8_e4m3fn
apply_mask = lambda x: jnp.where(np.tri(64, dtype=bool), x, -1e9)
setup_calls = []


def make_setup_counting_case():
    setup_calls.append(1)
    return jb.Case(
        lambda x: x + 1, X, counters={"setup_count": len(setup_calls)}, items=10, bytes=4
    )


def make_donated_sort_case():
    def sort(x):
        assert x[0] > x[1], "x is already sorted, so the donated argument was reused"
        x.sort()
        return x

    return jb.Case(sort, np.arange(9.0)[::-1].copy(), jit=False, donate=0)


def make_cycle_case():
    cycle_values = []

    def step(count, cycle_value):
        cycle_values.append(cycle_value)
        assert count == len(cycle_values) - 1 and cycle_value == count % 3
        return count + 1

    return jb.Case(step, 0, jb.Cycle(0, 1, 2), jit=False, carry=0)


def add_with_new_jit(x):
    return jax.jit(lambda y: y + 1)(x)


def make_late_recompile_case():
    call_counter, add_static = iter(range(10**9)), jax.jit(lambda x, n: x + n, static_argnums=1)
    return jb.Case(lambda x: add_static(x, next(call_counter) // 50), DEVICE_X, jit=False)


double_donated = jax.jit(lambda x: x * 2, donate_argnums=0)
multiply_captured = jax.jit(lambda: DEVICE_X @ DEVICE_X)
is_x64 = lambda out: out.dtype.itemsize == 8
cases = dict(
    async_array=lambda: make_async_case(lambda a, b: b),
    async_tuple=lambda: make_async_case(lambda a, b: (a, b)),
    async_nested=lambda: make_async_case(lambda a, b: {"a": a, "b": [(None, b)]}),
    async_mixed=lambda: make_async_case(lambda a, b: (a, "text", b)),
    async_sparse=lambda: make_async_case(lambda a, b: sparse.BCOO((b, INDICES), shape=(30_000,))),
    sleep=lambda: jb.Case(time.sleep, 0.005, jit=False),
    setup_counter=make_setup_counting_case,
    int64=lambda: jb.Case(lambda x: x + 1, INT64S, expect=lambda: INT64S + 1),
    float64_jax_array=lambda: jb.Case(jnp.sin, jnp.zeros(4, jnp.float64), check=is_x64),
    default_float32=lambda: jb.Case(lambda: jnp.zeros(3), check=lambda out: not is_x64(out)),
    donate=lambda: jb.Case(lambda x: x * 2, X, donate=0, expect=lambda: X * 2),
    donate_user_jit=lambda: jb.Case(
        double_donated, DEVICE_X, expect=lambda: np.asarray(DEVICE_X) * 2
    ),
    donate_mutated=make_donated_sort_case,
    carry=lambda: jb.Case(jnp.multiply, X, jb.Cycle(2.0, 0.5), carry=0, expect=lambda: X * 2),
    carry_two=lambda: jb.Case(lambda a, b: (b, a, a + b), X, -X, carry=(0, 1)),
    cycle=make_cycle_case,
    static=lambda: jb.Case(jnp.sum, X, 0, static=1, expect=lambda: X.sum(0, dtype=float)),
    scalar=lambda: jb.Case(jnp.multiply, X, 2.5),
    eager=lambda: jb.Case(lambda x: jnp.sin(x)[0] * 2.5, X, jit=False),
    eager_at=lambda: jb.Case(lambda x: x.at[0].set(1), X, jit=False),
    eager_sparse=lambda: jb.Case(lambda s, x: s @ x, SPARSE_X, DEVICE_X, jit=False),
    numpy=lambda: jb.Case(np.sum, X, jit=False, check=lambda out: type(out) is np.float32),
    constant=lambda: jb.Case(lambda x: x @ X, DEVICE_X),
    no_inputs=lambda: jb.Case(lambda: (jnp.eye(9), jax.random.normal(jax.random.key(0), (9,)))),
    sparse_output=lambda: jb.Case(lambda s: s * 2, SPARSE_X, expect=lambda: X * 2),
    host=lambda: jb.Case(jnp.sin, X, host=0),
    allow_compile=lambda: jb.Case(add_with_new_jit, DEVICE_X, jit=False, allow="compile"),
    allow_transfer=lambda: jb.Case(lambda x: x + X, DEVICE_X, jit=False, allow="transfer"),
    allow_constants=lambda: jb.Case(lambda: DEVICE_X @ DEVICE_X, allow="constants"),
    tolerance=lambda: jb.Case(lambda x: x * 1.001, X, expect=lambda: X, tolerance=0.01),
    bfloat16=lambda: jb.Case(jnp.exp, X.astype(jnp.bfloat16), expect=lambda: np.exp(X)),
    numpy_scalar=lambda: jb.Case(jnp.multiply, X, 1 / np.sqrt(64), check=lambda y: not is_x64(y)),
    float64_reference=lambda: jb.Case(
        jnp.sin, X, expect=lambda: jnp.sin(jnp.asarray(X, jnp.float64))
    ),
    x64_enabled=make_x64_case,
    after_x64_enabled=lambda: jb.Case(lambda: jnp.zeros(3), check=lambda out: not is_x64(out)),
    carry_with_loss=lambda: jb.Case(lambda p: ({"w": -p["w"]}, p["w"].sum()), {"w": X}, carry=0),
    reference=lambda: jb.Case(lambda r: r[...] + 1, jax.new_ref(DEVICE_X)),
    static_user_jit=lambda: jb.Case(jax.jit(jnp.sum, static_argnums=1), X, np.int64(0)),
    literal=lambda: jb.Case(lambda: jnp.tile(jnp.array([1.0, 0.0]), 9)),
    lists=lambda: jb.Case(lambda x: (x, -x), jnp.ones(2), expect=lambda: ([1, 1], [-1, -1])),
    compiled=lambda: jb.Case(jax.jit(jnp.matmul).lower(DEVICE_X, DEVICE_X).compile(), X, X),
    DISABLED_case=lambda: 1 / 0,
    invalid_promotion=lambda: jb.Case(lambda x, i: x[i % 9] / np.sqrt(64), X, INT64S),
    invalid_inner_donation=lambda: jb.Case(functools.partial(double_donated), X),
    invalid_slots=lambda: jb.Case(lambda x: Box(Slotted(x + 1)), DEVICE_X, jit=False),
    invalid_reference=lambda: jb.Case(lambda x: x * jnp.nan, X, expect=lambda: X * np.nan),
    invalid_check_without_return=lambda: jb.Case(jnp.sin, X, check=check_without_return),
    invalid_numeric_check=lambda: jb.Case(jnp.sin, X, check=lambda out: abs(out - X).max()),
    wrong_generator=lambda: jb.Case(jnp.sin, X, check=lambda out: (y > 0 for y in out)),
    wrong_index=lambda: jb.Case(lambda x: x + 1, INT64S, expect=lambda: INT64S, tolerance=0.01),
    wrong_masked=lambda: jb.Case(lambda x: apply_mask(-x), X, expect=lambda: apply_mask(X)),
    wrong_keys=lambda: jb.Case(lambda x: [{"a": x}], X, expect=lambda: [{"b": X}]),
    wrong_float8=lambda: jb.Case(lambda x, _: x * 1.1, X, X.astype(FLOAT8), expect=lambda: X),
    invalid_compile=lambda: jb.Case(add_with_new_jit, DEVICE_X, jit=False),
    invalid_compile_late=make_late_recompile_case,
    invalid_transfer=lambda: jb.Case(lambda x: x + X, DEVICE_X, jit=False),
    invalid_upload=lambda: jb.Case(lambda: jax.device_put(X), jit=False),
    invalid_capture=lambda: jb.Case(lambda: DEVICE_X @ X),
    invalid_capture_scalar=lambda: jb.Case(lambda k: k * (DEVICE_X @ DEVICE_X), 2.0),
    invalid_capture_unused=lambda: jb.Case(lambda x: DEVICE_X @ DEVICE_X, X),
    invalid_capture_inner=lambda: jb.Case(lambda: multiply_captured(), jit=False),
    invalid_no_output=lambda: jb.Case(lambda x: None, X),
    invalid_box=lambda: jb.Case(lambda x: Box(x + 1), DEVICE_X, jit=False),
    invalid_donation=lambda: jb.Case(jnp.sum, X, donate=0),
    invalid_undeclared_donation=lambda: jb.Case(
        lambda x: double_donated(x), jnp.ones(9), jit=False
    ),
    invalid_overflow=lambda: jb.Case(lambda x: x * 1e9, X, carry=0),
    wrong_value=lambda: jb.Case(lambda x: x * 1.001, X, expect=lambda: X),
    wrong_one_element=lambda: jb.Case(lambda x: x.at[63, 63].add(0.01), X, expect=lambda: X),
    wrong_float64=lambda: jb.Case(lambda x: x * (1 + 1e-7), X.astype(float), expect=lambda: X),
    wrong_integer=lambda: jb.Case(lambda x: x + 1, INT64S, expect=lambda: INT64S),
    wrong_nan=lambda: jb.Case(lambda x: x * jnp.nan, X, expect=lambda: X),
    wrong_shape=lambda: jb.Case(lambda x: x[:1] * 0, X, expect=lambda: X * 0),
    wrong_second_output=lambda: jb.Case(lambda x: (x, -x), X, expect=lambda: (X, X)),
    wrong_predicate=lambda: jb.Case(jnp.sin, X, check=lambda out: out > 0),
    wrong_assertion=lambda: jb.Case(jnp.sin, X, check=lambda out: assert_condition(False)),
)
INDICES = jnp.arange(30_000)[:, None]
for name, factory in cases.items():
    jb.register(factory, name=name)


@jb.register
def skipped():
    raise jb.Skip("no such back end")
"""
# Maps the name of each case that must fail to a regular expression for its error message.
ERROR_PATTERNS = {
    "invalid_compile": 'recompiles.*allow="compile"',
    "invalid_promotion": "pass int32, or set x64=True",
    "invalid_inner_donation": "declare that argument in donate=",
    "invalid_slots": "not a pytree",
    "invalid_reference": "nothing but NaN",
    "invalid_check_without_return": "must return True or False",
    "invalid_numeric_check": "must return True or False",
    "wrong_generator": "returned False",
    "wrong_index": "tolerance of 0",
    "wrong_masked": "2080 of 4096",
    "wrong_keys": "keys",
    "wrong_float8": "tolerance of 5e-05",
    "invalid_compile_late": "recompiles",
    "invalid_transfer": r"transfers a host array \(float32\[64,64\]\).*host=",
    "invalid_upload": "transfers a host array",
    "invalid_capture": "captures arrays.*pass them as arguments",
    "invalid_capture_scalar": "captures arrays",
    "invalid_capture_unused": "captures arrays",
    "invalid_capture_inner": "captures arrays",
    "invalid_no_output": "returns nothing",
    "invalid_box": "Box, which is not a pytree",
    "invalid_donation": "argument 0 cannot be donated",
    "invalid_undeclared_donation": "declare donate=0",
    "invalid_overflow": "infinity",
    "wrong_value": "wrong output",
    "wrong_one_element": r"at \[63, 63\].*1 of 4096",
    "wrong_float64": "tolerance of 1e-10",
    "wrong_integer": "got 1099511627777, expected 1099511627776",
    "wrong_nan": "got nan",
    "wrong_shape": r"shape \(1, 64\), expected \(64, 64\)",
    "wrong_second_output": r"in output\[1\]",
    "wrong_predicate": "returned False",
    "wrong_assertion": "custom message",
}


@pytest.fixture(scope="module")
def bench_file(tmp_path_factory):
    return write_bench(tmp_path_factory.mktemp("cases") / "bench.py", BENCH_SOURCE)


@pytest.fixture(scope="module")
def rows(bench_file):
    """Run all cases, and return their JSON rows by name."""
    result = run_jaxbench(
        "run", bench_file, "--benchmark_format=json", "--benchmark_min_time=0.02s"
    )
    assert result.returncode == 1, result.stderr
    return {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}


def test_every_valid_case_is_timed(rows):
    untimed_errors = {
        name: row.get("error_message") for name, row in rows.items() if not row["real_time"]
    }
    assert untimed_errors.keys() == {*ERROR_PATTERNS, "skipped"}, untimed_errors
    assert rows["skipped"]["skip_message"] == "no such back end"


@pytest.mark.parametrize("name", ERROR_PATTERNS)
def test_invalid_or_wrong_case_fails_with_expected_message(rows, name):
    assert rows[name]["error_occurred"] is True
    assert re.search(ERROR_PATTERNS[name], rows[name]["error_message"])
    assert (rows[name]["jaxbench"]["check"] == "wrong") == name.startswith("wrong")


@pytest.mark.parametrize("structure", ["array", "tuple", "nested", "mixed", "sparse"])
def test_timing_waits_for_every_output(rows, structure):
    # Computing 1.2 million sines takes over 0.2 ms on any CPU. Dispatch alone takes about 0.01 ms.
    assert min(rows[f"async_{structure}"]["jaxbench"]["samples_ns"]) > 200_000


def test_iterations_and_rates_use_wall_time(rows):
    # The limit of 30 allows for a few samples that are repeated. If the minimum time were measured
    # in CPU time, the case would need hundreds of iterations. If noise gives the row the `uneven`
    # note, the row counts every call that was timed to detect periodicity, so the limit is 400.
    is_periodic = any(note.startswith("uneven") for note in rows["sleep"]["jaxbench"]["notes"])
    assert rows["sleep"]["iterations"] <= (400 if is_periodic else 30)
    assert rows["sleep"]["real_time"] >= 5e6 > rows["sleep"]["cpu_time"]
    counter_row = rows["setup_counter"]
    assert counter_row["items_per_second"] == pytest.approx(10e9 / counter_row["real_time"])
    assert counter_row["bytes_per_second"] == pytest.approx(4e9 / counter_row["real_time"])


def test_cpu_time_includes_asynchronous_work(rows):
    assert rows["async_array"]["cpu_time"] > 200_000


def test_setup_runs_once_and_compile_time_is_reported_separately(rows):
    assert rows["setup_counter"]["setup_count"] == 1
    assert rows["setup_counter"]["compile_time"] > 0
    assert "compile_time" not in rows["numpy"]


def test_rows_record_check_status_x64_label_and_precision(rows):
    assert [rows[name]["jaxbench"]["check"] for name in ("int64", "scalar")] == [
        "passed",
        "unchecked",
    ]
    assert [rows[name]["jaxbench"]["x64"] for name in ("int64", "default_float32")] == [True, False]
    assert not rows["float64_reference"]["jaxbench"]["x64"]
    assert (rows["numpy"].get("label"), rows["eager"].get("label")) == ("host", None)
    assert rows["compiled"]["jaxbench"]["matmul_precision"] == "full"
    assert rows["constant"]["jaxbench"]["matmul_precision"] == "full"


def test_no_check_flag_times_wrong_case_as_unchecked(bench_file):
    result = run_jaxbench(
        "run", bench_file, "--no-check", "--benchmark_filter=wrong_value", "--benchmark_format=json"
    )
    [row] = json.loads(result.stdout)["benchmarks"]
    assert (result.returncode, row["jaxbench"]["check"]) == (0, "unchecked")
    assert row["real_time"] > 0
