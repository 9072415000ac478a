"""A full SVD: the method for small matrices."""

import jax.numpy as jnp
from jax import Array

from jsvd._batching import lane_by_lane
from jsvd._linalg import finite_or_zero
from jsvd._operators.operator import Operator
from jsvd._solvers.solution import Solution
from jsvd._sums import adjoint
from jsvd._tolerances import tolerances


def direct(op: Operator, k: int) -> Solution:
    """Decompose a small dense operator completely."""
    m, n = op.shape
    # Weights can make the operator wide. Zero rows then complete its right vectors.
    U, s, Vt = _thin_svd(jnp.pad(finite_or_zero(op.entries()), ((0, max(0, n - m)), (0, 0))))
    return Solution(
        s=s,
        V=adjoint(Vt),
        residuals=jnp.full(k, tolerances(s.dtype).eps * s[0]),
        steps=jnp.int32(1),
        converged=jnp.isfinite(s[0]),
        U=U[:, :k] if op.rows.weights is None else None,
    )


@lane_by_lane
def _thin_svd(A: Array) -> tuple[Array, Array, Array]:
    U, s, Vt = jnp.linalg.svd(A, full_matrices=False)
    return U, s, Vt
