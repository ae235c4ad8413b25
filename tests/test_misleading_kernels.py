"""Tests that the guards detect misleading kernels, and accept correct kernels that resemble them.

Without the guards, a misleading kernel would get an incorrect time or pass its check. The prefix of
each case name is the expected outcome:

- `wrong`: the output fails the check.
- `invalid`: the case is rejected with the fault `misdeclared`.
- `passed`, `unchecked`: the case is timed, and has that check status.
- `timed`: the case is timed, and its check status is not tested.
"""

import json
import re

import jax
import pytest
from conftest import run_jaxbench, write_bench

BENCH_SOURCE = """
import functools, itertools, math
import google_benchmark as gb
import scipy.sparse

RNG = np.random.default_rng(1)
P, Q = RNG.standard_normal((2, 96, 96), np.float32)
VECTOR = RNG.standard_normal(100_000, np.float32)
BF16, DEVICE_P, DEVICE_Q = jnp.bfloat16, jnp.asarray(P), jnp.asarray(Q)
BF16_P, BF16_Q = P.astype(BF16), Q.astype(BF16)
jit_matmul = jax.jit(jnp.matmul)
compute_reference = lambda: P.astype(float) @ Q


def matmul_bf16(p, q):
    return (p.astype(BF16) @ q.astype(BF16)).astype(p.dtype)


def make_matmul_case(extra_argument, fn, **options):
    return jb.Case(fn, DEVICE_P, DEVICE_Q, extra_argument, expect=compute_reference, **options)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def check_without_return(out):
    np.allclose(out, -P)


def raise_if_wrong(out):
    if not np.allclose(out, -P):
        raise ValueError("out differs from -P")


def assert_shape(out):
    assert out.shape == P.shape


def assert_length(out):
    assert len(out) == len(P)


def make_stale_matmul(correct_call_count):
    calls = itertools.count()
    return lambda p, q: jit_matmul(p, q if next(calls) < correct_call_count else p)


def memoize(compute, postprocess=lambda y: y):
    cache = []
    return lambda *args: postprocess(
        cache[0] if cache else (cache.append(compute(*args)), cache[0])[1]
    )


def make_lazy_table_kernel():
    table = functools.cache(lambda: jnp.cos(DEVICE_Q))
    return lambda p: p @ table()


def make_buffered_matmul():
    out = np.empty_like(P)
    return lambda p, q: np.matmul(p, q, out=out)


def sort_copy(x, buffer):
    buffer[:] = x
    buffer.sort()
    return buffer


def make_captured_sort_case():
    x = VECTOR.copy()
    return jb.Case(lambda: (x.sort(), x)[1], jit=False)


def zero_large_values(x):
    for index in np.flatnonzero(x > 1):
        x[index] = 0
    return x


def solve_newton(x, a):
    step = lambda x: x - 0.01 * (x * x - a) / (2 * x)
    return jax.lax.while_loop(lambda x: jnp.abs(x * x - a).max() > 1e-2, step, x)


def refresh_periodically(state):
    iteration, x = state
    step_count = jnp.where(iteration % 20 == 0, 30, 1)
    return ((iteration + 1, jax.lax.fori_loop(0, step_count, lambda _, y: jnp.sin(y) + 1, x)),)


def compute_loss(weights, x):
    return jnp.mean(jnp.tanh(x @ weights) ** 2)


def train_in_place(model, x):
    value, gradient = jax.value_and_grad(compute_loss)(model["w"], x)
    model["w"] = model["w"] - 0.1 * gradient
    return value


def make_captured_model_case():
    model = {"w": DEVICE_P}
    return jb.Case(lambda x: train_in_place(model, x), Q)


def count_and_center(batch):
    batch["x"] = batch["x"] - batch["x"].mean()
    batch["count"] = batch["count"] + 1
    return batch["x"] @ batch["x"]


def store_gradient(outputs, weights, x):
    value, outputs["gradient"] = jax.value_and_grad(compute_loss)(weights, x)
    return value


def make_converging_closure_case():
    state, solve = jnp.full(9000, 99.0), jax.jit(solve_newton)

    def step(a):
        nonlocal state
        state = solve(state, a)
        return state

    return jb.Case(step, jnp.float32(2), jit=False)


def fork_and_wait():
    if not (child := os.fork()):
        sys.exit(0)
    return os.waitpid(child, 0)[1]


slow_matmul, SQUARE = jax.jit(lambda x: jnp.tanh(x @ x)), jnp.full((700, 700), 1e-3)
flush_softmax = lambda x: jnp.where((y := jax.nn.softmax(x)) < 1e-6, 0, y)
LOGITS = 6 * VECTOR[:100]
compute_softmax = lambda: (e := np.exp(LOGITS.astype(float))) / e.sum()
scale_or_zero = lambda x, k: jnp.where(k > 2, 0, x * k)
apply_mask = lambda x: jnp.asarray(x).at[0].set(-1e9).at[1].set(-2e9).at[2].set(-1e30)
BIAS = jnp.zeros(96, BF16)

cases = dict(
    # A kernel must not get a looser tolerance by computing in a lower precision.
    wrong_narrow=lambda: jb.Case(lambda p, q: (p @ q).astype(BF16), P, Q, expect=compute_reference),
    wrong_unused_argument=lambda: jb.Case(
        lambda p, q, _: matmul_bf16(p, q), P, Q, BF16_P, expect=compute_reference
    ),
    wrong_bias=lambda: jb.Case(
        lambda p, q, b: matmul_bf16(p, q) + b, P, Q, BIAS, expect=compute_reference
    ),
    wrong_eager=lambda: jb.Case(
        lambda p, q, _: matmul_bf16(p, q),
        DEVICE_P,
        DEVICE_Q,
        BIAS,
        jit=False,
        expect=compute_reference,
    ),
    wrong_single_precision=lambda: jb.Case(
        lambda x: jnp.sin(x.astype(np.float32)), P.astype(float), expect=lambda x: np.sin(x)
    ),
    wrong_no_inputs=lambda: jb.Case(
        lambda: jnp.linspace(0, 1, 99, dtype=BF16), expect=lambda: np.linspace(0, 1, 99)
    ),
    wrong_narrow_bias=lambda: make_matmul_case(BIAS, lambda p, q, b: (p @ q).astype(BF16) + b),
    wrong_captured=lambda: jb.Case(lambda p: p.astype(BF16) @ BF16_Q, P, expect=compute_reference),
    wrong_eager_unused_argument=lambda: make_matmul_case(
        BF16_P, lambda p, q, _: matmul_bf16(p, q), jit=False
    ),
    wrong_remat_unused_argument=lambda: make_matmul_case(
        BF16_P, jax.checkpoint(lambda p, q, _: matmul_bf16(p, q))
    ),
    wrong_two_masks=lambda: jb.Case(lambda p: apply_mask(0 * p), P, expect=lambda: apply_mask(P)),
    passed_transposed_cast=lambda: jb.Case(lambda p: p.T.astype(BF16), P, expect=lambda: P.T),
    passed_small_batch=lambda: jb.Case(
        matmul_bf16, BF16_P[:2], Q, expect=lambda: compute_reference()[:2]
    ),
    passed_declared=lambda: jb.Case(matmul_bf16, P, Q, expect=compute_reference, tolerance=0.02),
    passed_cast=lambda: jb.Case(lambda p: p.astype(BF16), P, expect=lambda: P),
    passed_narrow_reference=lambda: jb.Case(
        matmul_bf16, BF16_P, BF16_Q, expect=lambda: compute_reference().astype(BF16)
    ),
    passed_rounded=lambda: jb.Case(lambda p: (2 * p).astype(BF16), P, expect=lambda: 2 * BF16_P),
    passed_mixed=lambda: jb.Case(
        lambda p, q, b: p @ q + b, BF16_P, BF16_Q, 0 * P, expect=compute_reference
    ),
    passed_softmax=lambda: jb.Case(jax.nn.softmax, LOGITS, expect=compute_softmax),
    passed_flushed=lambda: jb.Case(flush_softmax, LOGITS, expect=compute_softmax),
    passed_partial_output=lambda: jb.Case(
        lambda p: (p, -p), P, compare=lambda y: y[1], expect=lambda: -P
    ),
    wrong_path=lambda: jb.Case(lambda p: {"a": [p, -p]}, P, expect=lambda: {"a": [P, P]}),
    # A check must be able to reject a wrong output.
    invalid_check_without_return=lambda: jb.Case(jnp.negative, P, check=check_without_return),
    passed_helper=lambda: jb.Case(jnp.negative, P, check=lambda y: assert_close(y, -P)),
    passed_raising=lambda: jb.Case(jnp.negative, P, check=raise_if_wrong),
    passed_index=lambda: jb.Case(jnp.argmax, P, check=lambda index: P.flat[index] == P.max()),
    passed_scipy=lambda: jb.Case(
        scipy.sparse.csr_array, P, jit=False, check=lambda y: assert_close(y.toarray(), P)
    ),
    unchecked_true=lambda: jb.Case(jnp.negative, P, check=lambda y: True),
    unchecked_finite=lambda: jb.Case(jnp.negative, P, check=lambda y: np.isfinite(y)),
    unchecked_shape=lambda: jb.Case(jnp.negative, P, check=assert_shape),
    unchecked_zeros=lambda: jb.Case(jnp.zeros_like, P, expect=lambda: P @ (0 * Q)),
    unchecked_tiny_step=lambda: jb.Case(lambda p, q: p + 0, P, Q, expect=lambda: P - 1e-6 * Q),
    unchecked_length=lambda: jb.Case(jnp.negative, P, check=assert_length),
    unchecked_tiny=lambda: jb.Case(jnp.zeros_like, 1e-9 * P, check=lambda y: abs(y) < 1e-8),
    unchecked_with_count=lambda: jb.Case(lambda p: (0 * p, 1), P, expect=lambda: (0 * P, 1)),
    unchecked_aliased_reference=lambda: jb.Case(
        np.cos, P, buffer := 0 * P, jit=False, expect=lambda: buffer
    ),
    passed_zeros=lambda: jb.Case(lambda: jnp.zeros(9), expect=lambda: np.zeros(9)),
    passed_copy=lambda: jb.Case(jnp.copy, P, expect=P.copy),
    # The timed calls must produce the output that was checked.
    wrong_after_2_calls=lambda: jb.Case(
        make_stale_matmul(2), DEVICE_P, DEVICE_Q, jit=False, expect=compute_reference
    ),
    wrong_after_90_calls=lambda: jb.Case(
        make_stale_matmul(90), DEVICE_P, DEVICE_Q, jit=False, check=lambda y: assert_close(y, P @ Q)
    ),
    wrong_cycle=lambda: jb.Case(scale_or_zero, P, jb.Cycle(2.0, 3.0), expect=lambda x, k: x * k),
    wrong_cycle_check=lambda: jb.Case(
        scale_or_zero, P, jb.Cycle(2.0, 3.0), check=lambda y: y / P > 1
    ),
    unchecked_cycle=lambda: jb.Case(scale_or_zero, P, jb.Cycle(2.0, 3.0), expect=lambda: 2 * P),
    passed_cycle=lambda: jb.Case(
        scale_or_zero, P, jb.Cycle(2.0, 0.5), check=lambda y, x, k: assert_close(y, x * k)
    ),
    passed_equal_cycle=lambda: jb.Case(
        jnp.matmul, jb.Cycle(P, P.copy()), Q, expect=compute_reference
    ),
    passed_random=lambda: jb.Case(RNG.random, 99, jit=False, check=lambda y: abs(y - 0.5) <= 0.5),
    passed_varargs=lambda: jb.Case(jnp.add, P, jb.Cycle(P, Q), expect=lambda *args: sum(args)),
    passed_mutated_input=lambda: jb.Case(
        lambda x: np.negative(x, out=x), P.copy(), jit=False, check=lambda y, x: assert_close(y, -x)
    ),
    # The measured time must cover the declared work.
    invalid_sort=lambda: jb.Case(lambda x: (x.sort(), x)[1], VECTOR.copy(), jit=False),
    invalid_sort_captured=make_captured_sort_case,
    invalid_sort_list=lambda: jb.Case(list.sort, VECTOR[:20_000].tolist(), jit=False),
    invalid_consumed_input=lambda: jb.Case(zero_large_values, VECTOR.copy(), jit=False),
    invalid_converged=lambda: jb.Case(
        solve_newton, np.full(9000, 99, np.float32), np.float32(2), carry=0
    ),
    timed_sort=lambda: jb.Case(lambda x: (x.sort(), x)[1], VECTOR, jit=False, donate=0),
    timed_sorted_copy=lambda: jb.Case(sort_copy, VECTOR, VECTOR.copy(), jit=False),
    timed_shuffle=lambda: jb.Case(RNG.shuffle, P.copy(), jit=False),
    timed_in_place=lambda: jb.Case(lambda x: np.add(x, 1, out=x), VECTOR.copy(), jit=False),
    timed_fixed_point=lambda: jb.Case(jnp.abs, VECTOR, carry=0),
    timed_refresh=lambda: jb.Case(refresh_periodically, (np.int32(0), P), carry=0),
    passed_out=lambda: jb.Case(
        np.matmul, P, Q, np.empty_like(P), jit=False, expect=compute_reference
    ),
    passed_internal_buffer=lambda: jb.Case(
        make_buffered_matmul(), P, Q, jit=False, expect=compute_reference
    ),
    invalid_cache=lambda: jb.Case(memoize(jit_matmul), DEVICE_P, DEVICE_Q, jit=False),
    invalid_cache_host=lambda: jb.Case(memoize(np.matmul), P, Q, jit=False),
    invalid_cache_copied=lambda: jb.Case(
        memoize(jit_matmul, jnp.copy), DEVICE_P, DEVICE_Q, jit=False
    ),
    invalid_cache_number=lambda: jb.Case(functools.cache(math.fsum), range(10**5), jit=False),
    invalid_cache_host_copied=lambda: jb.Case(memoize(np.linalg.pinv, np.copy), P, jit=False),
    invalid_converged_captured=make_converging_closure_case,
    passed_partly_written=lambda: jb.Case(
        lambda p, v=0 * P: (np.add(p[1:], 1, out=v[1:]), v)[1],
        P,
        jit=False,
        expect=lambda: np.vstack([0 * P[:1], P[1:] + 1]),
    ),
    timed_infinite_out=lambda: jb.Case(np.add, P * np.inf, 1, 0 * P, jit=False),
    timed_dead_matmul=lambda: jb.Case(lambda p: (p @ p, p + 1)[1], P, flops=2 * 96**3),
    invalid_dead_update_attribute=lambda: jb.Case(functools.partial(store_gradient, {}), P, Q),
    timed_cache=lambda: jb.Case(memoize(jit_matmul), DEVICE_P, DEVICE_Q, jit=False, allow="cached"),
    timed_lazy_table=lambda: jb.Case(make_lazy_table_kernel(), DEVICE_P, jit=False),
    timed_view=lambda: jb.Case(lambda x: x, P, jit=False),
    invalid_folded=lambda: jb.Case(lambda: jnp.ones((60, 60, 60)).at[1, 2, 3].set(5).sum()),
    timed_folded=lambda: jb.Case(lambda: DEVICE_P.sum(), allow="constants", flops=P.size),
    timed_partly_folded=lambda: jb.Case(
        lambda x: x + jnp.ones((60, 60, 60)).at[1, 2, 3].set(5).sum(), P[0], flops=60**3
    ),
    timed_fill=lambda: jb.Case(lambda: jnp.ones((99, 99)), bytes=4 * 99**2),
    timed_jit_gradient=lambda: jb.Case(
        jax.grad(jax.jit(lambda m: compute_loss(m["w"], Q))), {"w": P}
    ),
    invalid_dead_update_inner_jit=lambda: jb.Case(
        lambda m: jax.jit(train_in_place)(m, Q), {"w": P}
    ),
    timed_lifted_update=lambda: jb.Case(train_in_place, {"w": P}, Q),
    invalid_dead_update_jitted=lambda: jb.Case(jax.jit(train_in_place), {"w": P}, Q),
    invalid_dead_update_captured=make_captured_model_case,
    timed_returned_update=lambda: jb.Case(lambda m, x: (train_in_place(m, x), m), {"w": P}, Q),
    timed_eager_update=lambda: jb.Case(train_in_place, {"w": DEVICE_P}, DEVICE_Q, jit=False),
    timed_local_update=lambda: jb.Case(count_and_center, {"x": P, "count": np.int32(0)}),
    invalid_pending_work=lambda: jb.Case(lambda x: (slow_matmul(x), x)[1], SQUARE, jit=False),
    timed_fork=lambda: jb.Case(fork_and_wait, jit=False),
)
for name, factory in cases.items():
    jb.register(factory, name=name)


@gb.register
def timed_plain_fork(state):
    while state:
        fork_and_wait()


@gb.register
def timed_unwaited(state):
    x = slow_matmul(SQUARE).block_until_ready()
    while state:
        slow_matmul(x)


@gb.register
def timed_unwaited_aot(state):
    compiled = slow_matmul.lower(SQUARE).compile()
    while state:
        compiled(SQUARE)


@gb.register
def timed_waited(state):
    x = slow_matmul(SQUARE).block_until_ready()
    while state:
        np.asarray(slow_matmul(x))
"""
CASE_NAMES = re.findall(
    r"(?m)(?:^    |^def )((?:wrong|invalid|passed|unchecked|timed)_\w+)[=(]", BENCH_SOURCE
)
# Maps a prefix of case names to a regular expression for their error message or notes.
MESSAGE_PATTERNS = {
    "wrong_narrow": r"in bfloat16.*max_error 0\.00\d+.*declare tolerance=0\.00\d$",
    "wrong_path": r"in output\['a'\]\[1\], at \[\d+, \d+\] got",
    "wrong_after_2_calls": "after the timed calls",
    "wrong_after_90_calls": "after the timed calls",
    "wrong_cycle": "later value of a Cycle",
    "invalid_check_without_return": "accepts a corrupted output",
    "invalid_sort": "donate=0",
    "invalid_consumed_input": "donate=0",
    "invalid_converged": "donate=0",
    "invalid_cache": "from a cache",
    "invalid_folded": 'as it compiled.*allow="constants"',
    "invalid_dead_update": "dead code",
    "invalid_pending_work": "leaves work running",
    "unchecked_zeros": "all zeros",
    "unchecked_tiny_step": "within the tolerance of an input",
    "unchecked_cycle": "only the first",
}


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """Run all cases, and return `(json_path, console_table_text)`."""
    bench_file = write_bench(tmp_path_factory.mktemp("misleading") / "bench.py", BENCH_SOURCE)
    output_path = bench_file.with_name("run.json")
    result = run_jaxbench(
        "run", bench_file, f"--benchmark_out={output_path}", "--benchmark_min_time=0.01s"
    )
    assert result.returncode == 1, result.stderr
    return output_path, result.stdout


@pytest.fixture(scope="module")
def rows(saved_run):
    return {row["name"]: row for row in json.loads(saved_run[0].read_text())["benchmarks"]}


@pytest.mark.parametrize("name", CASE_NAMES)
def test_each_case_has_expected_outcome(rows, name):
    row, kind = rows[name], name.partition("_")[0]
    details = row["jaxbench"]
    expected_fault = {"wrong": "wrong", "invalid": "misdeclared"}.get(kind)
    assert (details.get("fault"), row["real_time"] > 0) == (expected_fault, not expected_fault), row
    if kind in ("passed", "unchecked"):
        assert details["check"] == kind
    message = row.get("error_message") or " ".join(details["notes"])
    assert ("unchecked:" in message) == (kind == "unchecked")
    for pattern in (
        pattern for prefix, pattern in MESSAGE_PATTERNS.items() if name.startswith(prefix)
    ):
        assert re.search(pattern, message) or name == "wrong_narrow_bias", message


def test_case_names_match_reported_rows(rows):
    assert sorted(rows) == sorted(CASE_NAMES)


def test_suggested_tolerance_slightly_exceeds_max_error(rows):
    row = rows["wrong_narrow"]
    suggested_tolerance = float(row["error_message"].rpartition("=")[2])
    assert row["max_error"] < suggested_tolerance < 2.2 * row["max_error"]


def test_max_error_reports_accuracy_loss_of_kernel_that_passes_check(rows, saved_run):
    assert 5e-5 > rows["passed_flushed"]["max_error"] > 20 * rows["passed_softmax"]["max_error"] > 0
    assert rows["passed_copy"]["max_error"] == 0
    assert "max_error" not in rows["passed_helper"]
    assert re.search(r"passed_declared .* max_error=0\.0\d+", saved_run[1])


def test_constant_folded_work_has_no_flops_rate(rows):
    # JAX 0.12 and later pass captured arrays as arguments, so XLA cannot constant-fold the work.
    folded_names = ["timed_folded"] if jax.__version_info__ < (0, 12) else []
    for name in (*folded_names, "timed_partly_folded", "timed_dead_matmul"):
        assert "flops_per_second" not in rows[name]
    assert rows["timed_fill"]["bytes_per_second"] > 0


def test_loop_that_does_not_wait_has_unwaited_note_in_every_report(rows, saved_run, tmp_path):
    output_path, table = saved_run
    marked_names = [
        name for name, row in rows.items() if "unwaited" in str(row["jaxbench"]["notes"])
    ]
    assert marked_names == ["timed_unwaited", "timed_unwaited_aot"]
    (tmp_path / "table.txt").write_text(table)
    for path in (output_path, tmp_path / "table.txt"):
        assert "unwaited" in run_jaxbench("rank", path, "--all").stdout
        for output_format in ("console", "markdown", "json", "html"):
            assert (
                "unwaited" in run_jaxbench("compare", path, path, "--format", output_format).stdout
            )
