"""Registers the kernels of kernels.py as jaxbench cases."""

from functools import partial

from kernels import KERNELS, REPEAT_COUNTS, build_kernel, make_inputs

import jaxbench as jb


def make_case(name: str) -> jb.Case:
    return jb.Case(build_kernel(name), *make_inputs(name), jit=REPEAT_COUNTS is None)


for name in KERNELS:
    jb.register(partial(make_case, name), name=name)

if __name__ == "__main__":
    jb.main()
