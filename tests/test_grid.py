"""Tests of parameter grids: labels, case names, ordering and usage errors."""

import enum
import random

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import run_jaxbench

import jaxbench as jb
from jaxbench.define.labels import format_label, parse_axis_value
from jaxbench.errors import UsageError


class Mode(enum.IntEnum):
    FAST = 1
    EXACT = 2


VALUES_AND_LABELS = [
    *[(3, "3"), (np.int16(3), "3"), (0.5, "0.5"), (True, "1"), (np.False_, "0"), (None, "None")],
    *[("qr", "qr"), (Mode.FAST, "fast"), ((8, 512), "8x512"), (np.float32, "float32")],
    *[(jnp.bfloat16, "bfloat16"), (np.dtype("int8"), "int8")],
]


@pytest.mark.parametrize(("value", "label"), VALUES_AND_LABELS)
def test_value_has_expected_label(value, label):
    assert format_label(value) == label


def test_axis_values_round_trip_through_labels():
    rng = random.Random(0)
    generators = [
        lambda: rng.randint(-999, 999),
        lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9),
        lambda: rng.random() < 0.5,
        lambda: tuple(rng.randint(1, 99) for _ in range(rng.randint(1, 4))),
        lambda: rng.choice(list(Mode)),
        lambda: rng.choice([np.int8, np.float64, np.complex64]),
    ]
    for generate_value in generators * 50:
        existing_value, value = generate_value(), generate_value()
        label, parsed_value = parse_axis_value(
            "a", format_label(value), {format_label(existing_value): existing_value}
        )
        assert (label, parsed_value, type(parsed_value)) == (
            format_label(value),
            value,
            type(value),
        )


def test_labelled_axis_rejects_unknown_label():
    with pytest.raises(UsageError, match="Did you mean small"):
        parse_axis_value("size", "smal", {"small": 1, "large": 9})


@pytest.mark.parametrize(
    ("run_definition", "message"),
    [
        (lambda: jb.args_product(f=[len]), "dict from label"),
        (lambda: jb.args_product(impl="jax"), "takes a list"),
        (lambda: jb.args_product(n=[]), "no values"),
        (lambda: jb.args_product(n=[1])(lambda m: None), "'n'"),
        (lambda: jb.args_rows([{"a": 1}, {"b": 1}]), "first row's axes"),
        (lambda: jb.Case(np.ones(3)), r"not Case\(f\(x\)\)"),
        (lambda: jb.Case(len, [], expect=0), "must be a function"),
        (lambda: jb.Case(len, [], donate=1), "positions"),
        (lambda: jb.Case(len, [], allow="transfers"), "Did you mean transfer"),
    ],
)
def test_invalid_definitions_raise_descriptive_errors(run_definition, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_definition()


GRID_BENCH = """
import jaxbench as jb

@jb.register
@jb.args_rows([dict(m=1, k=2), dict(m=3, k=4)])
@jb.args_product(n=[5, 6], impl={"a": len})
def f(m, k, n, impl): ...
"""


@pytest.mark.parametrize(
    ("flags", "expected_names"),
    [
        ([], ["m:1/k:2/n:5", "m:3/k:4/n:5", "m:1/k:2/n:6", "m:3/k:4/n:6"]),
        (["--axis", "n=7", "--axis", "k=9"], ["m:1/k:9/n:7", "m:3/k:9/n:7"]),
        (["--benchmark_filter=-m:1|n:[[:digit:]]{2}"], ["m:3/k:4/n:5", "m:3/k:4/n:6"]),
    ],
)
def test_cases_are_listed_with_expected_names_and_order(tmp_path, flags, expected_names):
    (tmp_path / "b.py").write_text(GRID_BENCH)
    result = run_jaxbench("run", "--benchmark_list_tests", tmp_path / "b.py", *flags)
    assert result.stdout.split() == [f"f/{name}/impl:a" for name in expected_names]


@pytest.mark.parametrize(
    ("extra_source", "flags", "message"),
    [
        ("", ["--benchmark_fliter=f"], "Did you mean --benchmark_filter?"),
        ("", ["--axis", "imp=a"], "Did you mean impl?"),
        ("", ["--axis", "n=big"], "not a value for the axis n"),
        ("", ["--benchmark_filter=*f"], "did you mean '.*f'"),
        ("", ["--benchmark_filter=ff"], "matches none of the 4 cases. Did you mean f?"),
        ("", ["--benchmark_min_time=soon"], "as in 0.5s"),
        ("", ["--benchmark_repetitions=0"], "1 or more"),
        ("", ["--cores", "9999"], "--cores"),
        ("", ["--benchmark_out=no/such/directory/x.json"], "cannot write"),
        ("", ["linalh"], "Did you mean linalg?"),
        ("jb.register(f)", [], "2 cases are named f/m:1"),
        ("import nothing_here", [], "does not load: ModuleNotFoundError"),
        ("import os; os.abort()", [], "does not load: the process died of SIGABRT"),
        ("jb.args_product(a=range(2000), b=range(2000))(jb.register(lambda a, b: 0))", [], "limit"),
    ],
)
def test_invalid_usage_exits_2(tmp_path, extra_source, flags, message):
    (tmp_path / "b.py").write_text(GRID_BENCH + extra_source)
    result = run_jaxbench("run", tmp_path / "b.py", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
