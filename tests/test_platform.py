"""Tests of device names and `pip:` environments, with a fake CUDA driver and local wheels."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
from conftest import run_jaxbench

from jaxbench.commands.bisect.comparator import PointComparator
from jaxbench.results.record import Record
from jaxbench.sides.environments import ensure_environment, run_uv
from jaxbench.sides.history import build_history
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.pip_config import translate_pip_config
from jaxbench.sides.resolve import SideSources, resolve_sides
from jaxbench.sides.side import parse_side
from jaxbench.system import devices

CUDA_DRIVER_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(int flags) { return !*getenv("CUDA_VISIBLE_DEVICES"); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "device %d of %s", device, getenv("CUDA_VISIBLE_DEVICES"));
    return 0;
}
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_gpu_name_comes_from_cuda_driver(tmp_path, monkeypatch):
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=CUDA_DRIVER_SOURCE, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("JAX_CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(devices, "list_jax_plugins", lambda: ["xla_cuda13"])
    for name in ("jax", "jax._src.xla_bridge"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8f,GPU-3a")
    assert devices.get_default_device_kind() == "device 1 of GPU-8f,GPU-3a"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.get_default_device_kind() == devices.get_cpu_model()


def test_arm_cpu_name_lists_its_core_types(monkeypatch):
    core_template = (
        "model name\t: ARMv8\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: {}\n\n"
    )
    cpu_info = "".join(map(core_template.format, ["0xd0b", "0xd05", "0xd05"]))
    monkeypatch.setattr(devices, "Path", lambda path: SimpleNamespace(read_text=lambda: cpu_info))
    assert devices.get_cpu_model() == "ARM 0x41:0xd05+0x41:0xd0b"


@pytest.fixture
def pip_config_file(tmp_path, monkeypatch):
    """Hide the machine's pip and uv settings, and return the path of pip's configuration file."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "uv.toml").write_text("offline = true")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return tmp_path / "pip.conf"


def test_pip_index_applies_unless_uv_has_its_own(tmp_path, monkeypatch, pip_config_file):
    pip_config_file.write_text("[install]\nindex_url = file:///b\n[global]\nindex-url = file:///a")
    assert translate_pip_config()[1]["UV_INDEX_URL"] == "file:///b"
    monkeypatch.setenv("PIP_INDEX_URL", "file:///c")
    assert translate_pip_config()[1]["UV_INDEX_URL"] == "file:///c"
    (tmp_path / "uv.toml").write_text('[pip]\nindex-url = "file:///d"')
    assert translate_pip_config() == ([], {})


def write_wheel(directory, name, version, *metadata_lines, files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata_lines]
    contents = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": "\n".join(lines),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    contents[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in contents)
    with zipfile.ZipFile(wheel_path := directory / f"{stem}-py3-none-any.whl", "w") as file:
        for path, text in contents.items():
            file.writestr(path, text)
    return wheel_path


def write_module_wheel(directory, name, version, *requirements, path=None):
    """Write a wheel whose module, at `path` or else `name`, defines `__version__`."""
    files = {path or f"{name}/__init__.py": f"__version__ = {version!r}"}
    lines = [f"Requires-Dist: {requirement}" for requirement in requirements]
    return write_wheel(directory, name, version, *lines, files=files)


def create_user_environment(directory, *requirements):
    """Create a virtual environment with `requirements`, and return its site-packages."""
    run_uv("venv", "--python", sys.executable, directory)
    run_uv("pip", "install", "--python", directory, "--no-deps", *requirements)
    return next(directory.glob("lib/*/site-packages"))


def run_python(python, source):
    return subprocess.check_output([python, "-B", "-c", source], text=True).strip()


def test_extra_index_does_not_hide_versions_of_main_index(tmp_path, monkeypatch, pip_config_file):
    for variable, version in ("PIP_INDEX_URL", "1"), ("PIP_EXTRA_INDEX_URL", "2"):
        (directory := tmp_path / version / "sample").mkdir(parents=True)
        write_wheel(directory, "sample", version)
        [wheel_path] = directory.iterdir()
        (directory / "index.html").write_text(f'<a href="{wheel_path.name}">{wheel_path.name}</a>')
        monkeypatch.setenv(variable, directory.parent.as_uri())
    for requirement in ("sample==1", "sample==2"):
        flags = ["--no-header", "--python", sys.executable]
        assert requirement in run_uv("pip", "compile", *flags, "-", stdin=requirement)


@pytest.mark.parametrize("command", ["ab", "bisect"])
def test_pip_sides_use_pip_sources_and_same_cuda_libraries(
    tmp_path, monkeypatch, pip_config_file, command
):
    for name in ("numpy", "scipy", "google-benchmark", "nvidia-cudnn"):
        write_wheel(tmp_path, name, "1")
    write_wheel(tmp_path, "nvidia-cudnn", "2")
    extra_lines = []
    for jax_version, extra in ("0.6.2", "cuda12"), ("0.7.0", "cuda13"):
        write_wheel(tmp_path, f"jax-{extra}-plugin", "1", "Requires-Dist: nvidia-cudnn")
        extra_lines.append(f"Provides-Extra: {extra}")
        extra_lines.append(f'Requires-Dist: jax-{extra}-plugin; extra == "{extra}"')
        write_wheel(tmp_path, "jax", jax_version, *extra_lines)
    pip_config_file.write_text(f"[global]\nno-index = yes\nfind-links = {tmp_path} /nonexistent")
    create_user_environment(tmp_path / "user", "jax", "jax-cuda13-plugin", "nvidia-cudnn==1")
    (bench_path := tmp_path / "bench.py").touch()
    sources, config = SideSources(str(bench_path)), LaunchConfig(bench_path, [], tmp_path)
    specs = [[f"pip:jax=={version}", f"python:{tmp_path}/user"] for version in ("0.6.2", "0.7.0")]
    if command == "ab":
        config = resolve_sides([*map(parse_side, specs)], sources, config, tmp_path, [])[1]
    else:
        history, job = build_history(*specs, tmp_path), SimpleNamespace(configs_by_file=[[config]])
        comparator = PointComparator(history, sources, job, Record([""]), tmp_path)
        config = comparator.prepare_point(history.bad)
    package_paths = Path(config.python).parent.parent.glob("lib/*/site-packages/*.dist-info")
    assert {path.stem for path in package_paths} >= {
        "jax-0.7.0",
        "jax_cuda12_plugin-1",
        "nvidia_cudnn-1",
    }
    assert not list(Path(config.python).parent.parent.glob("lib/*/site-packages/jax_cuda13*"))


@pytest.fixture
def wheel_directory(tmp_path, pip_config_file):
    """Return the directory that is the only package source."""
    (directory := tmp_path / "wheels").mkdir()
    pip_config_file.write_text(f"[global]\nno-index = yes\nfind-links = {directory}")
    return directory


def test_pip_side_keeps_replaces_or_omits_user_packages(tmp_path, bench, wheel_directory):
    for version in "123":
        write_module_wheel(wheel_directory, "core", version)
        write_module_wheel(wheel_directory, "unrelated", version)
    for version, bound in ("1", "1"), ("2", "1"), ("3", "2"):
        write_module_wheel(wheel_directory, "layers", version, f"core>={bound}")
        write_module_wheel(wheel_directory, "models", version, f"layers>={version}")
    write_module_wheel(wheel_directory, "unsolvable", "1", "core>=2")
    write_module_wheel(wheel_directory, "project", "9")  # an unrelated package of the same name
    (tmp_path / "src").mkdir()
    (tmp_path / "src/project.py").write_text("__version__ = 'editable'")
    files = {"project.pth": "../../../../src"}
    project_wheel = write_wheel(tmp_path, "project", "1", "Requires-Dist: core>=2", files=files)
    requirements = ["core==2", "unrelated==1", "layers", "models", "unsolvable", project_wheel]
    site_directory = create_user_environment(tmp_path / "user", *requirements)
    # JAX and the other packages of this environment are absent from `wheel_directory`.
    (site_directory / "base.pth").write_text(sysconfig.get_path("purelib"))
    bench_path = bench("""
        import importlib.util, core, layers, models, project, unrelated
        assert (project.__version__, unrelated.__version__) == ("editable", "1")
        assert bool(importlib.util.find_spec("unsolvable")) == (core.__version__ == "2")

        @jb.register
        def add():
            return jb.Case(lambda x: x + 1, jnp.ones(4))
    """)
    base = f"python:{tmp_path}/user"
    sides = [f"--before={base}", "--before=pip:core==1", f"--after={base}"]
    result = run_jaxbench("ab", bench_path, *sides, "--format=json", "--tolerance=50%")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {"what": "package layers", "before": "2", "after": "3"} in report["differences"]
    assert [note.partition("pip:core==1 ")[2] for note in report["notes"][:3]] == [
        "has layers 2 (yours: 3), models 2 (yours: 3).",
        "omits unsolvable 1, which has no compatible version.",
        "keeps project 1, although it requires core>=2.",
    ]


@pytest.fixture
def user_python(tmp_path, wheel_directory):
    """Return the interpreter of an environment with a fake JAX 2, its plugin and a namespace."""
    for name in ("numpy", "scipy", "google-benchmark"):
        write_wheel(wheel_directory, name, "1")
    for version in "12":
        write_module_wheel(wheel_directory, "jax", version, f"jaxlib=={version}")
        write_module_wheel(wheel_directory, "jaxlib", version, path=f"jaxlib/v{version}.py")
        write_module_wheel(wheel_directory, "b", version, f"jax>={version}", path="namespace/b.py")
    write_module_wheel(wheel_directory, "a", "1", path="namespace/a.py")
    write_module_wheel(wheel_directory, "backend", "1", path="jax_plugins/backend.py")
    names = ["jax", "jaxlib", "numpy", "scipy", "google-benchmark", "a", "b", "backend"]
    create_user_environment(tmp_path / "user", *names)
    return str(tmp_path / "user/bin/python")


def test_pip_side_hides_replaced_files_and_does_not_modify_user_environment(tmp_path, user_python):
    user_paths = set((tmp_path / "user").rglob("*"))
    source = """
from importlib.util import find_spec
from namespace import a, b
print(a.__version__, b.__version__, bool(find_spec("jaxlib.v2")), bool(find_spec("jax_plugins")))
"""
    for requirement, expected in ("jax==1", "1 1 False False"), ("b==1", "1 1 True True"):
        assert run_python(ensure_environment(user_python, [requirement], None), source) == expected
    assert run_python(user_python, source) == "1 2 True True"
    assert {path for path in (tmp_path / "user").rglob("*") if "__pycache__" not in path.parts} == {
        path for path in user_paths if "__pycache__" not in path.parts
    }


def test_pip_environment_is_cached_until_user_packages_change(user_python, wheel_directory):
    python = ensure_environment(user_python, ["jax==1"], None)
    hidden_directory = wheel_directory.rename(wheel_directory.with_name("hidden"))
    assert ensure_environment(user_python, ["jax==1"], None) == python
    hidden_directory.rename(wheel_directory)
    wheel_path = write_module_wheel(wheel_directory, "added", "1")
    run_uv("pip", "install", "--python", user_python, wheel_path)
    python = ensure_environment(user_python, ["jax==1"], None)
    assert run_python(python, "import added; print(added.__version__)") == "1"


def test_requested_release_replaces_local_package_of_same_version(tmp_path, user_python):
    wheel_path = write_wheel(tmp_path, "a", "1", files={"namespace/a.py": "__version__ = 'local'"})
    run_uv("pip", "install", "--python", user_python, wheel_path)
    for requirement, expected in ("jax==1", "local"), ("a==1", "1"):
        python = ensure_environment(user_python, [requirement], None)
        assert run_python(python, "from namespace import a; print(a.__version__)") == expected


def test_replaced_library_is_contemporary_with_jax(
    tmp_path, monkeypatch, user_python, wheel_directory, pip_config_file
):
    write_module_wheel(wheel_directory, "b", "1.5", "jax>=1", path="namespace/b.py")
    upload_dates = {"b-1": "2024-02-01", "b-1.5": "2024-06-01"}

    class IndexHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith(".whl"):
                return super().do_GET()
            files = [
                {
                    "filename": path.name,
                    "url": f"/{path.name}",
                    "hashes": {},
                    "upload-time": upload_dates.get(path.name.partition("-py3")[0], "2024-01-01")
                    + "T00:00:00Z",
                }
                for path in wheel_directory.glob(f"{self.path.strip('/').replace('-', '_')}-*")
            ]
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.end_headers()
            self.wfile.write(json.dumps({"files": files}).encode())

    handler = partial(IndexHandler, directory=wheel_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "uv.toml").write_text("")
        pip_config_file.write_text(f"[global]\nindex-url = http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        python = ensure_environment(user_python, ["jax==1"], None)
        server.shutdown()
    assert run_python(python, "from namespace import b; print(b.__version__)") == "1"
