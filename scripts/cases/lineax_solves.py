"""Benchmarks linear solves with lineax. To use `track`, copy this file into a clone of lineax."""

import lineax as lx
import numpy as np

import jaxbench as jb


def make_solve_case(solver: object, a: np.ndarray, *tags: object) -> jb.Case:
    b = np.random.default_rng(1).standard_normal(len(a), np.float32)

    def solve_system(a: np.ndarray, b: np.ndarray) -> object:
        return lx.linear_solve(lx.MatrixLinearOperator(a, tags), b, solver, throw=False).value

    return jb.Case(solve_system, a, b, expect=lambda: np.linalg.lstsq(a.astype(float), b)[0])


def make_matrix(m: int, n: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((m, n), np.float32) / m**0.5


@jb.register
@jb.args_product(solver=["QR", "SVD", "Normal"], m=[600], n=[200])
def least_squares(solver: str, m: int, n: int) -> jb.Case:
    solver_instance = lx.Normal(lx.Cholesky()) if solver == "Normal" else getattr(lx, solver)()
    return make_solve_case(solver_instance, make_matrix(m, n))


@jb.register
@jb.args_product(solver=["LU", "Cholesky", "CG"], n=[300])
def positive_definite(solver: str, n: int) -> jb.Case:
    factor = make_matrix(2 * n, n)
    solver_instance = lx.CG(1e-5, 1e-5) if solver == "CG" else getattr(lx, solver)()
    return make_solve_case(
        solver_instance,
        factor.T @ factor + np.eye(n, dtype=np.float32),
        lx.positive_semidefinite_tag,
    )
