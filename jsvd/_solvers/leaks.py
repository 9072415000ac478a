"""Removes the false values that large pairs leak into the smallest ones.

Where a product adds up thousands of equal terms, their rounding errors all fall the same way, and
a large value's vector can be off by 100 eps. A later round finds that error as a singular value of
100 eps s1. But `X v` then lies along the large pair's left vector, which gives the leak away.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jsvd._batching import over_lanes
from jsvd._linalg import divide
from jsvd._operators.operator import Normal
from jsvd._solvers.refine import rotated
from jsvd._solvers.ritz import Goal, Ritz
from jsvd._sums import adjoint
from jsvd._tolerances import tolerances

#: A value below this share of the largest leaks no more than rounding.
_LARGE = 0.05


def without_leaks(op: Normal, ritz: Ritz, goal: Goal) -> Ritz:
    """Correct the first k pairs, which descend, if the last is small enough to feel a leak."""
    k, limits = goal.k, tolerances(op.dtype)
    small = (limits.rounding / limits.residual) ** 2

    def corrected() -> Ritz:
        values, V = ritz.values[:k], ritz.vectors[:k].T
        is_large = values >= _LARGE**2 * jnp.maximum(values[0], goal.offset**2)
        is_small, T = values < small * values[0], op.projected(V)
        angles = divide(T, values - values[:, None], is_large[:, None] & is_small)
        true = (T * (np.eye(k, dtype=T.dtype) + angles.conj())).real.sum(0)
        true = jnp.where(is_small, jnp.maximum(true, 0), values)
        # The spare pairs have not converged, and must stay behind.
        true = jnp.concatenate([true, jnp.minimum(ritz.values[k:], true.min())])
        numbers = jnp.stack([true, ritz.error, ritz.noise], 1)
        vectors = jnp.vstack([rotated(V, angles - adjoint(angles)).T, ritz.vectors[k:]])
        return Ritz(numbers, vectors, ritz.locked).reordered(jnp.argsort(-true))

    feels = ritz.numbers[k - 1, 0] < small * ritz.numbers[0, 0]
    return lax.cond(over_lanes(feels), corrected, lambda: ritz) if k > 1 else ritz
