"""Tests that checks account for conditioning, and cover replicas, sparse arrays and gradients.

The prefix of each case name is its expected outcome, as in test_misleading_kernels.py.
"""

import json
import os
import re

import pytest
from conftest import run_jaxbench, write_bench

HELPERS = """
import scipy.sparse, scipy.special
from jax.experimental import sparse
from jax.sharding import NamedSharding, PartitionSpec as P

BF16 = jnp.bfloat16
make_normal = lambda *shape: np.random.default_rng(0).standard_normal(shape, np.float32)
A, X = make_normal(300, 300), make_normal(64, 64)
invert = lambda a: np.linalg.inv(np.asarray(a, float))
MESH = jax.sharding.Mesh(np.array(jax.devices()), ("d",))


def make_replicated_case(is_broadcast, **options):
    def share_first_shard(x):
        values = jnp.where(jax.lax.axis_index("d") == 0, jnp.tanh(x), 0)
        return {"y": jax.lax.psum(values, "d") if is_broadcast else values}

    fn = jax.shard_map(
        share_first_shard, mesh=MESH, in_specs=P("d"), out_specs=P(), check_vma=False
    )
    return jb.Case(fn, jax.device_put(X, NamedSharding(MESH, P("d"))), **options)


def make_permutation_case(fn, has_reference=True, size=10**6):
    data = make_normal(size)
    indices = np.stack([np.arange(size), np.random.default_rng(0).permutation(size)], 1)
    matrix = sparse.BCOO((jnp.asarray(data), jnp.asarray(indices)), shape=(size, size))
    expect = lambda: scipy.sparse.coo_array((2 * data, indices.T), shape=(size, size))
    return jb.Case(fn, matrix, expect=expect if has_reference else None)


def make_custom_rule(fn, compute_cotangent):
    custom_fn = jax.custom_vjp(fn)
    custom_fn.defvjp(lambda x: (fn(x), x), lambda x, seed: (compute_cotangent(x, seed),))
    return custom_fn


def make_sine_case(factor, **options):
    fn = make_custom_rule(lambda x: jnp.sin(x), lambda x, seed: factor * seed * jnp.cos(x))
    return jb.Case(fn, X, grad=True, expect=lambda x: np.sin(x), **options)


def negate_partly(x, row_count):
    # Free a buffer with the right answer, which the allocator then reuses for the output.
    if x.ndim > 1:
        np.negative(x)
    out = np.empty_like(x)
    out[:row_count] = -x[:row_count]
    return out
"""
RUN_SOURCE = """
TIES = np.float32((np.arange(4096) % 500 / 2 - 124.5) / 3)
GRID = np.sin(np.linspace(0, 16 * np.pi, 4096, endpoint=False)).astype(np.float32)
FLAT = np.random.default_rng(0).uniform(0.74, 0.76, 999).astype(BF16)
LABELS = np.arange(60_000, 60_064)
compute_laplacian = lambda x, xp=jnp: xp.roll(x, 1) - 2 * x + xp.roll(x, -1)
compute_centered_mean = lambda x: (x - x.mean(0)).mean(0)
in_float64 = lambda fn: lambda *args: fn(*(np.asarray(arg, float) for arg in args))
round_thirds = lambda x: np.round(3 * x.astype(float)).astype(np.int8)
compute_distances = lambda p: jnp.sqrt(((p[:, None] - p) ** 2).sum(-1)).sum(1)
double_tree = lambda tree: jax.tree.map(lambda x: 2 * x, tree)


def make_solve_case(condition_number, postprocess=lambda x: x):
    q = np.linalg.qr(X.astype(float))[0]
    a = ((q * np.geomspace(1, 1 / condition_number, 64)) @ q[::-1]).astype(np.float32)
    fn = lambda a, b: postprocess(jnp.linalg.solve(a, b))
    return jb.Case(fn, a, X[0], expect=in_float64(np.linalg.solve))


def make_fixed_reference_case():
    inverse = invert(A)
    return jb.Case(jnp.linalg.inv, A, expect=lambda: inverse)


def make_scoped_case():
    with jax.set_mesh(jax.make_mesh((4,), ("d",))), jax.numpy_rank_promotion("raise"):
        args = jax.device_put(X, P(None, "d")), jax.device_put(X, P("d"))
        return jb.Case(multiply_in_scope, *args, expect=lambda: X @ X)


def make_legacy_mesh_case():
    with MESH:
        fn = lambda x: jax.lax.with_sharding_constraint(-x, P("d"))
        return jb.Case(fn, X, expect=lambda: -X)


def multiply_in_scope(x, y):
    assert jax.config.jax_numpy_rank_promotion == "raise"
    return jnp.dot(x, y, out_sharding=P())


def negate_without_scope(x):
    assert jax.config.jax_numpy_rank_promotion == "allow"
    with pytest.raises(RuntimeError, match="mesh"):
        jax.lax.with_sharding_constraint(x, P("d"))
    return -x


def compute_precise_reference(x):
    assert jax.config.jax_default_matmul_precision == "highest"
    return jnp.matmul(x, x)


def negate_in_callback(x, row_count):
    return jax.pure_callback(lambda x: negate_partly(np.asarray(x), row_count), x, x)


cases = dict(
    passed_inverse=lambda: jb.Case(jnp.linalg.inv, A, expect=invert),
    passed_captured_inverse=lambda: jb.Case(
        jnp.linalg.inv, jnp.asarray(A), expect=lambda: invert(A)
    ),
    wrong_fixed_reference=make_fixed_reference_case,
    wrong_declared_tolerance=lambda: jb.Case(jnp.linalg.inv, A, expect=invert, tolerance=1e-5),
    wrong_bfloat16_solve=lambda: make_solve_case(1e3, lambda x: x.astype(BF16).astype(x.dtype)),
    wrong_bfloat16_on_host=lambda: jb.Case(
        lambda a: np.linalg.inv(a).astype(BF16).astype(a.dtype), A, jit=False, expect=invert
    ),
    wrong_dropped_tile=lambda: make_solve_case(1e4, lambda x: x.at[:8].set(0)),
    wrong_constant_solve=lambda: make_solve_case(1e4, jnp.ones_like),
    passed_solve=lambda: make_solve_case(1e4),
    unchecked_singular_solve=lambda: make_solve_case(1e9),
    unchecked_flat=lambda: jb.Case(lambda x: 0 * x + 0.75, FLAT, expect=lambda x: x[::-1]),
    unchecked_centered_mean=lambda: jb.Case(
        compute_centered_mean, A + 3, expect=in_float64(compute_centered_mean)
    ),
    wrong_centered_mean=lambda: jb.Case(
        lambda x: (x - x[1:].mean(0)).mean(0), A + 3, expect=in_float64(compute_centered_mean)
    ),
    passed_stencil=lambda: jb.Case(
        compute_laplacian, GRID, expect=in_float64(lambda x: compute_laplacian(x, np))
    ),
    wrong_stencil=lambda: jb.Case(
        lambda x: 2 * compute_laplacian(x),
        GRID,
        expect=in_float64(lambda x: compute_laplacian(x, np)),
    ),
    passed_ties=lambda: jb.Case(
        lambda x: jnp.round(3 * x).astype("int8"), TIES, expect=round_thirds
    ),
    unchecked_tied_argmax=lambda: jb.Case(
        lambda x: x.argmax() - 1, np.float32([1.5, 0, 0, 1.5000001]), expect=lambda x: x.argmax()
    ),
    wrong_argmax=lambda: jb.Case(lambda x: x.argmax() - 1, X, expect=lambda x: x.argmax()),
    wrong_truncation=lambda: jb.Case(lambda x: (3 * x).astype("int8"), X, expect=round_thirds),
    passed_precise_reference=lambda: jb.Case(lambda x: x @ x, X, expect=compute_precise_reference),
    passed_replicas=lambda: make_replicated_case(True, expect=lambda: {"y": np.tanh(X[:16])}),
    wrong_replicas=lambda: make_replicated_case(False, expect=lambda: {"y": np.tanh(X[:16])}),
    wrong_replicas_without_check=lambda: make_replicated_case(False),
    wrong_shard=lambda: jb.Case(
        lambda x: (-x).at[40, 5].add(1),
        jax.device_put(X, NamedSharding(MESH, P("d"))),
        expect=lambda: -X,
    ),
    passed_sparse=lambda: make_permutation_case(lambda matrix: 2 * matrix),
    wrong_sparse=lambda: make_permutation_case(lambda matrix: 2 * matrix.T, size=10**5),
    passed_many_leaves=lambda: jb.Case(
        double_tree, list(make_normal(2000, 8)), jit=False, expect=double_tree
    ),
    unchecked_many_inputs=lambda: jb.Case(
        lambda tree: tree, list(X), expect=lambda tree: [x * (1 + 1e-6) for x in tree]
    ),
    passed_whole_output=lambda: jb.Case(negate_partly, X, 64, jit=False, expect=lambda: -X),
    wrong_partial_output=lambda: jb.Case(negate_partly, X, 63, jit=False, expect=lambda: -X),
    wrong_partial_small_output=lambda: jb.Case(
        negate_partly, X[0], 63, jit=False, expect=lambda: -X[0]
    ),
    wrong_partial_callback=lambda: jb.Case(negate_in_callback, X, 63, static=1, expect=lambda: -X),
    passed_rule=lambda: make_sine_case(1),
    wrong_rule=lambda: make_sine_case(1.02),
    passed_allowed_rule=lambda: make_sine_case(-1, allow="gradient"),
    passed_straight_through=lambda: jb.Case(
        make_custom_rule(lambda x: jnp.round(9 * x) / 9, lambda _, seed: seed),
        X,
        grad=True,
        expect=lambda x: np.round(9 * x) / 9,
    ),
    passed_rule_with_kinks=lambda: jb.Case(
        make_custom_rule(lambda x: abs(x @ X).sum(), lambda x, seed: seed * jnp.sign(x @ X) @ X.T),
        X,
        grad=True,
        expect=lambda x: abs(x @ X).sum(),
    ),
    timed_nan_gradient=lambda: jb.Case(compute_distances, X[:, :3], grad=True),
    timed_nan_output=lambda: jb.Case(jnp.sqrt, X),
    timed_eager_grad=lambda: jb.Case(
        jax.grad(lambda x: jnp.sin(x).sum()), jnp.asarray(X), jit=False
    ),
    timed_eager_vmap=lambda: jb.Case(jax.vmap(jnp.sin), jnp.asarray(X), jit=False),
    timed_eager_jvp=lambda: jb.Case(
        lambda x: jax.jvp(jnp.sin, (x,), (x,)), jnp.asarray(X), jit=False
    ),
    timed_eager_mask=lambda: jb.Case(lambda x: x[x > 0], jnp.asarray(X), jit=False),
    timed_eager_unique=lambda: jb.Case(jnp.unique, jnp.asarray(LABELS % 20), jit=False),
    invalid_host_indices=lambda: jb.Case(lambda x: x[LABELS % 64], jnp.asarray(X), jit=False),
    passed_labels=lambda: jb.Case(
        lambda x, labels: x[labels % 64] / np.sqrt(4), X, LABELS, expect=lambda: X[LABELS % 64] / 2
    ),
    wrong_overflow=lambda: jb.Case(jnp.square, LABELS, expect=lambda: LABELS**2),
    passed_wide_labels=lambda: jb.Case(jnp.square, LABELS, expect=lambda: LABELS**2, x64=True),
    invalid_large_literal=lambda: jb.Case(lambda labels: labels * 2**40, LABELS),
    invalid_carry_order=lambda: jb.Case(
        lambda state: (state["x"].sum(0), state), {"x": X}, carry=0
    ),
    passed_scoped=make_scoped_case,
    passed_legacy_mesh=make_legacy_mesh_case,
    passed_after_scoped=lambda: jb.Case(negate_without_scope, X, expect=lambda: -X),
)
for name, factory in cases.items():
    jb.register(factory, name=name)
"""
CASE_NAMES = re.findall(r"(?m)^    ((?:wrong|invalid|passed|unchecked|timed)_\w+)=", RUN_SOURCE)
MESSAGE_PATTERNS = {
    "wrong_fixed_reference": "let expect take the call's arguments",
    "unchecked_singular_solve": "rounding error|a constant passes",
    "unchecked_tied_argmax": "decided by ties",
    "unchecked_flat": "a constant passes",
    "unchecked_centered_mean": "little more than rounding error",
    "unchecked_many_inputs": "within the tolerance of an input",
    "wrong_replicas": r"output\['y'\] is declared replicated.* on device 1 differs",
    "wrong_shard": r"at \[40, 5\] on device 2 got",
    "wrong_sparse": r"at \[\d+, \d+\] got",
    "wrong_partial_output": r"at \[63, 0\] got nan.*write every value",
    "wrong_partial_callback": r"at \[63, 0\] got nan.*write every value",
    "wrong_rule": r'gradient for argument 0 differs .* 0\.0\d+ .*allow="gradient"',
    "timed_nan_gradient": "nan: the output's gradient for argument 0",
    "timed_nan_output": "nan: the output holds NaN",
    "invalid_host_indices": "transfers a host array",
    "wrong_overflow": "x64=True",
    "invalid_large_literal": "x64=True",
    "invalid_carry_order": r"carry=0 .* \{x: float32\[64, 64\]\}, but the output is \(f",
}
AB_SOURCE = """
def register_family(name, factory):
    jb.register(
        jb.args_product(impl=["old", "new"])(lambda impl: factory(impl == "new")), name=name
    )


def make_attention_gradient_case(is_new, bias_gradient=0):
    def compute_loss(params):
        q, k, v = params["qkv"]
        k += params["key_bias"]  # Its exact gradient is zero.
        weights = jax.nn.softmax(q @ k.T / 4) if is_new else jax.nn.softmax(k @ q.T / 4, 0).T
        return ((weights @ v) ** 2).sum() + is_new * bias_gradient * params["key_bias"].sum()

    params = {"qkv": make_normal(3, 64, 16), "key_bias": make_normal(16)}
    return jb.Case(jax.grad(compute_loss), params)


def make_quantization_case(is_new):
    def quantize(x, scales):
        return jnp.round(x / scales if is_new else x * (1 / scales)).astype("int8")

    scales = abs(make_normal(250, 1)) + 1
    return jb.Case(
        quantize, np.float32(np.arange(-50, 50, 0.5) * scales), scales + np.zeros(200, "f4")
    )


def make_mixed_precision_case(is_new, is_narrow):
    def apply_layers(x):
        x = x.astype(BF16 if is_narrow else x.dtype)
        hidden = jnp.tanh(x / 3 if is_new else x * 2 / 6) + x
        return jnp.matmul(hidden, x, preferred_element_type=jnp.float32)

    return jb.Case(apply_layers, X)


solve_identity = lambda a: jnp.linalg.solve(a.T, jnp.eye(len(a))).T
register_family("equal_zero_gradient", make_attention_gradient_case)
register_family("differs_bias_gradient", lambda is_new: make_attention_gradient_case(is_new, 0.01))
register_family("equal_ties", make_quantization_case)
register_family(
    "equal_inverse", lambda is_new: jb.Case(solve_identity if is_new else jnp.linalg.inv, A)
)
register_family("equal_mixed_precision", lambda is_new: make_mixed_precision_case(is_new, True))
register_family("differs_narrowed", lambda is_new: make_mixed_precision_case(is_new, is_new))
register_family(
    "equal_sparse",
    lambda is_new: make_permutation_case(lambda m: m + m if is_new else 2 * m, False, 10**5),
)
register_family(
    "differs_sparse",
    lambda is_new: make_permutation_case(lambda m: m.T if is_new else 2 * m, False, 10**5),
)
register_family("differs_gradient", lambda is_new: make_sine_case(1 + is_new, allow="gradient"))
register_family(
    "equal_labels", lambda is_new: jb.Case(jnp.sort, np.arange(99, 0, -1, "i8" if is_new else "i4"))
)
register_family(
    "differs_partial_output",
    lambda is_new: jb.Case(functools.partial(negate_partly, row_count=64 - is_new), X, jit=False),
)
register_family("wrong_replicas", lambda is_new: make_replicated_case(not is_new))
"""


def run_json_command(directory, command, source, *flags):
    path = write_bench(directory / "bench.py", f"import functools, pytest\n{HELPERS}{source}")
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    result = run_jaxbench(command, path, *flags, env=env)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    flags = "--benchmark_dry_run", "--benchmark_format=json"
    report = run_json_command(tmp_path_factory.mktemp("run"), "run", RUN_SOURCE, *flags)
    return {row["name"]: row for row in report["benchmarks"]}


@pytest.mark.parametrize("name", CASE_NAMES)
def test_each_case_has_expected_outcome(rows, name):
    row, kind = rows[name], name.partition("_")[0]
    details = row["jaxbench"]
    assert details.get("fault") == {"wrong": "wrong", "invalid": "misdeclared"}.get(kind), row
    if kind in ("passed", "unchecked"):
        assert details["check"] == kind, row
    message = row.get("error_message") or " ".join(details["notes"])
    assert re.search(MESSAGE_PATTERNS.get(name, ""), message), message


def test_case_names_match_reported_rows(rows):
    assert sorted(rows) == sorted(CASE_NAMES) and MESSAGE_PATTERNS.keys() <= rows.keys()


@pytest.mark.parametrize(
    "name", ["passed_inverse", "passed_captured_inverse", "passed_stencil", "passed_ties"]
)
def test_case_exceeds_plain_tolerance_and_reports_its_whole_error(rows, name):
    assert rows[name]["max_error"] > 5e-5


def test_only_row_in_64_bit_mode_has_label(rows):
    assert [name for name, row in rows.items() if row.get("label") == "x64"] == [
        "passed_wide_labels"
    ]


@pytest.mark.slow
def test_ab_compares_outputs_with_conditioning(tmp_path):
    flags = "--before=axis:impl=old", "--after=axis:impl=new", "--tolerance=1e5", "--format=json"
    rows = run_json_command(tmp_path, "ab", AB_SOURCE, *flags)["rows"]
    assert len(rows) >= AB_SOURCE.count("\nregister_family(")
    for row in rows:
        verdict = row["verdict"] if row["verdict"] in ("differs", "wrong", "failed") else "equal"
        assert row["name"].startswith(verdict) and (
            verdict != "equal" or not row.get("unverified")
        ), row


@pytest.mark.slow
def test_tune_rejects_wrong_replicas_and_accepts_ill_conditioned_candidates(tmp_path):
    flags = "--over=impl", "--benchmark_filter=wrong_replicas|equal_inverse", "--tolerance=1e5"
    report = run_json_command(tmp_path, "tune", AB_SOURCE, *flags, "--format=json")
    inverse_group, replicas_group = report["groups"]
    assert not inverse_group["rejected"] and len(inverse_group["ties"]) == 1
    assert replicas_group["best"] == {"impl": "old"}
    assert "on device 1 differs" in json.dumps(replicas_group["rejected"])
