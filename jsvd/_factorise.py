"""Factorisations of small matrices.

Each is one call of LAPACK or its kin. For a large batch of tiny real matrices on the CPU, the calls
cost far more than their arithmetic, and a form that works on all lanes at once takes over.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import in_tiles, with_rule
from jsvd._sums import adjoint
from jsvd._tolerances import tolerances

#: The longest side at which working across the lanes is faster, for an SVD and for the rest.
TINY_SVD, TINY_EIGH = 16, 10
#: Fewer lanes than this do not fill the vector units, nor repay the fixed cost of an operation.
MANY_LANES = 32
_MOST_SWEEPS = 30


def finite_or_zero(A: Array) -> Array:
    """Replace NaN and Inf, on which LAPACK's iterations may never end."""
    return jnp.where(jnp.isfinite(A), A, 0)


def right_svd(A: Array) -> tuple[Array, Array]:
    """Return the singular values and right vectors of a matrix that is not wide."""

    def one(A: Array) -> tuple[Array, Array]:
        _, s, Vt = jnp.linalg.svd(A, full_matrices=False)
        return s, adjoint(Vt)

    return _batched(one, _jacobi if len(A) <= TINY_SVD else None, finite_or_zero(A))


def eigh_descending(A: Array, definite: bool = False) -> tuple[Array, Array]:
    """Return the eigenvalues, largest first, and eigenvectors from the lower triangle of `A`.

    `definite` says that `A` is whole, and has no negative eigenvalue beyond rounding.
    """

    def one(A: Array) -> tuple[Array, Array]:
        vectors, values = lax.linalg.eigh(-A, symmetrize_input=False)
        return -values, vectors

    return _batched(one, _jacobi if definite and len(A) <= TINY_EIGH else None, finite_or_zero(A))


def inverse_cholesky(G: Array) -> Array:
    """Return the upper triangular `C` with `C^H G C = I`, not finite unless `G` is definite."""

    def one(G: Array) -> Array:
        L = lax.linalg.cholesky(G, symmetrize_input=False)
        identity = np.eye(len(G), dtype=G.dtype)
        return adjoint(lax.linalg.triangular_solve(L, identity, left_side=True, lower=True))

    return _batched(one, _eliminate if len(G) <= TINY_EIGH else None, G)


def _batched(one: Callable[[Array], Any], across: Callable[[Array], Any] | None, A: Array) -> Any:
    """Return `one(A)`. `across` does the same for an array whose last axis counts the lanes."""

    def on_cpu(A: Array) -> Any:
        if across is None or len(A) < MANY_LANES or jnp.iscomplexobj(A):
            # jaxlib 0.10.2 can deadlock when batched LAPACK calls run side by side.
            return jax.vmap(in_tiles(one, 1))(A)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), across(jnp.moveaxis(A, 0, -1)))

    def rule(size: int, axes: Any, A: Array) -> Any:
        return lax.platform_dependent(A, cpu=on_cpu, default=jax.vmap(one))

    return with_rule(one, rule)(A)


def _beside_identity(A: Array) -> Array:
    n, _, lanes = A.shape
    return jnp.concatenate(
        [A, jnp.broadcast_to(jnp.eye(n, dtype=A.dtype)[..., None], (n, n, lanes))], 1
    )


def _eliminate(G: Array) -> Array:
    """Reduce `[G, I]` to `[R, C^T]` by row operations, where `G = R^T R`."""
    n = len(G)
    index = jnp.arange(n)[:, None, None]

    def step(j: Array, A: Array) -> Array:
        row = lax.optimization_barrier(A[j] / jnp.sqrt(A[j, j]))
        return jnp.where(index > j, A - row[:n, None] * row, jnp.where(index == j, row, A))

    return lax.fori_loop(0, n, step, _beside_identity(G))[:, n:].swapaxes(0, 1)


def _jacobi(A: Array) -> tuple[Array, Array]:
    """Rotate pairs of columns until all are orthogonal (Hestenes); return their norms and `V`.

    A turn rotates column i against column i + n/2 for every i, and then moves the columns on as in
    a round-robin tournament.
    """
    (m, n, _), eps = A.shape, tolerances(A.dtype).eps
    half, unit = -(-n // 2), jnp.abs(A).max((0, 1))
    A = A / jnp.where(unit > 0, unit, 1)
    # Each column of A is followed by that of V. A zero column, if needed, sits a turn out.
    columns = jnp.pad(_beside_identity(A.swapaxes(0, 1)), ((0, n % 2), (0, 0), (0, 0)))
    moved = np.r_[0, half, 1 : half - 1, half + 1 : 2 * half, half - 1] if n > 2 else np.arange(2)
    partner = (moved + half) % (2 * half)

    def products(P: Array, Q: Array) -> Array:
        return jnp.asarray(sum(P[:, i] * Q[:, i] for i in range(m)))

    def turn(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, largest = carry
        P, Q = columns[:half], columns[half:]
        a, b, c = products(P, P), products(Q, Q), products(P, Q)
        cosine = jnp.where(jnp.minimum(a, b) > eps**2 / 64, jnp.abs(c) * lax.rsqrt(a * b), 0)
        spread = (b - a) / 2
        t = c / (spread + jnp.copysign(jnp.sqrt(spread**2 + c**2), spread))
        t = lax.optimization_barrier(jnp.where(cosine > 2 * eps, t, 0))
        cos = 1 / jnp.sqrt(1 + t**2)
        cos, sin = lax.optimization_barrier(
            (jnp.tile(cos, (2, 1)), jnp.vstack([-t * cos, t * cos]))
        )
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
    s, V = lax.optimization_barrier(
        (jnp.sqrt(products(columns, columns)) / length, columns[:, m:] / length[:, None])
    )
    index = jnp.arange(n)[:, None]
    rank = jnp.sum((s > s[:, None]) | ((s == s[:, None]) & (index < index[:, None])), 1)
    place = [rank[j] == index for j in range(n)]
    s = jnp.asarray(sum(place[j] * s[j] for j in range(n)))
    return s * unit, jnp.asarray(sum(place[j] * V[j, :, None] for j in range(n)))
