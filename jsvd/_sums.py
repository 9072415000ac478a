"""Matrix products at full precision, whose long sums stay accurate.

A plain float32 product over a million terms can be wrong in the third digit. Long sums are
therefore cut into slabs, and the slabs' results are added with compensation.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsvd._batching import with_rule
from jsvd._tangents import tangent_of

_T = TypeVar("_T")

#: The entries that stay in cache between products.
CACHE = 2**23
#: The longest sum that one product may hold.
_LONGEST_PLAIN = 2**17
#: XLA sums term by term, without blocking, when an operand is narrower than this.
_NARROWEST_BLOCKED = 8
#: In newer XLA, a longer sum takes several times as long with one column as with two.
_LONGEST_BY_VECTOR = 64
_WIDEST_ON_LEFT = 16
_NARROWEST_WORTH_A_COPY = 64
_SLAB = 1024
_MOST_UNCOMPENSATED = 256


def dot(A: Array, B: Array) -> Array:
    """Return `A @ B` for a short inner axis. Accelerators would otherwise round the operands."""
    return jnp.matmul(A, B, precision=lax.Precision.HIGHEST)


def sum_of_products(P: Iterable[Array], Q: Iterable[Array]) -> Array:
    """Sum `P * Q` over the first axis, unrolled, since XLA does not vectorise a reduction."""
    terms = (p * q for p, q in zip(P, Q, strict=True))
    return sum(terms, next(terms))


def narrow_dot(A: Array, B: Array) -> Array:
    """Return `dot(A, B)`, faster where `A` has few columns."""
    if not 0 < A.shape[-1] < _NARROWEST_BLOCKED:
        return dot(A, B)
    index = range(A.shape[-1])
    return sum_of_products((A[..., j, None] for j in index), (B[..., j, None, :] for j in index))


def adjoint(A: Array) -> Array:
    """Return the conjugate transpose."""
    return A.conj().T


def inner(A: Array, B: Array) -> Array:
    """Return `A^H B` for operands with any number of rows."""
    return long_dot(A.conj(), B, 0) if A.size <= B.size else long_dot(A, B.conj(), 0).conj()


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return `a + b` and its rounding error, exactly (Knuth)."""
    total = lax.optimization_barrier(a + b)
    part = total - a
    return total, (a - (total - part)) + (b - part)


def add_compensated(sums: tuple[_T, _T], term: _T) -> tuple[_T, _T]:
    """Add the pytree `term` to a total, which is paired with its rounding error."""
    pairs = jax.tree.map(lambda total, error, x: two_sum(total, x + error), *sums, term)
    return jax.tree.transpose(jax.tree.structure(term), None, pairs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def long_dot(A: Array, B: Array, axis: int) -> Array:
    """Contract `axis` of `A` with the rows of `B`: `A.T @ B` for axis 0, `A @ B` for axis 1."""

    plain = dot if axis else transposed_dot

    def blocked(A: Array, B: Array) -> Array:
        product = plain(_widened(A, 1 - axis), _widened(B, 1))
        return product[: A.shape[1 - axis], : B.shape[1]]

    if len(B) < _NARROWEST_BLOCKED:
        return narrow_dot(A if axis else A.T, B)
    if len(B) <= _SLAB:
        return plain(A, _widened(B, 1, 1 + (len(B) > _LONGEST_BY_VECTOR)))[:, : B.shape[1]]
    if len(B) <= _LONGEST_PLAIN:
        return blocked(A, B)
    return sum_over_slabs(blocked, (A, B), (axis, 0))


@functools.partial(long_dot.defjvp, symbolic_zeros=True)
def _long_dot_jvp(
    axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Transposing the loop over slabs would add a full-size cotangent once per slab.
    return long_dot(*primals, axis), tangent_of(lambda x: _contract(*x, axis), primals, tangents)


def sum_over_slabs(
    f: Callable[..., _T], arrays: Sequence[Array], axes: Sequence[int], slab: int = _SLAB
) -> _T:
    """Add up the pytrees `f(*pieces)` over matching pieces of `arrays`, each cut along its axis."""
    length = arrays[0].shape[axes[0]]
    # A slice across a sharded axis would gather it, so each device loops over its own part.
    parts = math.gcd(length, jax.device_count())
    if parts == 1:
        return _sum_part(f, arrays, axes, slab)
    split = [
        A.reshape(*A.shape[:axis], parts, -1, *A.shape[axis + 1 :])
        for A, axis in zip(arrays, axes, strict=True)
    ]
    sums = jax.vmap(lambda *part: _sum_part(f, part, axes, slab), tuple(axes))(*split)
    return jax.tree.map(lambda x: x.sum(0), sums)


def _sum_part(f: Callable[..., _T], arrays: Sequence[Array], axes: Sequence[int], slab: int) -> _T:
    length = arrays[0].shape[axes[0]]
    if length <= slab:
        return f(*arrays)
    count = -(-length // slab)
    slab = -(-length // count)

    def term(i: Array | int) -> _T:
        # The last slab overlaps its neighbour; zeroing the overlap saves compiling `f` twice.
        start = jnp.minimum(i * slab, length - slab)
        fresh = start + jnp.arange(slab) >= i * slab
        first, *others = (
            lax.dynamic_slice_in_dim(A, start, slab, axis)
            for A, axis in zip(arrays, axes, strict=True)
        )
        return f(jnp.where(jnp.expand_dims(fresh, 1 - axes[0]), first, 0), *others)

    def add(i: Array, sums: tuple[_T, _T]) -> tuple[_T, _T]:
        if count <= _MOST_UNCOMPENSATED:
            return jax.tree.map(jnp.add, sums[0], term(i)), sums[1]
        return add_compensated(sums, term(i))

    zeros = jax.tree.map(jnp.zeros_like, term(0))
    return lax.fori_loop(0, count, add, (zeros, zeros))[0]


def _contract(A: Array, B: Array, axis: int) -> Array:
    return lax.dot_general(A, B, (((axis,), (0,)), ((), ())), precision=lax.Precision.HIGHEST)


def transposed_dot(A: Array, B: Array) -> Array:
    """Return `A.T @ B`, as one plain product, in the form that XLA's CPU kernels run fastest."""
    # With the narrow operand on the left, they read the wide one in place, up to four times
    # faster. The barrier keeps the compiler from swapping them back.
    if A.shape[1] > B.shape[1] and (B.shape[1] <= _WIDEST_ON_LEFT or A.size <= CACHE):
        return lax.optimization_barrier(dot(_transpose(B, A), A)).T
    return dot(_transpose(A, B), B)


def _transpose(A: Array, other: Array) -> Array:
    """Return `A.T`, for a product with `other`.

    XLA folds a transpose into the product before it or after it. The first selects a kernel three
    times slower. So does the second under `vmap`, and in double precision. Barriers rule them out.
    """
    cheap = A.shape[1] <= _WIDEST_ON_LEFT or A.size <= CACHE // 16
    if A.dtype == jnp.float64 and cheap and other.shape[1] >= _NARROWEST_WORTH_A_COPY:
        return _copied_transpose(A)
    result: Array = _folded_transpose(A)
    return result


def _copied_transpose(A: Array) -> Array:
    result: Array = lax.optimization_barrier(lax.optimization_barrier(A).mT)
    return result


_folded_transpose = with_rule(
    lambda A: lax.optimization_barrier(A).T, lambda size, axes, A: _copied_transpose(A)
)


def _widened(A: Array, axis: int, least: int = _NARROWEST_BLOCKED) -> Array:
    padding = [(0, 0), (0, 0)]
    padding[axis] = (0, max(0, least - A.shape[axis]))
    return jnp.pad(A, padding) if padding[axis][1] else A
