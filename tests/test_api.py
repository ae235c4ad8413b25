"""Tests of `jb.measure` and `jb.compare`, including on functions defined in `__main__`."""

import importlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import jaxbench as jb

SCRIPT = """
import dataclasses
jax.config.update("jax_default_matmul_precision", "highest")
with jax.enable_x64(True):
    x = jnp.arange(3, dtype=jnp.float64)

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Params:
    x: object
    factor: int = dataclasses.field(metadata={"static": True})

@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)

x = Params(Box(x), 2)

@jax.jit
def scale_params(params):
    x = params.x.value
    assert x.dtype == np.float64 and jax.config.jax_default_matmul_precision == "highest"
    return int(params.factor) * x

expected = np.float64([0, 2, 4])
measurement = jb.measure(
    scale_params, x, expect=lambda: expected, items=3, repetitions=1, min_time=0.01
)
assert measurement.is_checked and 0 < measurement.real_ns < 1e7
assert abs(measurement.counters["items_per_second"] * measurement.real_ns / 3e9 - 1) < 1e-6
print(measurement)

outcome = jb.compare(scale_params, lambda params: 3 * params.x.value, x, name="<b>")
assert (outcome.verdict, outcome.ratio) == ("differs", None)
print(outcome._repr_html_())
"""
STALE_TRACE_SCRIPT = """
x, FACTOR = np.float32([1, 2]), 1
called, never_called = jax.jit(lambda x: FACTOR * x), jax.jit(lambda x: FACTOR * x)
called(x)
FACTOR = 4
outcome = jb.compare(called, lambda x: never_called(x) + 0 * called(x), x)
assert outcome.verdict == "failed" and "both sides: the function traces to" in outcome.note, outcome
FACTOR = 5
assert never_called(x)[0] == 5, "jb.compare left a trace in the cache of never_called"
"""
BACKWARD_SCRIPT = """
def make_sine(step_count):
    def compute_gradient(x, cotangent):
        step = lambda _, y: jnp.where(jnp.sin(y) > 2, y, cotangent * jnp.cos(x))
        return (jax.lax.fori_loop(0, step_count, step, x),)

    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), compute_gradient)
    return jax.jit(sine)


x, before, after = np.linspace(1, 2, 500, dtype=np.float32), make_sine(2), make_sine(3000)
before(x)  # a cached trace that is not stale
cached_files = os.listdir("user_cache")
outcome = jb.compare(before, after, x, grad=True, same_within=200)
assert (outcome.verdict, outcome.backward.verdict) == ("same", "slower"), outcome
assert "backward pass: slower" in outcome.note
assert os.listdir("user_cache") == cached_files
"""


def test_script_measures_and_compares_functions_defined_in_main(bench):
    script = bench(SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected_text in (
        "One process on",
        "checked",
        "<table>",
        "&lt;b&gt;",
        "ran in one process",
    ):
        assert expected_text in result.stdout
    assert "<b>" not in result.stdout


def test_compare_rejects_stale_trace_reports_backward_pass_and_ignores_user_cache(bench, tmp_path):
    env = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "user_cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, bench(STALE_TRACE_SCRIPT + BACKWARD_SCRIPT)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr


def test_wrong_output_raises_case_error():
    with pytest.raises(jb.CaseError, match="wrong output"):
        jb.measure(lambda x: x + 1, np.float32([1]), expect=lambda: np.float32([1]))


def test_module_edited_after_import_raises_case_error(tmp_path, monkeypatch):
    source = "import jax\n\n@jax.jit\ndef shift(x):\n    return x + {}\n"
    (tmp_path / "edited_kernels.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    from edited_kernels import shift

    (tmp_path / "edited_kernels.py").write_text(source.format(100))
    with pytest.raises(jb.CaseError, match="shift has been edited"):
        jb.measure(shift, np.float32(1))


def test_compare_runs_concurrently_in_two_threads():
    with ThreadPoolExecutor(2) as pool:
        outcomes = pool.map(lambda n: jb.compare(abs, abs, n, same_within=500), (1, 2))
    assert [outcome.verdict for outcome in outcomes] == ["same", "same"]


def test_usage_errors_state_their_cause():
    lock = threading.Lock()
    with pytest.raises(jb.UsageError, match="cannot be sent to another process"):
        jb.measure(lambda: lock)
    with pytest.raises(jb.UsageError, match="--device"):
        jb.compare(abs, abs, 1, device="tpu")
    with pytest.raises(TypeError, match="already has its arguments"):
        jb.measure(jb.Case(abs, 1), 2)


def test_importing_jaxbench_loads_no_other_package():
    code = """
import sys
before = set(sys.modules)
from jaxbench import *
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'jaxbench'}\n"


MODULE_TEMPLATE = """
import dataclasses, functools
import numpy as np

STEPS, SIZES, CACHE = {steps}, {{"n": {size}}}, {{}}
TABLE = np.arange(4.0) * {table}
UNSEEDED, INDICES = np.random.rand(3), range({stop})
multiply_by_factor = functools.partial(np.multiply, {factor})

class Solver:
    def run(self):
        return {method}

def compute_total(start={default}):
    CACHE["called"] = True
    return start + STEPS + SIZES["n"] + TABLE.sum() + multiply_by_factor(1) + Solver().run()
"""
TEMPLATE_VALUES = dict.fromkeys(
    ("steps", "size", "table", "factor", "method", "default", "stop"), 1
)


@pytest.mark.parametrize("edited_field", [*TEMPLATE_VALUES, None])
def test_worker_uses_caller_values_of_edited_module_or_raises_case_error(
    tmp_path, monkeypatch, edited_field
):
    module_name = f"kernels_with_{edited_field}"
    (tmp_path / f"{module_name}.py").write_text(MODULE_TEMPLATE.format(**TEMPLATE_VALUES))
    monkeypatch.syspath_prepend(tmp_path)
    compute_total = importlib.import_module(module_name).compute_total
    expected = compute_total()
    (tmp_path / f"{module_name}.py").write_text(
        MODULE_TEMPLATE.format(**TEMPLATE_VALUES | {edited_field or "unused": 22}) + "# new"
    )
    # The caller's number, dict and array are sent to the worker. The other edits raise CaseError.
    is_synchronized = edited_field in ("steps", "size", "table", None)
    with nullcontext() if is_synchronized else pytest.raises(jb.CaseError, match="has been edited"):
        assert jb.measure(
            compute_total, jit=False, expect=lambda: expected, repetitions=1
        ).is_checked
    del sys.modules[module_name]


def test_module_globals_and_sharding_are_sent_to_worker(bench, tmp_path):
    (tmp_path / "lib.py").write_text("SCALE = 1\ndef scale(x):\n    return SCALE * x\n")
    # Make the mtime of lib.py precede the script's start time, so that lib.py counts as unedited.
    time.sleep(0.1)
    script = """
        import lib
        jax.config.update("jax_num_cpu_devices", 2)
        lib.SCALE = 3
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.P("i"))
        x = jax.device_put(np.arange(4, dtype=np.float32), sharding)
        check = lambda y: len(y.sharding.device_set) == 2
        jb.measure(lib.scale, x, expect=lambda: [0, 3, 6, 9], check=check, repetitions=1)
    """
    result = subprocess.run([sys.executable, bench(script)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
