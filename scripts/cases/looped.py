"""Registers the 24 loops of loops.py as jaxbench cases."""

from loops import SIZES, StepFunction, build_loop, make_inputs

import jaxbench as jb


def register_family(step: StepFunction) -> None:
    @jb.register(name=step.__name__)
    @jb.args_product(n=SIZES[step])
    def family(n: int) -> jb.Case:
        return jb.Case(build_loop(step, n), *make_inputs(step, n))


for step in SIZES:
    register_family(step)
