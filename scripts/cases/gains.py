"""Benchmarks two real speedups: a second thread, and fewer allocations.

calibrate_ab.py checks that the noise reduction in `ab` does not mask either speedup.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import jaxbench as jb


@jb.register
@jb.args_product(impl={"old": 1, "new": 2})
def second_thread(impl: int) -> jb.Case:
    pool, x = ThreadPoolExecutor(impl), np.random.default_rng(0).random((2, 200_000))
    return jb.Case(lambda x: list(pool.map(np.sort, x)), x, jit=False)


@jb.register
@jb.args_product(impl=["old", "new"])
def fewer_allocations(impl: str) -> jb.Case:
    x = np.random.default_rng(0).random(250_000)
    preallocated = [np.empty_like(x) for _ in range(6)]

    def copy_to_buffers(x: np.ndarray) -> float:
        buffers = preallocated if impl == "new" else [np.empty_like(x) for _ in preallocated]
        for buffer in buffers:
            np.copyto(buffer, x)
        return buffers[-1][-1]

    return jb.Case(copy_to_buffers, x, jit=False)
