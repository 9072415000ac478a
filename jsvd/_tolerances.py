"""What depends on the precision: every threshold of the contract, and a safe scale."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


class Tolerances(NamedTuple):
    """Thresholds for one floating-point type; `s1` is the largest singular value."""

    eps: float
    #: The default `tol`: a residual relative to the singular value.
    residual: float
    #: The promised relative error of a singular value.
    value: float
    #: Values closer than `tie * s1` are tied, and no derivative separates them.
    tie: float

    @property
    def rounding(self) -> float:
        """The residual, relative to `s1`, that rounding alone can leave."""
        return 10 * self.eps

    @property
    def storage(self) -> float:
        """The spread, relative to their mean, that storing the data can give a constant column."""
        return 4 * self.eps

    @property
    def zero(self) -> float:
        """The size, relative to `s1`, up to which a singular value is numerically zero."""
        return 50 * self.eps


_SINGLE = Tolerances(eps=2.0**-23, residual=1e-4, value=1e-4, tie=5e-5)
_DOUBLE = Tolerances(eps=2.0**-52, residual=1e-8, value=1e-10, tie=1e-9)

#: The default budget of steps, for the solver and for the derivative's linear solve.
DEFAULT_MAX_STEPS = 25_000


def is_double(dtype: DTypeLike) -> bool:
    """Tell whether a real or complex computing type has double precision."""
    return np.finfo(np.dtype(dtype)).bits == 64


def tolerances(dtype: DTypeLike) -> Tolerances:
    """Return the thresholds for a real or complex computing type."""
    return _DOUBLE if is_double(dtype) else _SINGLE


def unit_scale(size: Array) -> Array:
    """Return a power of two near `1 / size`, or NaN unless `size` is finite."""
    # The scale multiplies unit vectors, whose entries must stay normal numbers.
    kind = jnp.finfo(size.dtype)
    limit = kind.maxexp - 24
    exponent = jnp.clip(jnp.where(size > 0, -jnp.log2(size), 0), -limit, limit)
    bits = (exponent.astype(f"int{kind.bits}") + kind.maxexp - 1) << kind.nmant
    return lax.bitcast_convert_type(bits, size.dtype) + 0 * size
