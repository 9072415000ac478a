"""The block Lanczos recurrence: an orthonormal basis `Q` and `T = Q^H A Q`, one block a turn."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._linalg import abs2, orthonormalise
from jsvd._random import fold
from jsvd._solvers.chebyshev import Polynomial
from jsvd._staging import staged
from jsvd._sums import adjoint, dot, inner, transposed_dot


class Krylov(NamedTuple):
    """The state of the recurrence. Turns before the zeroth only prepare the first block."""

    Q: Array  # (size, n), the basis as rows, zero beyond `filled`
    T: Array  # (size + block, size), the lower triangle; the rows past `filled` couple to `block`
    block: Array  # (n, block), the next vectors of the basis
    known: Array  # (n, block), the part of `A @ block` that lies in the basis so far
    filled: Array
    turns: Array

    def turned(
        self,
        polynomial: Polynomial,
        product: Callable[[Array, Array], Array],
        needed: Array,
        seed: Array,
    ) -> "Krylov":
        """Add one block, by the three-term recurrence and a full reorthogonalisation.

        `product` takes the basis and a block. Unless it is `needed`, the block stands for it.
        """
        Q, _, block, known, filled, turns = self
        rows = jnp.where(turns >= 0, block.T, 0)
        Q = lax.dynamic_update_slice_in_dim(Q, rows, filled, 0, allow_negative_indices=False)
        W = polynomial.times(lambda V: product(Q, V), block, known, needed)
        return self._replace(Q=Q)._extended(W, polynomial.degree, seed)

    @staged()
    def _extended(self, W: Array, degree: Array, seed: Array) -> "Krylov":
        """Finish a turn, given the part `W` of its product that was not known."""
        Q, T, block, _, filled, turns = self
        started = turns >= 0
        # Its lower triangle is the better one: a product's rounding lies along the larger vectors.
        diagonal = jnp.where(started, inner(block, W), 0)
        W = W - dot(block, diagonal)
        following = orthonormalise(W, fold(seed, turns), against=Q)
        below = inner(following, W) * started
        shift = np.eye(len(below), dtype=W.dtype) * (degree * started > 1)
        column = jnp.concatenate([diagonal + shift, below])
        T = lax.dynamic_update_slice(T, column, (filled, filled), allow_negative_indices=False)
        filled = filled + len(below) * started
        return Krylov(Q, T, following, dot(block, adjoint(below)), filled, turns + 1)

    def coupling(self, S: Array) -> Array:
        """Return the residuals of the Ritz vectors `S Q`, as coefficients of the next block."""
        T, filled, b = self.T, self.filled, self.block.shape[1]
        return dot(lax.dynamic_slice_in_dim(T, filled, b, allow_negative_indices=False), S.T)

    def remainder(self) -> Array:
        """Return the largest entry that couples the last block to the next, squared."""
        b = self.block.shape[1]
        corner = self.filled, self.filled - b
        return abs2(lax.dynamic_slice(self.T, corner, (b, b), allow_negative_indices=False)).max()

    @staged()
    def restarted(self, S: Array, values: Array) -> "Krylov":
        """Shrink the basis to the Ritz vectors `S Q`, which have these `values`."""
        keep, size = S.shape
        Q, coupling = dot(S, self.Q), self.coupling(S)
        diagonal = values * np.eye(keep, dtype=S.dtype)
        return self._replace(
            Q=jnp.pad(Q, ((0, size - keep), (0, 0))),
            T=jnp.pad(jnp.concatenate([diagonal, coupling]), (0, size - keep)),
            known=transposed_dot(Q, adjoint(coupling)),
            filled=jnp.int32(keep),
        )
