"""The derivative's one linear solve: how each right vector moves out of the kept subspace."""

from collections.abc import Callable
from typing import Any

from jax import Array, lax

from jsvd._operators.operator import Operator
from jsvd._solvers.shifted import inverted, shifted
from jsvd._solvers.solution import Solution
from jsvd._tangents import transposable

_Map = Callable[[Array], Array]


def solve_outside(
    op: Operator, M: Array, V: Array, right: Array, solution: Solution, tie: Array, steps: Any
) -> Array:
    """Solve `Y M^H M - P X^H X P Y = right`, where `P` projects out `V`, in at most `steps` steps.

    A column whose value is tied with the first discarded one has no solution, and stays zero.
    """
    # Under `shard_map`, JAX wants all that a solve reads to vary over the devices if any of it
    # does. Every device holds the same vectors, so taking their mean only changes the type back.
    rows = op.rows
    op, M, V, right, solution, tie, steps = rows.copies((op, M, V, right, solution, tie, steps))

    def on_copies(f: _Map) -> _Map:
        return lambda Y: f(rows.copies(rows.mean_of_copies(Y)))

    system = shifted(op, M, V)
    solve = on_copies(inverted(system, solution, tie, steps))
    Y = lax.custom_linear_solve(
        on_copies(transposable(system)),
        right,
        solve=lambda _, B: solve(B),
        transpose_solve=lambda _, B: solve(B.conj()).conj(),
    )
    return rows.mean_of_copies(Y)
