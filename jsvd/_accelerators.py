"""The guard around the eigensolver of a GPU or TPU."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jsvd._random import noise
from jsvd._staging import staged
from jsvd._tolerances import tolerances, unit_scale

_Pair = tuple[Array, Array]


@staged("eigh")
def guarded_eigh(eigh: Callable[[Array], _Pair], A: Array) -> _Pair:
    """Return `eigh(A)`, for an eigensolver that lets squares underflow, as cuSOLVER's does.

    Scaling saves a small matrix. But where rows are equal, each reflection leaves equal rounding
    errors, eps times smaller than the last. Noise in the last digit makes the rows differ. Only
    the lower triangle counts.
    """
    eps, scale = tolerances(A.dtype).eps, unit_scale(jnp.abs(A).max())
    A, below = A * scale, jnp.tri(len(A), k=-1, dtype=bool)
    stir = noise(0, A.shape, scale.dtype) * (eps * (len(A) / 3) ** 0.5) * below
    # A diagonal matrix is left exact, so that zero data keep their values of zero.
    values, V = eigh(A + (A + eps) * stir * jnp.any(A != 0, where=below))
    return values / scale, V
