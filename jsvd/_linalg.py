"""Orthonormalisation and small factorisations."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsvd._batching import lane_by_lane
from jsvd._random import fold, noise
from jsvd._sums import adjoint, dot, inner, transposed_dot
from jsvd._tolerances import tolerances

_MOST_PASSES = 12


def abs2(A: Array) -> Array:
    """Return `|A|^2`, which unlike `abs(A)**2` is smooth at zero."""
    return (A * A.conj()).real


def divide(a: ArrayLike, b: Array, where: Array) -> Array:
    """Return `a / b` where asked and 0 elsewhere, with a finite derivative everywhere."""
    return jnp.multiply(a, where / jnp.where(where, b, 1).astype(b.dtype))


def safe_sqrt(x: Array) -> Array:
    """Return the square root, with value and derivative 0 for `x <= 0`."""
    return jnp.sqrt(jnp.where(x <= 0, 1, x)) * ~(x <= 0)


def norm(x: Array, axis: int | None = None) -> Array:
    """Return the 2-norm, without overflow or underflow in the squares."""
    unit = lax.stop_gradient(jnp.max(jnp.abs(x), axis, keepdims=True))
    return safe_sqrt(abs2(divide(x, unit, unit > 0)).sum(axis)) * unit.squeeze(axis)


def finite_or_zero(A: Array) -> Array:
    """Replace NaN and Inf, on which LAPACK's iterations may never end."""
    return jnp.where(jnp.isfinite(A), A, 0)


def project_out(basis: Array, W: Array) -> Array:
    """Remove from `W` its part in the span of `basis`, whose columns are orthonormal or zero."""
    return W - dot(basis, inner(basis, W))


@lane_by_lane
def eigh_descending(A: Array) -> tuple[Array, Array]:
    """Return the eigenvalues, largest first, and eigenvectors from the lower triangle of `A`."""
    vectors, values = lax.linalg.eigh(-finite_or_zero(A), symmetrize_input=False)
    return -values, vectors


@lane_by_lane
def _inverse_cholesky(G: Array) -> Array:
    """Return the upper triangular `C` with `C^H G C = I`, or NaN unless `G` is definite."""
    L = lax.linalg.cholesky(G, symmetrize_input=False)
    identity = jnp.eye(len(G), dtype=G.dtype)
    return adjoint(lax.linalg.triangular_solve(L, identity, left_side=True, lower=True))


def orthonormalise(
    W: Array,
    seed: Array,
    against: Array | None = None,
    inner_product: Callable[[Array, Array], Array] = inner,
) -> Array:
    """Orthonormalise the columns of `W` in order, and against the rows of `against`.

    This is Cholesky QR, which needs only products and so keeps any sharding of the rows. It repeats
    until one pass was well conditioned. Noise at rounding level, added between passes, grows into
    a random direction wherever `W` has lost rank.
    """
    eps, width, kind = tolerances(W.dtype).eps, W.shape[1], (W.shape, W.dtype)
    identity = jnp.eye(width, dtype=W.dtype)

    def one_pass(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        W, shifted, _, i = carry
        removed = jnp.zeros(width, W.real.dtype)
        if against is not None:
            overlap = dot(against, W.conj()).conj()
            W, removed = W - transposed_dot(against, overlap), abs2(overlap).sum(0)
        G = inner_product(W, W)
        kept = jnp.diagonal(G).real
        unit = divide(1, jnp.sqrt(kept), kept > 0)
        C = _inverse_cholesky(unit[:, None] * G * unit + shifted * (8 * width * eps) * identity)
        # The loss of orthogonality is about eps times this; it is NaN after a breakdown.
        growth = jnp.max(abs2(C).sum(0))
        broke = ~jnp.isfinite(growth)
        clean = ~shifted & (growth < 8) & jnp.all(removed <= kept)
        W = dot(W, unit[:, None] * jnp.where(broke, identity, C))
        W = lax.cond(clean, lambda W: W, lambda W: W + eps * noise(fold(seed, i), *kind), W)
        return W, broke, clean | jnp.any(jnp.isnan(kept)), i + 1

    start = (W, jnp.bool_(False), jnp.bool_(False), jnp.int32(0))
    return lax.while_loop(lambda c: ~c[2] & (c[3] < _MOST_PASSES), one_pass, start)[0]
