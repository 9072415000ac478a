"""Factorisations of small matrices.

Each is one call of LAPACK or its kin. For a batch of small real matrices on the CPU, the calls cost
far more than their arithmetic, and a form that works on all lanes at once takes over.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._accelerators import guarded_eigh
from jsvd._across import eliminate, jacobi
from jsvd._batching import in_tiles, mend_lanes, with_rule
from jsvd._random import noise
from jsvd._sums import adjoint, dot, inner
from jsvd._tolerances import is_double, tolerances
from jsvd._tridiagonal import are_eigenpairs, polished, rough_eigenpairs, rough_singular_pairs

_Factorise = Callable[[Array], Any]

#: The longest side at which working across the lanes is faster.
SMALL_SVD, SMALL_CHOLESKY, SMALL_EIGH = 112, 32, 128
#: For tiny matrices with few columns, rotations beat bisection. Ties do not trouble them, so they
#: also beat LAPACK where it would have to redo more than this share of the lanes.
_TINY_SVD, _FEW_COLUMNS, _MANY_TIES = 16, 4, 0.35
#: Fewer lanes than this do not fill the vector units, nor repay the fixed cost of an operation.
MANY_LANES = 32
#: Eigenvalues this far apart, relative to the largest, have vectors that a Newton step can correct.
_FAR_APART = 0.01
#: Eigenvalues up to this many eps times the largest are zero but for rounding.
_NULL = 4
#: Vectors that take a larger squared change to become orthonormal may be copies of each other.
_MOST_CHANGE = 0.25


def finite_or_zero(A: Array) -> Array:
    """Replace NaN and Inf, on which LAPACK's iterations may never end."""
    return jnp.where(jnp.isfinite(A), A, 0)


def right_svd(A: Array, count: int) -> tuple[Array, Array]:
    """Return the first `count` singular values and right vectors of a matrix that is not wide."""
    tiny = len(A) <= _TINY_SVD

    def one(A: Array) -> tuple[Array, Array]:
        _, s, Vt = jnp.linalg.svd(A, full_matrices=False)
        V = adjoint(Vt)
        if not is_double(A.dtype):
            return s[:count], V[:, :count]
        # In double precision LAPACK lets 50 eps of a large vector stay in a small one.
        Z = dot(A, V)
        return s[:count], _corrected(s**2, V, inner(Z, Z[:, :count]))

    def by_rotations(A: Array) -> tuple[Array, Array]:
        s, V = _lanes_last(jacobi)(A)
        return s[:, :count], V[..., :count]

    def by_bisection(A: Array) -> tuple[Array, Array]:
        s, V = _lanes_last(lambda A: rough_singular_pairs(A, count))(A)
        V, good = polished(completed(s, V))
        mend = functools.partial(mend_lanes, in_tiles(one, 1), results=(s, V), failed=~good)
        if not tiny:
            return mend(A)
        return lax.cond(jnp.mean(~good) > _MANY_TIES, by_rotations, mend, A)

    across = by_rotations if tiny and A.shape[1] <= _FEW_COLUMNS else by_bisection
    return _batched(one, across if len(A) <= SMALL_SVD else None, finite_or_zero(A))


def eigh_descending(A: Array) -> tuple[Array, Array]:
    """Return the eigenvalues, largest first, and eigenvectors from the lower triangle of `A`."""
    return _batched(_eigh, None, finite_or_zero(A))


def leading_eigenpairs(A: Array, count: int) -> tuple[Array, Array]:
    """Like `eigh_descending`, for `count` pairs of a whole `A`, semidefinite but for rounding."""
    A = finite_or_zero((A + adjoint(A)) / 2)

    def one(A: Array) -> tuple[Array, Array]:
        all_values, all_vectors = _eigh(A)
        values, V = all_values[:count], all_vectors[:, :count]
        # Rounding leaves a little of every large pair in each small one, which adds up to more
        # than a residual may.
        overlap = dot(adjoint(all_vectors), dot(A, V) - V * values)
        return values, _corrected(all_values, all_vectors, overlap)

    def across(A: Array) -> tuple[Array, Array]:
        values, V = _lanes_last(lambda A: rough_eigenpairs(A, count))(A)
        V, good = polished(completed(values, V))
        return mend_lanes(in_tiles(one, 1), A, (values, V), ~(good & are_eigenpairs(A, values, V)))

    return _batched(one, across if 1 < len(A) <= SMALL_EIGH else None, A)


def cholesky(A: Array) -> Array:
    """Return the triangular `R` with `R^H R = A`, from the lower half of `A`; NaN if indefinite."""
    return _batched(lambda A: adjoint(_lower_factor(A)), None, A)


def inverse_cholesky(G: Array) -> Array:
    """Return the upper triangular `C` with `C^H G C = I`, not finite unless `G` is definite."""

    def one(G: Array) -> Array:
        L, identity = _lower_factor(G), np.eye(len(G), dtype=G.dtype)
        return adjoint(lax.linalg.triangular_solve(L, identity, left_side=True, lower=True))

    return _batched(one, _lanes_last(eliminate) if len(G) <= SMALL_CHOLESKY else None, G)


def completed(values: Array, V: Array) -> Array:
    """Give a stack of eigenvectors new ones for the values that are lost in rounding.

    Those are tied, which defeats bisection. But any orthonormal completion serves. A lane turns NaN
    where its other vectors are copies of each other, since only rounding could tell them apart.
    """
    null = values <= _NULL * tolerances(V.dtype).eps * values[:, :1]

    def cholesky_qr(i: Array, V: Array) -> Array:
        V = jnp.where(null[:, None] & (i == 0), noise(0, V.shape[1:], V.dtype), V)
        C = jax.vmap(lambda V: inverse_cholesky(inner(V, V)))(V)
        change = jnp.where(null[:, None], 0, C - np.eye(C.shape[1], dtype=C.dtype))
        return dot(V, jnp.where((change**2).sum((1, 2), keepdims=True) <= _MOST_CHANGE, C, jnp.nan))

    result: Array = lax.fori_loop(0, jnp.where(null.any(), 2, 0), cholesky_qr, V)
    return result


def _corrected(values: Array, V: Array, overlap: Array) -> Array:
    """Take a Newton step on the first eigenvectors. Their residuals have this `overlap` with V."""
    count = overlap.shape[1]
    gaps = values[:count] - values[:, None]
    far = _FAR_APART * jnp.abs(values).max() + jnp.finfo(V.dtype).tiny
    return V[:, :count] + dot(V, overlap * (1 / jnp.where(jnp.abs(gaps) > far, gaps, jnp.inf)))


def _lower_factor(A: Array) -> Array:
    return lax.linalg.cholesky(A, symmetrize_input=False)


def _eigh(A: Array) -> tuple[Array, Array]:
    guarded = functools.partial(guarded_eigh, _plain_eigh)
    return lax.platform_dependent(A, cpu=_plain_eigh, default=guarded)


def _plain_eigh(A: Array) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(-A, symmetrize_input=False)
    return -values, vectors


def _batched(one: _Factorise, across: _Factorise | None, A: Array) -> Any:
    """Return `one(A)`. `across` does the same for a stack of real matrices."""

    def on_cpu(A: Array) -> Any:
        if across is None or len(A) < MANY_LANES or jnp.iscomplexobj(A):
            # jaxlib 0.10.2 can deadlock when batched LAPACK calls run side by side.
            return jax.vmap(in_tiles(one, 1))(A)
        return across(A)

    def rule(size: int, axes: Any, A: Array) -> Any:
        return lax.platform_dependent(A, cpu=on_cpu, default=jax.vmap(one))

    return with_rule(one, rule)(A)


def _lanes_last(f: _Factorise) -> _Factorise:
    """Apply `f` to a stack with its lanes on the last axis."""

    def moved(A: Array) -> Any:
        # Whole vectors, and an odd number of them so that rows fall in different cache sets.
        padded = jnp.concatenate([A, A[: (8 - len(A)) % 16]])
        result = f(jnp.moveaxis(padded, 0, -1))
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[: len(A)], result)

    return moved
