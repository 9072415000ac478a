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

from jsvd._across import eliminate, jacobi
from jsvd._batching import in_tiles, with_rule
from jsvd._sums import adjoint

#: The longest side at which working across the lanes is faster, for an SVD and for the rest.
TINY_SVD, TINY_EIGH = 16, 10
#: Fewer lanes than this do not fill the vector units, nor repay the fixed cost of an operation.
MANY_LANES = 32


def finite_or_zero(A: Array) -> Array:
    """Replace NaN and Inf, on which LAPACK's iterations may never end."""
    return jnp.where(jnp.isfinite(A), A, 0)


def right_svd(A: Array) -> tuple[Array, Array]:
    """Return the singular values and right vectors of a matrix that is not wide."""

    def one(A: Array) -> tuple[Array, Array]:
        _, s, Vt = jnp.linalg.svd(A, full_matrices=False)
        return s, adjoint(Vt)

    return _batched(one, jacobi if len(A) <= TINY_SVD else None, finite_or_zero(A))


def eigh_descending(A: Array, definite: bool = False) -> tuple[Array, Array]:
    """Return the eigenvalues, largest first, and eigenvectors from the lower triangle of `A`.

    `definite` says that `A` is whole, and has no negative eigenvalue beyond rounding.
    """

    def one(A: Array) -> tuple[Array, Array]:
        vectors, values = lax.linalg.eigh(-A, symmetrize_input=False)
        return -values, vectors

    return _batched(one, jacobi if definite and len(A) <= TINY_EIGH else None, finite_or_zero(A))


def inverse_cholesky(G: Array) -> Array:
    """Return the upper triangular `C` with `C^H G C = I`, not finite unless `G` is definite."""

    def one(G: Array) -> Array:
        L = lax.linalg.cholesky(G, symmetrize_input=False)
        identity = np.eye(len(G), dtype=G.dtype)
        return adjoint(lax.linalg.triangular_solve(L, identity, left_side=True, lower=True))

    return _batched(one, eliminate if len(G) <= TINY_EIGH else None, G)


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
