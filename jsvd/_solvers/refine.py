"""One Newton step on a solution in single precision, before it is differentiated.

A factorisation mixes two vectors by an angle of about eps over their gap, and a derivative divides
by that gap once more. The rounding errors of a freshly computed residual are spread over all n
coordinates, so it measures both the angle and the gap some sqrt(n) times more finely (Ogita and
Aishima's refinement of an eigendecomposition).
"""

import jax.numpy as jnp
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._linalg import divide, project_out
from jsvd._operators.operator import Operator
from jsvd._solvers.conjugate import conjugate_gradients
from jsvd._solvers.solution import Solution
from jsvd._sums import adjoint, dot, inner

#: How many spare vectors take part. Those further from the cut matter less.
_NEIGHBOURS = 8
#: If even the last lies within this share of the k-th value, others that matter may follow.
_CLUSTER = 1e-3
#: A linear solve then reaches those. It needs few digits.
_SHARE, _MOST_STEPS = 1e-6, 200


def refine(op: Operator, solution: Solution, k: int, tie: Array) -> Solution:
    """Rotate the kept vectors against each other and those near the cut, except at ties."""
    s, V = solution.s, solution.V
    q = min(len(s), k + _NEIGHBOURS)
    squares = lax.optimization_barrier(s**2)
    R = op.gram(V[:, :q]) - V[:, :q] * squares[:q]
    overlap = inner(V[:, :q], R)
    is_kept = jnp.arange(q) < k
    movable = (is_kept | is_kept[:, None]) & (jnp.abs(s[:q] - s[:q, None]) > tie)
    angles = divide(overlap, squares[:q] - squares[:q, None], movable)
    solution = solution._replace(
        V=V.at[:, :q].set(rotated(V[:, :q], (angles - adjoint(angles)) / 2)),
        excess=jnp.pad(jnp.diagonal(overlap).real, (0, len(s) - q)),
    )
    if q == len(V):
        return solution
    needed = solution.converged & (s[q - 1] > (1 - _CLUSTER) * s[k - 1])

    def corrected() -> Array:
        rest = (R[:, :k] - dot(V[:, :q], overlap[:, :k])) * (needed & (s[:k] - s[k] > tie))
        return _past_neighbours(op, solution, rest, tie)

    return solution._replace(V=lax.cond(over_lanes(needed), corrected, lambda: solution.V))


def _past_neighbours(op: Operator, solution: Solution, R: Array, tie: Array) -> Array:
    """Turn the vectors, so that the kept ones lose the residuals `R` outside their neighbours."""
    V, k = solution.V, R.shape[1]
    s = solution.s[:k]

    def system(Y: Array) -> Array:
        return Y * s**2 - project_out(V[:, : k + _NEIGHBOURS], op.gram(Y))

    Y = conjugate_gradients(system, lambda R: R, R, _SHARE, s * tie, _MOST_STEPS)
    step = jnp.pad(Y, ((0, 0), (0, V.shape[1] - k)))
    return V + step - dot(V[:, :k], inner(Y, V + step / 2))


def rotated(V: Array, angles: Array) -> Array:
    """Return `V exp(angles)`, for a small anti-Hermitian matrix of angles."""
    # On a GPU, XLA would fuse the sum into the product, which fails to compile if `V` is a slice.
    return V + lax.optimization_barrier(dot(V, angles + dot(angles, angles) / 2))
