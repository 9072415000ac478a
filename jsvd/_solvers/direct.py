"""A full SVD: the method for small matrices, and where k is a large part of the short side."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._factorise import right_svd
from jsvd._linalg import abs2
from jsvd._operators.operator import Operator
from jsvd._solvers.solution import Solution
from jsvd._tolerances import tolerances

#: Both sides' residuals are measured as one, so it may be this much more than rounding.
_BOTH_SIDES = 2**0.5


def direct(op: Operator, k: int, count: int) -> Solution:
    """Decompose a small dense operator, and keep `count` pairs."""
    m, n = op.shape
    # Weights can make the operator wide. Zero rows then complete its right vectors.
    s, V = right_svd(jnp.pad(op.entries(), ((0, max(0, n - m)), (0, 0))), count)
    residuals = jnp.full(k, tolerances(s.dtype).eps * s[0])
    valid = jnp.isfinite(op.scale)
    steps, converged = valid.astype(jnp.int32), valid & jnp.isfinite(s[0])
    return Solution(s, V, residuals, steps, converged, excess=jnp.zeros_like(s))


def checked_direct(op: Operator, k: int, tol: Array) -> Solution:
    """Decompose a dense operator of any size. It has converged if its residuals say so.

    LAPACK's long sums of nearly equal terms can be off by 200 eps, as where data share an offset.
    """
    solution, limits = direct(op, k, op.shape[1]), tolerances(op.dtype)
    s, Z = solution.s, op.matmat(solution.V)
    floor = jnp.maximum(limits.rounding * s[0], jnp.finfo(s.dtype).tiny ** 0.5)
    residuals = measured_residuals(op.inner(Z, Z[:, :k]), s, floor)
    small = residuals <= jnp.minimum(tol, limits.value) * s[:k] + _BOTH_SIDES * floor
    return solution._replace(residuals=residuals, converged=solution.converged & small.all())


def measured_residuals(G: Array, s: Array, floor: Array) -> Array:
    """Return the first residuals of a full SVD, from the first columns `G` of `(X V)^H (X V)`."""
    k = G.shape[1]
    overlap = G - np.eye(len(s), k, dtype=s.dtype) * s[:k] ** 2
    # Left vectors are orthonormalised in order, so two pairs' overlap counts over the larger value.
    larger = jnp.maximum(jnp.maximum(s[:, None], s[:k]), floor)
    return jnp.sqrt(abs2(overlap / larger).sum(0))
