"""Tests of the API in a real Jupyter kernel, on models whose classes are defined in cells."""

import json

import pytest
from conftest import HEADER, run_jaxbench
from IPython.core.error import UsageError
from jupyter_client.manager import start_new_kernel

from jaxbench.api.magic import split_statements

MODELS_CELL = """
import equinox as eqx
from flax import linen, nnx, struct

x = np.ones((64, 64), np.float32)

class CountingModel(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        self.call_count = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.call_count[...] += 1
        return self.layer(x)

class ScaledModel(eqx.Module):
    layer: eqx.nn.Linear
    activation: object
    repeat_count: int = eqx.field(static=True, default=2)

    def __call__(self, x):
        return sum(self.activation(jax.vmap(self.layer)(x)) for _ in range(self.repeat_count))

class DenseModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(x)

class LinenState(struct.PyTreeNode):
    params: dict
    model: linen.Module = struct.field(pytree_node=False)

    def __call__(self, x):
        return self.model.apply(self.params, x)

models = {
    "nnx": CountingModel(),
    "equinox": ScaledModel(eqx.nn.Linear(64, 64, key=jax.random.key(0)), jax.nn.relu),
    "linen": LinenState(DenseModel().init(jax.random.key(0), x), DenseModel()),
    "invalid": None,
}
expected = {name: np.asarray(model(x)) for name, model in models.items() if model}

def apply_model(model, x):
    return model(x)
"""
GRID_CELL = """
@jb.register
@jb.args_product(library=list(models))
def forward(library):
    return jb.Case(apply_model, models[library], x, expect=lambda: expected.get(library))
"""


@pytest.fixture(scope="module")
def notebook_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def execute_cell(notebook_directory):
    """Yield a function that executes a cell and returns its display data, if any."""
    manager, client = start_new_kernel(cwd=notebook_directory)

    def execute_code(code):
        messages = []
        reply = client.execute_interactive(code, timeout=200, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return next(
            (message["content"]["data"] for message in messages if "data" in message["content"]),
            None,
        )

    execute_code(HEADER + MODELS_CELL)
    yield execute_code
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_registered_grid_runs_with_probes_and_is_saved(execute_cell, notebook_directory):
    execute_cell(GRID_CELL)
    execute_cell(GRID_CELL)
    display_data = execute_cell(
        "result = jb.run(memory=True, device_time=True, min_time=0.01)\nresult"
    )
    assert (
        "<table>" in display_data["text/html"]
        and "forward/library:linen" in display_data["text/plain"]
    )
    execute_cell(
        "assert list(result.errors) == ['forward/library:invalid']; result.save('grid.json')"
    )
    execute_cell("assert result['forward/library:nnx'].counters['peak_bytes'] >= x.nbytes")
    *rows, failed_row = json.loads((notebook_directory / "grid.json").read_text())["benchmarks"]
    assert [row["jaxbench"]["check"] for row in rows] == ["passed"] * 3 and failed_row[
        "error_message"
    ]
    assert all(0 < row["device_ns"] <= row["real_time"] * 1.001 for row in rows)
    assert (
        "equinox" in run_jaxbench("rank", notebook_directory / "grid.json", "--by=library").stdout
    )


def test_comparison_by_peak_bytes_is_saved_with_its_ratio(execute_cell, notebook_directory):
    execute_cell("""
compute_max_by_sorting = lambda x: jnp.sort(jnp.tile(x, (50, 1)), axis=0)[-1]
result = jb.compare(compute_max_by_sorting, lambda x: x.max(0), x, metric="peak_bytes")
assert result.ratio < 0.1, result
result.save("ab.json")
""")
    [row] = json.loads(
        run_jaxbench("compare", notebook_directory / "ab.json", "--format=json").stdout
    )["rows"]
    assert row["ratio"] < 0.1


def test_explain_shows_source_lines_of_cell(execute_cell):
    display_data = execute_cell(
        "jb.explain(apply_model, models['nnx'], np.ones((2000, 64), np.float32))"
    )
    assert "return self.layer(x)" in display_data["text/plain"]


def test_magic_waits_for_discarded_work_and_compares_two_statements(execute_cell):
    execute_cell("""
%load_ext jaxbench
large, small = jnp.ones((700, 700)), np.ones(3)
def discard_product():
    large @ large
result = %jaxbench discard_product()
assert result.real_ns > 1e6 and result.name == "discard_product()", result
result = %jaxbench y = jnp.asarray(small, dtype="float64"); assert y.dtype == "float32"
assert result.real_ns < 1e6, result
values = jnp.arange(20_000.0)
""")
    text = execute_cell("%jaxbench jnp.sort(values)[-1] vs values.max()")["text/plain"]
    assert "faster" in text and "jnp.sort(values)[-1]" in text


@pytest.mark.parametrize(
    ("line", "cell", "statements"),
    [
        ("f(x); g(x)", None, ["f(x); g(x)"]),
        ("f(' vs ') vs vs + 1", None, ["f(' vs ')", "vs + 1"]),
        ("", "y = f(x)\ng(y)", ["y = f(x)\ng(y)"]),
        ("", "f(x)\n\ng(\n x)\n", ["f(x)", "g(x)"]),
    ],
)
def test_magic_splits_statements(line, cell, statements):
    assert split_statements(line, cell) == statements


@pytest.mark.parametrize(("line", "cell"), [("", None), ("f(", None)])
def test_magic_rejects_other_input_with_its_usage(line, cell):
    with pytest.raises(UsageError, match="above the code"):
        split_statements(line, cell)
