"""A full SVD: the method for small matrices."""

import jax.numpy as jnp

from jsvd._factorise import right_svd
from jsvd._operators.operator import Operator
from jsvd._solvers.solution import Solution
from jsvd._tolerances import tolerances


def direct(op: Operator, k: int, count: int) -> Solution:
    """Decompose a small dense operator, and keep `count` pairs."""
    m, n = op.shape
    # Weights can make the operator wide. Zero rows then complete its right vectors.
    s, V = right_svd(jnp.pad(op.entries(), ((0, max(0, n - m)), (0, 0))), count)
    residuals = jnp.full(k, tolerances(s.dtype).eps * s[0])
    valid = jnp.isfinite(op.scale)
    steps, converged = valid.astype(jnp.int32), valid & jnp.isfinite(s[0])
    return Solution(s, V, residuals, steps, converged, excess=jnp.zeros_like(s))
