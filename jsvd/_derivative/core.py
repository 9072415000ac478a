"""Derivatives inside the kept subspaces: the SVD of the k x k core, and functions of it.

The core `M` is diagonal but its tangent is not. Split `dM` into its Hermitian part `H` and the
rest `K`. Then `ds = diag(H)`, and the left and right vectors rotate by

    H_ij / (s_j - s_i) + K_ij / (s_j + s_i)    and    H_ij / (s_j - s_i) - K_ij / (s_j + s_i).

At a tie the first term does not exist, and counts as zero. But `U f(S) V^H` is smooth there, with
the tangent (Daleckii and Krein)

    H_ij (f_j - f_i) / (s_j - s_i) + K_ij (f_j + f_i) / (s_j + s_i),

whose divided difference tends to `f'`. So functions of the core have a rule of their own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsvd._factorise import finite_or_zero
from jsvd._linalg import divide
from jsvd._sums import adjoint, dot
from jsvd._tolerances import tolerances


@jax.custom_jvp
def diagonalise(M: Array, tie: Array) -> tuple[Array, Array, Array]:
    """Return `A, s, B` with `M = A diag(s) B^H`. Only the tangents of `A` and `B` matter."""
    identity = _batched_like(M, jnp.eye(len(M)))
    return identity, jnp.diagonal(M).real, identity


@diagonalise.defjvp
def _diagonalise_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    (M, tie), dM = primals, tangents[0]
    A, s, B = diagonalise(M, tie)
    H, K = _parts(A, dM, B)
    gaps, sums = s - s[:, None], s + s[:, None]
    both, opposite = divide(H, gaps, jnp.abs(gaps) > tie), divide(K, sums, sums > tie)
    return (A, s, B), (dot(A, both + opposite), jnp.diagonal(H).real, dot(B, both - opposite))


@jax.custom_jvp
def rotate(U: Array, A: Array) -> Array:
    """Return `U @ A`, at no cost, for an `A` from `diagonalise`."""
    return U


@rotate.defjvp
def _rotate_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    (U, A), (dU, dA) = primals, tangents
    return rotate(U, A), dot(dU, A) + dot(U, dA)


class Sampled(NamedTuple):
    """A function and its derivative at the singular values."""

    values: Array
    slopes: Array


def sample(f: Callable[[Array], Array], s: Array, tie: Array) -> Sampled:
    """Evaluate `f` and `f'` at `s`.

    This is ordinary JAX code, so gradients reach whatever `f` closes over. A value tied with zero
    is rounding noise: it is held fixed, and its slope is `f'(0)` if that is finite.
    """
    null = s <= tie
    values = f(jnp.where(null, lax.stop_gradient(s), s))
    slopes = jax.jvp(f, (jnp.where(null, 0, s),), (jnp.ones_like(s),))[1]
    return Sampled(values, slopes)


@jax.custom_jvp
def map_core(M: Array, tie: Array, f: Sampled, unit: Array) -> Array:
    """Return `A f(s) B^H`, where `f` was sampled at `unit` times the values of `M`."""
    return _batched_like(M, jnp.diag(f.values))


@map_core.defjvp
def _map_core_jvp(primals: tuple[Array, Array, Sampled, Array], tangents: Any) -> Any:
    (M, tie, f, unit), (dM, _, df, _) = primals, tangents
    A, s, B = diagonalise(M, tie)
    H, K = _parts(A, dM, B)
    null, values, slopes = s <= tie, f.values, finite_or_zero(f.slopes) * unit
    gaps, sums, rise = s - s[:, None], s + s[:, None], values - values[:, None]
    slope = (slopes + slopes[:, None]) / 2

    # Between close values the quotient cancels, and the mean slope is better if it agrees with the
    # quotient to rounding. If it does not, `f` bends in between and the quotient is right.
    rounding = 4 * tolerances(s.dtype).eps
    size = jnp.abs(values) + jnp.abs(slopes * s)
    smooth = jnp.abs(slope * gaps - rise) <= rounding * (size + size[:, None])
    both_null = null & null[:, None]
    close = (
        (smooth & (jnp.abs(gaps) <= 0.01 * sums)) | (jnp.abs(gaps) <= rounding * sums) | both_null
    )
    differences = jnp.where(close, slope, divide(rise, gaps, ~close))
    means = jnp.where(both_null, slope, divide(values + values[:, None], sums, ~both_null))

    diagonal = jnp.eye(len(s), dtype=bool) & ~null
    tangent = jnp.where(diagonal, df.values, differences * H) + means * K
    return map_core(*primals), dot(A, dot(tangent, adjoint(B)))


def _batched_like(M: Array, x: Array) -> Array:
    # Under `vmap`, a `custom_jvp` result must be batched wherever its tangent is.
    return 0 * M + x.astype(M.dtype)


def _parts(A: Array, dM: Array, B: Array) -> tuple[Array, Array]:
    P = dot(adjoint(A), dot(dM, B))
    return (P + adjoint(P)) / 2, (P - adjoint(P)) / 2
