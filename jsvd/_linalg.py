"""Norms, projections and orthonormalisation."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsvd._batching import over_lanes
from jsvd._factorise import inverse_cholesky
from jsvd._random import fold, noise
from jsvd._staging import staged
from jsvd._sums import adjoint, dot, inner, narrow_dot, transposed_dot
from jsvd._tolerances import tolerances

_MOST_PASSES = 12
#: The loss of orthogonality, in eps, that does not call for another pass.
USUAL_LOSS = 8


def abs2(A: Array) -> Array:
    """Return `|A|^2`, which unlike `abs(A)**2` is smooth at zero."""
    return (A * A.conj()).real


def divide(a: ArrayLike, b: Array, where: Array) -> Array:
    """Return `a / b` where asked and 0 elsewhere, with a finite derivative everywhere."""
    return jnp.multiply(a, where / jnp.where(where, b, 1).astype(b.dtype))


def safe_sqrt(x: Array) -> Array:
    """Return the square root, with value and derivative 0 for `x <= 0`."""
    return jnp.sqrt(jnp.where(x <= 0, 1, x)) * ~(x <= 0)


def largest(x: Array) -> Array:
    """Return the largest entry, or Inf if any is NaN, which XLA's own maximum may skip."""
    return jnp.where(jnp.isnan(x), jnp.inf, x).max()


@staged("axis")
def norm(x: Array, axis: int | None = None) -> Array:
    """Return the 2-norm, without overflow or underflow in the squares."""
    unit = lax.stop_gradient(jnp.max(jnp.abs(x), axis, keepdims=True))
    return safe_sqrt(abs2(divide(x, unit, unit > 0)).sum(axis)) * unit.squeeze(axis)


def take(A: Array, index: Array) -> Array:
    """Return `A[index]` for indices that are known to be in range."""
    return A.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def project_out(basis: Array, W: Array) -> Array:
    """Remove from `W` its part in the span of `basis`, whose columns are orthonormal or zero."""
    return W - dot(basis, inner(basis, W))


def outside_rows(rows: Array, W: Array, skip: Array | None = None) -> tuple[Array, Array]:
    """Return `project_out(rows.T, W)` and the coefficients removed, ignoring rows to `skip`."""
    overlap = dot(rows, W.conj()).conj()
    if skip is not None:
        overlap = jnp.where(skip[:, None], 0, overlap)
    return W - transposed_dot(rows, overlap), overlap


def orthonormalise(
    W: Array,
    seed: Array,
    against: Array | None = None,
    inner_product: Callable[[Array, Array], Array] = inner,
    loss: ArrayLike = USUAL_LOSS,
) -> Array:
    """Orthonormalise the columns of `W` in order, and against the rows of `against`.

    This is Cholesky QR, which needs only products and so keeps any sharding of the rows. It repeats
    until one pass was well conditioned. Noise at rounding level, added between passes, grows into
    a random direction wherever `W` has lost rank. The result is off by about `loss` times eps.
    """
    eps, width, kind = tolerances(W.dtype).eps, W.shape[1], (W.shape, W.dtype)
    identity = np.eye(width, dtype=W.dtype)
    underflow = np.finfo(W.dtype).tiny / eps**2  # a smaller sum of squares may have lost terms
    most_growth = np.inf if against is None else 0.25 / eps  # past this, refinement diverges

    def one_pass(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        W, shift, left = carry
        removed = jnp.zeros(width, W.real.dtype)
        if against is not None:
            W, overlap = outside_rows(against, W)
            removed = abs2(overlap).sum(0)
        G = inner_product(W, W)
        kept = jnp.sum(G.real, 0, where=identity != 0)
        unit = divide(1, jnp.sqrt(kept), kept > 0) + 0 * kept  # an overflow must not pass for 0
        G = unit[:, None] * G * unit + shift * identity
        C = inverse_cholesky(G)
        # The loss of orthogonality is about eps times this; it is infinite after a breakdown.
        growth = abs2(C).sum(0)
        broke = ~jnp.all(growth < most_growth)
        # What is removed brings in the basis's own error, which must shrink from block to block.
        exact = 16 * removed + underflow <= kept
        clean = (shift == 0) & jnp.all(exact & (growth < loss))
        C = jnp.where(broke, identity, C)
        left = over_lanes(jnp.where(clean | jnp.any(jnp.isnan(unit)), 0, left - 1))

        def for_another_pass(Q: Array) -> Array:
            if against is not None:
                # An ill-conditioned `C` moves the span, which a recurrence relies on. Refine it.
                R = jnp.where(broke, identity, dot(adjoint(C), G))
                Q = Q + narrow_dot(W * unit - narrow_dot(Q, R), C)
            return Q + ~clean * eps * noise(fold(seed, left), *kind)

        Q = lax.cond(left > 0, for_another_pass, lambda Q: Q, narrow_dot(W, unit[:, None] * C))
        # Long sums of equal terms can round by more than the first shift, so it grows as needed.
        return Q, jnp.where(broke, jnp.maximum(8 * width * eps, 16 * shift), 0), left

    start = (W, jnp.zeros((), W.real.dtype), jnp.int32(_MOST_PASSES))
    return lax.while_loop(lambda carry: carry[2] > 0, one_pass, start)[0]
