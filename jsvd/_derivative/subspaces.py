"""The leading singular subspaces, and the rule that differentiates them.

Write the solution as `X V = U M` and `X^H U = V M^H`, with a k x k core `M`. The solver returns a
diagonal core, but the derivative lets the bases move only at right angles to themselves, so that
`dM` is full. No gap between kept values appears, and whatever depends on the subspaces alone is
exact at ties.

With `E = dX V`, `F = dX^H U` and `P = I - V V^H`, differentiating `X^H X V = V M^H M` gives

    dM = U^H E
    dV M^H M - P X^H X P dV = P (F M + X^H (E - U dM))
    dU = (E + X dV - U dM) M^-1

The second line is the only place where the discarded spectrum enters. Since `M` is diagonal it
splits into one positive definite system for each column, as long as `s_k > s_(k+1)`. Row weights
`W` make `U^H` mean `U^H W`, and add `U^H dW X V / 2` to `dM`. The column of a zero value takes
all of that, since its row of `dM` cannot carry the other half.

The rule is written for a general `M`, and calls the function that it differentiates. So JAX can
differentiate the rule itself, to any order.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jsvd._derivative.outside import solve_outside
from jsvd._linalg import divide, project_out
from jsvd._operators.operator import Operator
from jsvd._options import Settings
from jsvd._solvers import is_null, solve, tie_width
from jsvd._solvers.solution import Solution
from jsvd._sums import dot
from jsvd._tangents import is_perturbed, tangent_of, transposable


class Subspaces(NamedTuple):
    """Bases `U` and `V`, the core `M` and `Z = X V`, with the solver's own (constant) report."""

    U: Array
    M: Array
    V: Array
    Z: Array
    solution: Solution
    #: Singular values closer than this are tied.
    tie: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def subspaces(op: Operator, settings: Settings, sharp: bool = False) -> Subspaces:
    """Find the k leading singular subspaces of `op`; if `sharp`, well enough for the rule."""
    solution, U, Z = solve(op, settings, sharp)
    s, V = solution.s[: settings.k], solution.V[:, : settings.k]
    return Subspaces(U, jnp.diag(s).astype(op.dtype), V, Z, solution, tie_width(op, s))


@functools.partial(subspaces.defjvp, symbolic_zeros=True)
def _subspaces_jvp(
    sharp: bool, primals: tuple[Operator, Settings], tangents: tuple[Operator, Settings]
) -> tuple[Subspaces, Subspaces]:
    (op, settings), d_op = primals, tangents[0]
    result = subspaces(op, settings, True)
    U, M, V = result.U, result.M, result.V
    solution, tie = lax.stop_gradient((result.solution, result.tie))

    @transposable
    def inside_and_outside(E: Array, F: Array) -> tuple[Array, Array]:
        dM = op.rows.inner(U, E)
        return dM, project_out(V, dot(F, M) + op.rmatmat(E - dot(U, dM)))

    E = tangent_of(lambda op: op.matmat(V), op, d_op)
    dM, right = inside_and_outside(E, tangent_of(lambda op: op.rmatmat(U), op, d_op))
    if is_perturbed(d_op.rows):
        share = jnp.where(is_null(op, solution.s[: settings.k]), 1, 0.5)
        dM = dM + share * tangent_of(lambda rows: rows.inner(U, result.Z), op.rows, d_op.rows)
    dV = jnp.zeros_like(V)
    if settings.k < len(V):
        dV = solve_outside(op, M, V, right, solution, tie, settings.max_steps)
        # This is for reverse mode. A cotangent's part along `V` can be s_1 / s_k times the rest,
        # and would then satisfy the solve's relative tolerance all by itself.
        dV = transposable(functools.partial(project_out, V))(dV)
    dZ = E + transposable(op.matmat)(dV)
    dU = dot(dZ - dot(U, dM), _inverse(M, tie))
    if not sharp:
        result = result._replace(solution=result.solution.trimmed(settings.k + 1))
    constant = zero_from_primal((result.solution, result.tie), symbolic_zeros=True)
    return result, Subspaces(dU, dM, dV, dZ, *constant)


@jax.custom_jvp
def _inverse(M: Array, tie: Array) -> Array:
    """Invert the diagonal `M`, except for values tied with zero."""
    s = jnp.diagonal(M)
    return jnp.diag(divide(1, s, s.real > tie))


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    N = _inverse(*primals)
    return N, -dot(N, dot(tangents[0], N))
