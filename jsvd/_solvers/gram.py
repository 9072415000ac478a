"""The explicit Gram matrix `X^H X`: one pass over a tall matrix, and then only small work."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._factorise import leading_eigenpairs
from jsvd._linalg import divide, norm, project_out
from jsvd._operators.operator import Normal
from jsvd._solvers.ritz import Goal, Ritz, above, eigensolver_noise, product_noise
from jsvd._staging import staged
from jsvd._sums import adjoint, dot
from jsvd._tolerances import tolerances


class Gram(NamedTuple):
    """A Gram matrix, and the residual that the rounding of its entries may cause."""

    matrix: Array
    noise: Array

    @classmethod
    def unformed(cls, op: Normal) -> "Gram":
        """Return a placeholder that the first `refreshed` replaces."""
        matrix = jnp.zeros((op.shape[1],) * 2, op.dtype)
        return cls(matrix, jnp.full((), jnp.inf, matrix.real.dtype))

    def refreshed(self, op: Normal, ritz: Ritz, k: int, noise_limit: Array) -> "Gram":
        """Form the matrix again without the locked directions, if it is too noisy as it is."""

        def form() -> Gram:
            G = op.gram_matrix(ritz.locked_vectors[:k].T)
            return Gram(G, _entry_noise(G, ritz, None if op.has_entries else op.offset()))

        result: Gram = lax.cond(self.noise > noise_limit, form, lambda: self)
        return result


@staged()
def _entry_noise(G: Array, ritz: Ritz, offset: Array | None) -> Array:
    """Bound the rounding of a Gram matrix. If it comes from products, they cancel this `offset`."""
    # Entry (i, j) is off by a few eps * sqrt(G_ii G_jj), with independent signs.
    diagonal = jnp.abs(jnp.diagonal(G))
    noise = 4 * tolerances(G.dtype).eps * (jnp.sqrt(diagonal.sum()) * jnp.sqrt(diagonal.max()))
    if offset is None:
        return noise
    s1 = jnp.maximum(jnp.sqrt(ritz.values.max()), offset)
    return jnp.maximum(noise, product_noise(diagonal.sum(), s1))


@staged("has_entries")
def diagonalise(gram: Gram, ritz: Ritz, goal: Goal, has_entries: bool) -> Ritz:
    """Fill `ritz` with the leading eigenpairs of the Gram matrix outside its locked vectors."""
    G, k = gram.matrix, goal.k
    locked, rounding = ritz.locked_vectors[:k].T, tolerances(G.dtype).eps * norm(G)

    def deflate(_: Array, G: Array) -> Array:
        return project_out(locked, adjoint(project_out(locked, G)))

    # Twice, since the first leaves rounding along the locked vectors that may outweigh the rest.
    G = lax.fori_loop(0, jnp.where(ritz.locked > 0, 2, 0), deflate, G)
    # The shift lifts the locked directions above the spectrum and above what deflation left along
    # them, so that they come first and stay apart. The eigensolver's rounding grows with it.
    bound = _spectral_bound(G, needed=over_lanes(ritz.locked > 0))
    G = G + dot(locked * above(bound + rounding, k), adjoint(locked))
    values, vectors = leading_eigenpairs(G, len(ritz.values))
    values = jnp.maximum(values, 0)
    noise = _noise(gram._replace(matrix=G), values, vectors, ritz, goal)
    if not has_entries:  # entries are deflated before they are multiplied
        noise = goal.with_product_noise(noise, ritz, values)
    ritz = ritz.with_active(values, jnp.zeros_like(values), noise)
    return ritz._replace(vectors=jnp.where(ritz.active[:, None], vectors.T, ritz.vectors))


def _noise(gram: Gram, values: Array, vectors: Array, ritz: Ritz, goal: Goal) -> Array:
    """Bound the noise of eigenpairs, or measure it where a smaller figure could save a round."""
    usual = jnp.full_like(values, eigensolver_noise(ritz.top(values)))
    if goal.sharp:  # a derivative divides the noise by the gap
        return usual

    def measured() -> Array:
        residuals = norm(dot(gram.matrix, vectors) - vectors * values, 0)
        return jnp.minimum(usual, residuals + gram.noise)

    result: Array = lax.cond(over_lanes(goal.is_steep(ritz, values)), measured, lambda: usual)
    return result


def _spectral_bound(G: Array, needed: Array) -> Array:
    """Bound the 2-norm by `|(G G^H)^4|^(1/8)`, if `needed`. Rounding noise is not Hermitian.

    The Frobenius norm of `G` itself is too large by the root of the count of large values.
    """

    def square(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, bound, root = carry
        size = norm(power)
        power = divide(power, size, size > 0)
        return dot(power, adjoint(power)), bound * size**root, root / 2

    one = jnp.ones((), G.real.dtype)
    return lax.fori_loop(0, jnp.where(needed, 4, 0), square, (G, one, one))[1]
