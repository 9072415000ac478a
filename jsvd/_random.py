"""Random start vectors, from a hash of each entry's position.

A Krylov start only has to be generic. `jax.random` would do, but each use of it adds a third of a
second to compilation on the CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jsvd._staging import staged

_GOLDEN = np.uint32(0x9E3779B9)


def seed_of(key: Array | None) -> Array:
    """Reduce a PRNG key, or the fixed default, to one 32-bit seed."""
    seed = jnp.uint32(0)
    if key is not None:
        for word in jax.random.key_data(key):
            seed = fold(seed, word)
    return seed


@staged()
def fold(seed: ArrayLike, data: ArrayLike) -> Array:
    """Derive a new seed from `seed` and `data`, with the finaliser of MurmurHash3."""
    x = (jnp.asarray(seed, jnp.uint32) ^ jnp.asarray(data).astype(jnp.uint32)) * _GOLDEN + _GOLDEN
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@staged("shape", "dtype")
def noise(seed: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return a matrix of uniform, non-zero entries whose columns have norm about one."""
    rows, columns = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    odd = lax.bitcast_convert_type(fold(fold(seed, columns), rows) | 1, jnp.int32)
    return odd.astype(dtype) * (2.0**-31 * (3 / shape[0]) ** 0.5)
