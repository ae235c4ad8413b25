"""Times the kernels of kernels.py in pytest-benchmark, with warm-up and blocking calls."""

from typing import Any

import jax
import pytest
from kernels import KERNELS, build_kernel, make_inputs


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(benchmark: Any, name: str) -> None:
    fn, args = build_kernel(name), make_inputs(name)
    jax.block_until_ready(fn(*args))
    benchmark(lambda: jax.block_until_ready(fn(*args)))
