"""Tests of scripts, pasted sessions and notebooks as targets, through the real command."""

import json
import textwrap

import numpy as np
import pytest
from conftest import run_jaxbench
from repositories import create_commit, run_git, write_files

IMPORTS = "import functools, os, sys, time, timeit; import jax, jax.numpy as jnp, numpy as np\n"


def write_script(directory, body, name="repro.py"):
    (directory / name).write_text(IMPORTS + textwrap.dedent(body).lstrip("\n"))
    return directory / name


def run_script(script, *flags, status=0):
    """Return the rows of `jaxbench run script` by name, and its standard error."""
    arguments = "run", script.name, "--benchmark_format=json", "--benchmark_min_time=0.02s", *flags
    result = run_jaxbench(*arguments, cwd=script.parent)
    assert result.returncode == status, result.stderr
    return {row["name"]: row for row in json.loads(result.stdout)["benchmarks"]}, result.stderr


def list_notes(row, tag=""):
    return [note for note in row["jaxbench"].get("notes", []) if note.startswith(tag)]


def locate(script, marker):
    """Return the `file:line` of the line of `script` that contains `marker`."""
    [number] = (n for n, line in enumerate(script.read_text().split("\n"), 1) if marker in line)
    return f"{script.name}:{number}"


@pytest.fixture(scope="module")
def mixed_script(tmp_path_factory):
    script = write_script(
        tmp_path_factory.mktemp("mixed"),
        """
        print("arguments", sys.argv[1:])
        @jax.jit
        def inner(x):
            with jax.ensure_compile_time_eval():
                factor = jnp.exp(0.0)
            return x @ x * factor
        @jax.jit
        def product(x): return inner(x) @ x
        @jax.jit
        def double(values): return values * 2
        @functools.partial(jax.jit, donate_argnums=0, static_argnames="scale")
        def update(state, scale): return state * scale
        total = jax.jit(lambda x: x.sum())
        x = jnp.ones((700, 700))

        start = time.perf_counter()
        for _ in range(3):
            product(x)
        print(time.perf_counter() - start)  # wrong timer
        start = time.time_ns()
        product(x).block_until_ready()
        print(time.time_ns() - start)
        start = time.time()
        total(state := x + 1).block_until_ready()
        print("first call", time.time() - start)
        start = time.time()
        total(state).block_until_ready()
        print("second call", time.time() - start)

        for size in range(1, 13):
            double(np.ones(size))  # new shape
        for _ in range(3):
            state = update(state, scale=2)
        for _ in range(3):
            jax.jit(lambda v: v + 1)(x)  # new function
        for _ in range(10):
            jax.lax.fori_loop(0, 2, lambda i, v: v + i, 0)  # eager loop
        jax.grad(lambda v: jax.jit(jnp.sin)(v))(1.0)
        compiled = jax.jit(jnp.cos).lower(x).compile()
        compiled(x)
        def mapped(row): return row.sum()
        jax.pmap(mapped)(x[None])

        for size in (20, 700):
            y = x[:size, :size].block_until_ready()
            timeit.timeit(lambda: jnp.dot(y, y).block_until_ready(), number=2)
        def discard(): jnp.dot(x, x)
        timeit.repeat(discard, number=2, repeat=2)  # wrong timeit
        timeit.timeit("time.sleep(delay)", "from __main__ import time; delay = 0.003", number=1)
        jax.clear_caches()
        sys.exit(0)
        """,
    )
    return script, *run_script(script, "--", "--own-flag")


def test_outermost_calls_and_statements_become_rows(mixed_script):
    _, rows, stderr = mixed_script
    assert list(rows) == [
        *("script", "product", "total", *(f"double/shape:{size}" for size in (1, 2, 3, 4, 12))),
        *("update", "lambda", "cos", "mapped"),
        *(f"timeit:jnp.dot(y,y)/shape:{size}x{size}" for size in (20, 700)),
        *("timeit:discard", "timeit:time.sleep(delay)"),
    ]
    assert stderr.count("arguments ['--own-flag']") == 1
    assert not any(row.get("error_occurred") or row.get("skipped") for row in rows.values())
    assert rows["double/shape:1"]["jaxbench"]["x64"] is False  # although NumPy passed float64


def test_rows_wait_for_their_work_with_the_variables_of_their_time(mixed_script):
    times = {name: row["real_time"] for name, row in mixed_script[1].items()}
    small_ns, large_ns = (times[f"timeit:jnp.dot(y,y)/shape:{n}x{n}"] for n in (20, 700))
    assert min(large_ns, times["timeit:discard"], times["product"]) > 10 * small_ns
    assert times["timeit:time.sleep(delay)"] > 3e6
    assert not list_notes(mixed_script[1]["timeit:discard"], "unwaited")


def test_compile_counters_add_up(mixed_script):
    rows = mixed_script[1]
    for row in (rows["script"], rows["product"]):
        stages = [row[name] for name in ("trace_time", "lowering_time", "backend_compile_time")]
        assert min(stages) > 0 and row["compile_time"] == pytest.approx(sum(stages))
    assert rows["product"]["compile_time"] < rows["script"]["compile_time"]
    assert rows["script"]["compile_time"] * 1e9 < rows["script"]["real_time"]
    assert rows["script"]["compilation_count"] >= 12 + 3 + 10


def test_findings_name_the_line_and_the_cause(mixed_script):
    script, rows, _ = mixed_script
    timer, statement = locate(script, "wrong timer"), locate(script, "wrong timeit")
    unsynchronized_notes = list_notes(rows["script"], "unsynchronized")
    assert [note.split()[4] for note in unsynchronized_notes] == [timer, statement]
    assert f"{timer} includes compilation of product" in list_notes(rows["script"], "cold")[0]
    assert not any("of total" in note for note in list_notes(rows["script"], "cold"))
    shape_note, function_note, eager_note = list_notes(rows["script"], "recompiles")
    assert shape_note == (
        f"recompiles: double recompiled 11 times, first at {locate(script, 'new shape')}, because "
        "the shape of values changed from (1,) to (2,)"
    )
    assert f"{locate(script, 'new function')}, because it is jitted anew" in function_note
    assert locate(script, "eager loop") in eager_note and "10 times" in eager_note


def test_variants_keep_their_own_state_and_identity_in_every_run(tmp_path):
    script = write_script(
        tmp_path,
        """
        import msgpack, random, threading, types
        msgpack.packb({"saved_at": time.time()}, strict_types=True)
        config, delays = types.SimpleNamespace(), {}
        def wait(): time.sleep(delays["value"] * config.factor)
        for delays["value"], config.factor in ((0.0001, 1), (0.01, 1), (0.0001, 200)):
            timeit.timeit(wait, number=1)
        items = iter(range(1))
        timeit.timeit(lambda: next(items), number=1)

        x = jnp.ones((400, 400))
        run = jax.jit(lambda x, mode: x @ x @ x if mode == "slow" else x[0, 0], static_argnums=1)
        for mode in random.sample(["slow", "fast"], 2):
            run(x, mode)
        def loss(a, b): return a * b
        for index in (0, 1):
            jax.jit(jax.grad(loss, argnums=index))(1.0, 2.0)
        def call_late():
            time.sleep(0.2)
            jax.jit(jnp.negative)(1)
        threading.Thread(target=call_late).start()
        """,
    )
    flags = "--benchmark_repetitions=4", "--benchmark_format=json", "--benchmark_min_time=0.01s"
    result = run_jaxbench("run", script, *flags, "--benchmark_filter=-script")
    rows = [
        row for row in json.loads(result.stdout)["benchmarks"] if row["run_type"] == "iteration"
    ]
    times = {
        row["name"]: [item["real_time"] for item in rows if item["name"] == row["name"]]
        for row in rows
    }
    assert result.returncode == 0 and {"loss/argnums:1", "negative"} < times.keys()
    assert min(times["run/mode:slow"]) > max(times["run/mode:fast"])
    short, long, longest = (values for name, values in times.items() if "wait" in name)
    assert min(short) < 1e7 <= min(long) and min(longest) >= 2e7
    assert "cannot be repeated: StopIteration" in result.stdout
    assert "loss recompiled" not in result.stderr


def test_library_wrappers_are_timed_as_the_script_calls_them(tmp_path):
    script = write_script(
        tmp_path,
        """
        import equinox as eqx, optax
        from flax import nnx
        model = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        @nnx.jit(donate_argnums=(0, 1))
        def train_step(model, optimizer, batch):
            loss, gradients = nnx.value_and_grad(lambda model: (model(batch) ** 2).mean())(model)
            optimizer.update(model, gradients)
            return loss
        data, start = np.ones((20, 4), np.float32), time.time()
        for offset in range(0, 20, 8):
            loss = train_step(model, optimizer, data[offset : offset + 8])  # step
        print(float(loss), time.time() - start)  # timer
        assert optimizer.step[...] == 3

        @eqx.filter_jit(donate="all")
        def shift(x, amount): return x + amount
        for amount in (1, 1, 2):
            shift(jnp.ones(3), amount=amount)
        """,
    )
    rows, _ = run_script(script)
    assert list(rows) == [
        *("script", "train_step/shape:8x4", "train_step/shape:4x4"),
        *("shift/amount:1", "shift/amount:2"),
    ]
    cold_note, shape_note, value_note = list_notes(rows["script"])
    assert f"{locate(script, '# timer')} includes compilation of train_step" in cold_note
    assert f"{locate(script, '# step')}, because the shape of batch changed" in shape_note
    assert "the value of amount changed from 1 to 2" in value_note


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("raise ValueError('diverged')", "ValueError: diverged"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("while True: time.sleep(0.01)", "stopped after 6 s, at repro.py:5"),
    ],
)
def test_captures_survive_a_failure_or_a_timeout(tmp_path, ending, message):
    body = (
        f"def square(x): return x * x\nfor n in (1, 2):\n    jax.jit(square)(np.ones(n))\n{ending}"
    )
    rows, _ = run_script(write_script(tmp_path, body), "--timeout=6", status=1)
    assert message in rows["script"]["error_message"]
    assert rows["square/shape:2"]["real_time"] > 0
    assert list_notes(rows["square/shape:1"], "recompiles")


def test_memory_limit_or_handled_error_skips_only_its_row(tmp_path):
    body = """
        def ignore(x): return 1
        def negate(x): return -x
        jax.jit(ignore)(np.broadcast_to(np.float32(0), 1 << 30))
        jax.jit(negate)(1.0)
        try:
            jax.jit(jnp.dot)(np.ones(2), np.ones(3))
        except TypeError:
            pass
        """
    rows, _ = run_script(write_script(tmp_path, body))
    assert "limit of 2" in rows["ignore"]["skip_message"]
    assert "ended with TypeError" in rows["dot"]["skip_message"]
    assert rows["negate"]["real_time"] > 0


def test_file_with_nothing_to_time_says_what_was_looked_for(tmp_path):
    (tmp_path / "empty.py").write_text("print(1)")
    result = run_jaxbench("run", "empty.py", cwd=tmp_path)
    assert result.returncode == 2
    assert all(word in result.stderr for word in ("jb.register", "jitted function", "%timeit"))


def test_explain_rejects_script_with_only_eager_operations(tmp_path):
    result = run_jaxbench("explain", write_script(tmp_path, "jnp.ones(3)"))
    assert result.returncode == 2 and "needs a jitted call" in result.stderr


def test_file_that_registers_through_a_module_is_a_bench_file(tmp_path):
    cases = "import jaxbench as jb\njb.register(lambda: jb.Case(abs, -1.0), name='case')"
    write_files(tmp_path, {"cases.py": cases, "bench.py": "import cases"})
    assert list(run_script(tmp_path / "bench.py")[0]) == ["case"]


SESSIONS = {
    "pasted.py": (
        "%pip install jax\n%time 1\nimport jax\nf = jax.jit(lambda x: x @ x)\n"
        "%time x = jax.numpy.ones((700, 700)).block_until_ready()\n"
        "%timeit -n 10 -r 3 f(x)\n12.3 µs ± 1 µs per loop (mean ± std. dev. of 7 runs)\n"
        "%%timeit y = x\nf(y).block_until_ready()\n\nassert x.ndim == 2\n",
        "pasted.py:6",
    ),
    "prompts.py": (
        "In [1]: import jax\n   ...: f = jax.jit(lambda x: x @ x)\n\n"
        "In [2]: %time x = jax.numpy.ones((700, 700)).block_until_ready()\nWall time: 1 ms\n\n"
        "In [3]: result = %timeit -o f(x)\nOut[3]: <TimeitResult>\n\n"
        "In [4]: %%timeit y = x\n   ...: f(y).block_until_ready()\n",
        "prompts.py:7",
    ),
    "book.ipynb": (
        json.dumps(
            {
                "cells": [
                    {"cell_type": "markdown", "source": ["# Title"]},
                    *(
                        {"cell_type": "code", "source": source.splitlines(True)}
                        for source in (
                            "%%writefile helper.py\nSIZE = 700",
                            "%%time\nimport os\nos.environ['JAX_ENABLE_X64'] = '1'\nimport jax",
                            "%%capture\nfrom __future__ import annotations\npip install jax\n"
                            "import helper\n!touch marker\nassert jax.config.jax_enable_x64",
                            "%%time\nx = jax.numpy.ones((700, 700)).block_until_ready()",
                            "\nf = jax.jit(lambda x: x @ x)\n%timeit f(x)",
                            "# @title Cell\n%%timeit y = x\nf(y).block_until_ready()",
                        )
                    ),
                ]
            }
        ),
        "cell 5, line 3",
    ),
}


@pytest.mark.parametrize("name", SESSIONS)
def test_magics_become_rows(tmp_path, name):
    source, site = SESSIONS[name]
    (tmp_path / name).write_text(source, encoding="utf-8-sig", newline="\r\n")
    rows, _ = run_script(tmp_path / name)
    assert set(rows) - {"time:1"} == {
        *("script", "f", "timeit:f(x)", "timeit:f(y)", "time:x=jax.numpy.ones((700,700))")
    }
    assert rows["timeit:f(x)"]["real_time"] > rows["f"]["real_time"] / 4
    [note] = list_notes(rows["script"], "unsynchronized")
    assert f"at {site} stops" in note
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_runs_change_no_file_and_start_from_the_same_state(tmp_path):
    files = {"project/out.txt": "mine", "project/data/in.txt": "input", "outside/log.txt": "mine"}
    write_files(tmp_path, files | {"outside/model.txt": "mine", "project/old/file.txt": "mine"})
    script = write_script(
        tmp_path / "project",
        """
        import pathlib, shutil
        here = pathlib.Path(__file__).parent
        outside = here.parent / "outside"
        assert open("data/in.txt").read() == "input" and open("out.txt").read() == "mine"
        os.system("echo script > out.txt")
        shutil.rmtree("old")
        (here / "data/in.txt").write_text("script")
        with open("../outside/log.txt", "a") as file:
            file.write(" script")
        assert (outside / "log.txt").read_text() == "mine script"
        os.mkdir(outside / "new")
        np.save(outside / "new/array.npy", 1)
        (outside / "model.tmp").write_text("script")
        os.replace(outside / "model.tmp", outside / "model.txt")
        assert (outside / "model.txt").read_text() == "script"
        for remove, path in ((os.remove, outside / "log.txt"), (shutil.rmtree, outside)):
            try:
                remove(path)
            except PermissionError:
                continue
            sys.exit("removed")
        os.symlink("missing", outside / "latest")
        shutil.copy2("out.txt", outside / "log.txt")
        os.system(f"echo script > {here}/out.txt")
        def save():
            (outside / "model.tmp").write_text("script")
            os.replace(outside / "model.tmp", outside / "model.txt")
            (outside / "repeated.txt").write_text("script")
        timeit.timeit(save, number=1)
        import atexit
        atexit.register(lambda: (outside / "late.txt").write_text("script"))
        """,
    )

    def read_tree():
        return {
            path: path.is_file() and (path.read_text(), path.stat().st_mtime)
            for path in tmp_path.rglob("*")
        }

    original_tree = read_tree()
    _, stderr = run_script(script, "--benchmark_repetitions=2")
    assert read_tree() == original_tree and "2 times" in stderr


KERNEL = """
import jax
def solve(x):
    for _ in range({count}):
        x = jax.numpy.sort(x)[::-1]
    return x
def scale(x): return x * {factor}
"""
COUNTED_SCRIPT = (
    IMPORTS
    + """
import kernel
x = jnp.asarray(np.load("data.npy"))
jax.jit(kernel.solve)(x), jax.jit(kernel.scale)(x)
os.system(f"echo >> {sys.argv[1]}")
"""
)


def test_ab_compares_outputs_and_stops_later_runs_early(tmp_path):
    project, counter_file = tmp_path / "project", tmp_path / "finished"
    project.mkdir()
    run_git(project, "init")
    files = {"repro.py": COUNTED_SCRIPT, "kernel.py": KERNEL.format(count=1, factor=2)}
    create_commit(project, "Base", files)
    write_files(project, {"kernel.py": KERNEL.format(count=9, factor=3)})
    np.save(project / "data.npy", np.random.default_rng(0).random(2000, np.float32))  # untracked
    flags = "--before=git:HEAD", "--format=json", "--benchmark_filter=-script", "--tolerance=50"
    result = run_jaxbench("ab", "repro.py", *flags, "--", counter_file, cwd=project)
    report = json.loads(result.stdout)
    assert {row["name"]: row["verdict"] for row in report["rows"]} == {
        "solve": "slower",
        "scale": "differs",
    }, result.stderr
    assert 2 <= len(counter_file.read_text()) <= 4  # only the runs that list the rows finish
    assert any("only up to the calls" in note for note in report["notes"])


def test_ab_judges_the_trace_time_of_a_script(tmp_path):
    body = """
        @jax.jit
        def unrolled(x):
            for _ in range(int(os.environ["STEPS"])):
                jnp.sin(x)
            return x
        unrolled(1.0)
        timeit.timeit(lambda: unrolled(1.0), number=1)
        """
    flags = "--before=env:STEPS=1", "--after=env:STEPS=3000", "--metric=trace_time"
    result = run_jaxbench("ab", write_script(tmp_path, body), *flags, "--format=json")
    rows = json.loads(result.stdout)["rows"]
    assert [(row["name"], row["verdict"]) for row in rows] == [
        ("script", "slower"),
        ("unrolled", "slower"),
        ("timeit:unrolled(1.0)", "same"),
    ]
