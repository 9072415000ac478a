"""Factorisations of small real matrices, in arrays whose last axis counts the lanes of a batch.

Every operation is elementwise along that axis, so XLA vectorises it and spreads it over the cores.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._sums import sum_of_products
from jsvd._tolerances import tolerances

_MOST_SWEEPS = 30
#: The size of the largest entry in a sweep, at which no fourth power overflows or underflows.
_HEADROOM = 2.0**20


def stored(x: Array) -> Array:
    """Return `x`, computed once.

    XLA redoes a sum for each entry that reads it, even past a barrier, but never a division.
    """
    return x / jnp.where(jnp.isnan(x), x, 1)


def eliminate(G: Array) -> Array:
    """Return the inverse `C` of `R`, where `G = R^T R`, by reducing `[G, I]` to `[R, C^T]`.

    Each column of `C^T` takes the place of the one that has just been eliminated.
    """
    index = np.arange(len(G))[:, None]

    def step(M: Array, j: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(M, j, keepdims=False)
        row = stored(jnp.where(index == j, 1, row) * lax.rsqrt(lax.dynamic_index_in_dim(row, j)))
        return jnp.where(index == j, 0, M) - row[:, None] * row, jnp.where(index <= j, row, 0)

    return lax.scan(step, G, jnp.arange(len(G)))[1].swapaxes(0, 1)


def jacobi(A: Array) -> tuple[Array, Array]:
    """Return the singular values and right vectors, by Hestenes's one-sided Jacobi method.

    It rotates pairs of columns until all are orthogonal. A turn pairs column i with column
    i + n/2 for every i, and then moves the columns on as in a round-robin tournament.
    """
    (m, n, _), eps = A.shape, tolerances(A.dtype).eps
    half, unit = -(-n // 2), jnp.abs(A).max((0, 1))
    A = A / jnp.where(unit > 0, unit, 1) * _HEADROOM
    # Each column of A is followed by that of V. A zero column, if needed, sits a turn out.
    columns = jnp.pad(_beside_identity(A.swapaxes(0, 1)), ((0, n % 2), (0, 0), (0, 0)))
    moved = np.r_[0, half, 1 : half - 1, half + 1 : 2 * half, half - 1] if n > 2 else np.arange(2)
    partner = (moved + half) % (2 * half)

    def products(P: Array, Q: Array) -> Array:
        return sum_of_products(*([X[:, i] for i in range(m)] for X in (P, Q)))

    def turn(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, largest = carry
        P, Q = columns[:half], columns[half:]
        a, b, c = products(P, P), products(Q, Q), products(P, Q)
        negligible = jnp.minimum(a, b) <= (_HEADROOM * eps / 8) ** 2
        cosine, spread = jnp.where(negligible, 0, jnp.abs(c) * lax.rsqrt(a * b)), (b - a) / 2
        t = c / (spread + jnp.copysign(jnp.sqrt(spread**2 + c**2), spread))
        t = stored(jnp.where(cosine > 2 * eps, t, 0))
        cos = 1 / jnp.sqrt(1 + t**2)
        cos, sin = stored(jnp.tile(cos, (2, 1))), stored(jnp.vstack([-t * cos, t * cos]))
        columns = cos[moved, None] * columns[moved] + sin[moved, None] * columns[partner]
        return columns, jnp.maximum(largest, jnp.maximum(cosine, jnp.abs(t)))

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, largest, sweeps = carry
        columns, largest = lax.fori_loop(0, 2 * half - 1, turn, (columns, 0 * largest))
        return columns, largest, sweeps + 1

    # What a sweep leaves is about its largest cosine times its largest angle.
    columns = lax.while_loop(
        lambda carry: jnp.any(carry[1] > eps**0.5) & (carry[2] < _MOST_SWEEPS),
        sweep,
        (columns, jnp.ones_like(columns[:half, 0]), jnp.int32(0)),
    )[0][:n]
    length = jnp.sqrt((columns[:, m:] ** 2).sum(1))
    s, V = jnp.sqrt(products(columns, columns)) / length, columns[:, m:] / length[:, None]
    s, V = _descending(stored(s), stored(V))
    return s / _HEADROOM * unit, V


def _descending(s: Array, vectors: Array) -> tuple[Array, Array]:
    """Sort `s`, and make `vectors` the matching columns, with no sort or gather in any lane."""
    index = jnp.arange(len(s))[:, None]
    rank = jnp.sum((s > s[:, None]) | ((s == s[:, None]) & (index < index[:, None])), 1)

    def placed(items: Array) -> Array:
        return sum_of_products(rank[:, None] == index, items)

    return placed(s), placed(vectors[:, :, None])


def _beside_identity(A: Array) -> Array:
    n, _, lanes = A.shape
    identity = jnp.broadcast_to(jnp.eye(n, dtype=A.dtype)[..., None], (n, n, lanes))
    return jnp.concatenate([A, identity], 1)
