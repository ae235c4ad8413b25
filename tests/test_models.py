"""Tests of `run`, `ab` and `explain` on models in each library's idiomatic style."""

import json
import random

import pytest
from conftest import run_jaxbench, write_bench

from jaxbench.stats.time_ranges import allocate_durations, compute_union_duration

MODELS_SOURCE = """
from functools import partial

import equinox as eqx
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.experimental import pallas

X = np.random.default_rng(0).standard_normal((8, 16), np.float32)
SGD = optax.sgd(0.01, momentum=0.9)
NNX_DECORATORS = {"undecorated": lambda fn: fn, "library": nnx.jit}
EQUINOX_DECORATORS = {"undecorated": lambda fn: fn, "library": eqx.filter_jit}
JAX_DECORATORS = {"undecorated": lambda fn: fn, "library": jax.jit}


def register_family(impls):
    return lambda factory: jb.register(jb.args_product(impl=impls)(factory))


def compute_loss(model, x):
    return jnp.mean(model(x) ** 2)


def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(compute_loss)(model, x)
    optimizer.update(model, gradients)
    return loss


def make_tied_model():
    layer = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, nnx.tanh, layer)
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param)


def train_copies(model, optimizer, x):
    copies = nnx.clone((model, optimizer))
    train_step(*copies, jnp.asarray(x))
    return copies


@register_family(NNX_DECORATORS)
def no_output(impl):
    def fn(model, optimizer, x):
        train_step(model, optimizer, x)

    return jb.Case(impl(fn), *make_tied_model(), X, expect=train_copies)


@register_family(NNX_DECORATORS)
def carry(impl):
    return jb.Case(
        impl(train_step),
        *make_tied_model(),
        X,
        carry=(0, 1),
        expect=lambda m, _, x: compute_loss(m, x),
    )


@register_family(NNX_DECORATORS)
def forward(impl):
    return jb.Case(impl(compute_loss), make_tied_model()[0], X, grad=True, expect=compute_loss)


@jb.register
def donation():
    fn = nnx.jit(train_step, donate_argnums=(0, 1))
    return jb.Case(fn, *make_tied_model(), X, expect=lambda model, _, x: compute_loss(model, x))


@register_family(EQUINOX_DECORATORS)
def equinox(impl):
    def fn(model, state, x):
        loss, gradients = eqx.filter_value_and_grad(lambda m: compute_loss(jax.vmap(m), x))(model)
        updates, state = SGD.update(gradients, state)
        return eqx.apply_updates(model, updates), state, loss

    model = eqx.nn.MLP(16, 16, 16, 1, key=jax.random.key(0))
    state = SGD.init(eqx.filter(model, eqx.is_array))
    return jb.Case(impl(fn), model, state, X, carry=(0, 1), expect=fn)


@register_family(JAX_DECORATORS)
def train_state(impl):
    def fn(state, x):
        gradients = jax.grad(
            lambda params: compute_loss(lambda y: state.apply_fn(params, y), x)
        )(state.params)
        return state.apply_gradients(grads=gradients)

    model = linen.Dense(16)
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=SGD)
    return jb.Case(impl(fn), state, X, expect=fn)


@register_family(JAX_DECORATORS)
def reference(impl):
    def fn(ref):
        ref[...] = -ref[...]

    return jb.Case(impl(fn), jax.new_ref(jnp.asarray(X)), expect=lambda: -X)


@jb.register
def interpreted():
    def kernel(x, out):
        out[...] = 2 * x[...]

    fn = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    return jb.Case(fn, X, expect=lambda: 2 * X)


@jb.register
def jit_wrapper():
    def call_untraced(model, x):
        assert not isinstance(x, jax.core.Tracer), "x is a tracer, so the wrapper was jitted again"
        return jitted_fn(model, x)

    class JitWrapper:
        __call__, lower = staticmethod(call_untraced), print

    jitted_fn = eqx.filter_jit(lambda model, x: model(x))
    return jb.Case(JitWrapper(), eqx.nn.Linear(16, 2, key=jax.random.key(0)), X[0], donate=1)


class OpaqueModel:
    weights = None


def make_opaque_case():
    model = OpaqueModel()
    model.weights = jnp.asarray(X)
    return jb.Case(lambda model, x: model.weights * x, model, X)


jb.register(make_opaque_case, name="rejected_opaque")
jb.register(lambda: jb.Case(jax.jit(train_step), *make_untied_model(), X), name="rejected_jax_jit")
jb.register(
    lambda: jb.Case(partial(jax.jit(train_step), x=X), *make_untied_model()),
    name="rejected_inner_jit",
)
jb.register(
    lambda: jb.Case(eqx.filter_jit(train_step), *make_untied_model(), X),
    name="rejected_equinox_jit",
)


@jb.register
def returned_state():
    def fn(model, state):
        return model, jax.vmap(model, (0, None), (0, None), axis_name="b")(X, state)[1]

    model_and_state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(16, "b", mode="ema")
    return jb.Case(eqx.filter_jit(fn, donate="all"), *model_and_state, carry=(0, 1))


def make_untied_model():
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param)


@register_family(NNX_DECORATORS)
def wrong_update(impl):
    # Negated gradients would diverge to NaN, and so fail the row, if it is sampled for long enough.
    def train_with_scaled_gradients(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(compute_loss)(model, x)
        optimizer.update(model, jax.tree.map(lambda gradient: gradient / 4, gradients))
        return loss

    fn = impl(train_with_scaled_gradients if impl is nnx.jit else train_step)
    return jb.Case(fn, *make_untied_model(), X, expect=lambda model, _, x: compute_loss(model, x))


@register_family(NNX_DECORATORS)
def same_update(impl):
    return jb.Case(impl(train_step), *make_untied_model(), X)
"""
CHECKED_FAMILIES = ["no_output", "carry", "forward", "equinox", "train_state", "reference"]


@pytest.fixture(scope="module")
def bench_file(tmp_path_factory):
    return write_bench(tmp_path_factory.mktemp("models") / "bench.py", MODELS_SOURCE)


@pytest.fixture(scope="module")
def rows(bench_file):
    flags = ["--benchmark_min_time=3x", "--benchmark_filter=-_update", "--benchmark_format=json"]
    result = run_jaxbench("run", bench_file, "--memory", *flags)
    return {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}


@pytest.mark.parametrize("impl", ["undecorated", "library"])
@pytest.mark.parametrize("family", CHECKED_FAMILIES)
def test_model_step_is_timed_and_passes_check(rows, family, impl):
    row = rows[f"{family}/impl:{impl}"]
    assert row["jaxbench"]["check"] == "passed", row
    assert row["real_time"] > 0 and "peak_bytes" in row
    assert ("backward_ns" in row) == (family == "forward")


def test_library_jit_is_not_rewrapped_and_may_donate(rows):
    assert "error_message" not in rows["jit_wrapper"] | rows["returned_state"]
    assert rows["donation"]["jaxbench"]["check"] == "passed"


def test_interpreted_pallas_kernel_has_interpreted_note(rows):
    assert rows["interpreted"]["jaxbench"]["notes"][0].startswith("interpreted")


def test_opaque_model_and_dropped_update_are_rejected(rows):
    assert "not a pytree" in rows["rejected_opaque"]["error_message"]
    for jit_kind in ("jax", "inner", "equinox"):
        assert "dead code" in rows[f"rejected_{jit_kind}_jit"]["error_message"]


def test_ab_reports_differs_only_when_updated_arguments_differ(bench_file):
    flags = ["--before=axis:impl=undecorated", "--after=axis:impl=library", "--tolerance=5000"]
    result = run_jaxbench("ab", bench_file, *flags, "--benchmark_filter=_update", "--format=json")
    wrong_row, correct_row = json.loads(result.stdout)["rows"]
    assert wrong_row["verdict"] == "differs" and "argument" in wrong_row["note"]
    assert correct_row["verdict"] in ("same", "slower"), correct_row


LAYERS_SOURCE = """
from flax import nnx

X, WIDTHS = np.ones((256, 128), np.float32), (128, 1536, 128)


class MlpBlock(nnx.Module):
    def __init__(self, width, rngs):
        self.up, self.down = nnx.Linear(128, width, rngs=rngs), nnx.Linear(width, 128, rngs=rngs)

    def __call__(self, x):
        return self.down(self.up(x))  # hotspot


class MlpModel(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List(MlpBlock(width, nnx.Rngs(0)) for width in WIDTHS)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def apply_scoped_layers(weights, x):
    for index, w in enumerate(weights):
        with jax.named_scope(f"größe_{index}"):
            x = x @ w @ w.T  # hotspot
    return x.sum()


def sort_eagerly(x):
    return jnp.sort(x) + 1


compute_gradient = nnx.jit(nnx.grad(lambda model, x: model(x).sum()))
weights = [np.ones((128, width), np.float32) / 99 for width in WIDTHS]
jb.register(lambda: jb.Case(compute_gradient, MlpModel(), X), name="objects")
jb.register(lambda: jb.Case(jax.grad(apply_scoped_layers), weights, X), name="scopes")
jb.register(lambda: jb.Case(sort_eagerly, X, jit=False), name="eager")
"""


def test_explain_lists_slowest_layer_first_with_source_line(bench):
    bench_file = bench(LAYERS_SOURCE)
    objects_case, scopes_case, eager_case = json.loads(
        run_jaxbench("explain", bench_file, "--format=json").stdout
    )["cases"]
    source_lines = bench_file.read_text().splitlines()
    for case, layer_name in ((objects_case, "blocks[1]"), (scopes_case, "größe_1")):
        top_layer, top_line = case["layers"][0], case["lines"][0]
        assert (top_layer["name"], top_layer["file"]) == (layer_name, str(bench_file))
        assert source_lines[top_layer["line"] - 1].endswith("# hotspot") and top_line[
            "code"
        ].endswith("# hotspot")
        assert min(top_layer["forward_ns"], top_layer["backward_ns"]) > 0
        assert case["attributed_share"] > 0.9
        outermost_layers = [layer for layer in case["layers"] if not layer["depth"]]
        for entries in (outermost_layers, case["lines"]):
            assert sum(entry["ns"] for entry in entries) == pytest.approx(case["device_ns"])
    assert {"blocks[1]/up", "blocks[1]/down"} <= {layer["name"] for layer in objects_case["layers"]}
    assert (eager_case["layers"][0]["name"], eager_case["attributed_share"]) == ("sort", 0)


@pytest.mark.parametrize("seed", range(20))
def test_allocated_durations_match_brute_force_reference(seed):
    rng = random.Random(seed)
    time_ranges = [(start := rng.randrange(20), start + rng.randrange(8)) for _ in range(8)]
    is_background, expected = [rng.random() < 0.3 for _ in time_ranges], [0] * len(time_ranges)
    for timestamp in range(30):
        active_indices = [
            index for index, (start, end) in enumerate(time_ranges) if start <= timestamp < end
        ]
        for index in (
            allocated_indices := [index for index in active_indices if not is_background[index]]
            or active_indices
        ):
            expected[index] += 1 / len(allocated_indices)
    assert allocate_durations(time_ranges, is_background) == pytest.approx(expected)
    assert sum(expected) == pytest.approx(compute_union_duration(time_ranges))
