"""Tests of the parent process's GPU scheduling, with workers that report a fake GPU."""

import json
import os
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from conftest import run_jaxbench, write_bench
from simulation import SimulatedCase, Simulation

from jaxbench.errors import UsageError
from jaxbench.protocol import Load, Prepare
from jaxbench.sides import environments
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.side import parse_side
from jaxbench.worker.guards.identity import compute_program_digest, compute_program_signature
from jaxbench.worker.guards.monitoring import Program

pytestmark = pytest.mark.all_cores
FAKE_GPU_BENCH = """
import json
from jaxbench.worker import backend
from jaxbench.worker.probes import passes

def log_event(kind, value):
    with open("log", "a") as file:
        print(json.dumps([kind, os.getpid(), value]), file=file)

def describe_fake_gpu(describe=backend.describe_backend):
    description = describe()
    description["device"]["platform"] = "gpu"
    return description

def log_trace(*args, original_trace=jax.profiler.trace, **kwargs):
    log_event("session", None)
    return original_trace(*args, **kwargs)

backend.describe_backend, passes.is_tracing_cheap = describe_fake_gpu, bool
jax.profiler.trace = log_trace

@jb.register
def sine():
    log_event("cache", jax.config.jax_enable_compilation_cache)
    return jb.Case(jnp.sin, np.ones(1000, np.float32))
"""


@pytest.fixture(scope="module")
def fake_gpu_run(tmp_path_factory):
    """The `ab` report for FAKE_GPU_BENCH, and the events that its workers logged."""
    directory = tmp_path_factory.mktemp("gpu")
    write_bench(directory / "bench.py", FAKE_GPU_BENCH)
    env = {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache"), "XLA_CLIENT_MEM_FRACTION": "0.4"}
    flags = ["--metric=device_ns", "--tolerance=900", "--format=json"]
    result = run_jaxbench("ab", "bench.py", *flags, cwd=directory, env=os.environ | env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), list(
        map(json.loads, (directory / "log").read_text().splitlines())
    )


def get_logged_events(fake_gpu_run, *kinds):
    """Return (pid, value) for each logged event of one of `kinds`."""
    return [(pid, value) for kind, pid, value in fake_gpu_run[1] if kind in kinds]


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_compilations_overlap_and_use_cache_only_on_cpu(platform):
    cases = [SimulatedCase(can_share_process=index % 2 == 0) for index in range(8)]
    simulation = Simulation(cases, 0, "noiseless", core_count=16, platforms=[platform] * 2)
    simulation.run_ab()
    events = simulation.list_events(Load | Prepare)
    has_overlap = any(earlier.end_time > later.start_time for earlier, later in pairwise(events))
    uses_cache = any(event.request.cache_directory for event in events)
    assert has_overlap == uses_cache == (platform == "cpu")


def test_user_compilation_cache_is_disabled(fake_gpu_run):
    assert {value for _, value in get_logged_events(fake_gpu_run, "cache")} == {False}


def test_trial_has_one_device_time_sample_per_side(fake_gpu_run):
    trials = fake_gpu_run[0]["paired"]["cases"][0]["visits"]
    # On a CPU, if profiling slows the calls, the trace is repeated in up to seven more sessions.
    assert 2 * len(trials) <= len(get_logged_events(fake_gpu_run, "session")) <= 16 * len(trials)
    assert {len(side_samples) for trial in trials for side_samples in trial["device_ns"]} == {1}
    assert fake_gpu_run[0]["rows"][0]["ratio_low"]


def test_memory_fraction_is_recorded(fake_gpu_run):
    assert '"XLA_CLIENT_MEM_FRACTION": "0.4"' in json.dumps(fake_gpu_run[0])


def test_sides_on_different_platforms_are_usage_error_unless_jax_platforms_is_set():
    def run_ab(before_spec):
        simulation = Simulation([SimulatedCase()], 0, "noiseless", platforms=["cpu", "gpu"])
        return simulation.run_ab(sides=[parse_side([before_spec]), parse_side([])])

    with pytest.raises(UsageError, match="on the cpu, but working tree on the gpu"):
        run_ab("env:PLATFORM=cpu")
    assert run_ab("env:JAX_PLATFORMS=cpu").cases[0].trials


def test_gpu_program_signature_ignores_autotuning_result(monkeypatch):
    def make_programs(fn, hlo_text):
        return [Program("f", jax.make_jaxpr(fn)(1.0), SimpleNamespace(as_text=lambda: hlo_text))]

    original_programs = make_programs(abs, "a")
    retuned_programs = make_programs(abs, "b")
    sine_programs = make_programs(jax.lax.sin, "a")
    assert compute_program_signature(original_programs) != compute_program_signature(
        retuned_programs
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert (
        compute_program_signature(original_programs)
        == compute_program_signature(retuned_programs)
        != compute_program_signature(sine_programs)
    )
    digests = [
        compute_program_digest(programs, programs[0].executable.as_text())
        for programs in (original_programs, retuned_programs, sine_programs)
    ]
    assert digests[0] == digests[1] != digests[2]
    doubling_programs, tripling_programs = (
        make_programs(jax.numpy.full(3, n).__mul__, "a") for n in (2.0, 3.0)
    )
    assert compute_program_signature(doubling_programs) != compute_program_signature(
        tripling_programs
    )


def test_device_gpu_does_not_restrict_jax_platforms():
    assert LaunchConfig(Path(), [], Path(), device="gpu").interpreter[1]["JAX_PLATFORMS"] == ""


def write_wheel(directory, name, version, extras=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    for extra in extras:
        lines += [
            f"Provides-Extra: {extra}",
            f'Requires-Dist: jax-{extra}-plugin; extra == "{extra}"',
        ]
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as file:
        file.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        file.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.parametrize(
    ("jax_version", "expected_plugin"), [("0.6.2", "cuda12"), ("0.7.0", "cuda13")]
)
def test_pip_side_installs_cuda_plugin_supported_by_its_jax(
    tmp_path, monkeypatch, jax_version, expected_plugin
):
    for name in ("numpy", "scipy", "google-benchmark", "jax-cuda12-plugin", "jax-cuda13-plugin"):
        write_wheel(tmp_path, name, "1")
    write_wheel(tmp_path, "jax", "0.6.2", ["cuda12"])
    write_wheel(tmp_path, "jax", "0.7.0", ["cuda12", "cuda13"])
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{tmp_path}"]\n')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    environments.run_uv("venv", "--python", sys.executable, tmp_path / "user")
    environments.run_uv("pip", "install", "--python", tmp_path / "user", "jax[cuda13]")
    python = environments.ensure_environment(
        str(tmp_path / "user/bin/python"), [f"jax=={jax_version}"], None
    )
    plugin_paths = Path(python).parent.parent.glob("lib/*/site-packages/jax_cuda*")
    assert [path.name.split("_")[1] for path in plugin_paths] == [expected_plugin]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
def test_check_gpu_script_continues_after_failure_and_writes_outputs(tmp_path):
    script = Path(__file__).parent.parent / "scripts/check_gpu.py"
    command = [sys.executable, script, tmp_path, "--only=tiny_kernels", "--only=pallas"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["figures.md", "runs.tar.gz"]
    assert (tmp_path / "figures.md").read_text().count("needs a GPU") == 2
