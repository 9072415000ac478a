"""Randomized block Lanczos with thick restarts: the method for large matrices.

The basis `Q` grows by one block a turn, and `T = Q^H A Q` with it. When the basis is full, it
shrinks to the best Ritz vectors, so memory stays bounded however many turns are needed. Where the
values are so crowded that restarts lose most of the progress, `A` gives way to a polynomial of it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._linalg import abs2, orthonormalise, outside_rows
from jsvd._random import fold
from jsvd._solvers.chebyshev import PATIENCE, Polynomial, next_degree
from jsvd._solvers.ritz import Goal, Ritz, rayleigh_ritz
from jsvd._sums import adjoint, dot, inner, transposed_dot


class Basis(NamedTuple):
    """The dimensions of the iteration."""

    block: int  # vectors added in a turn
    keep: int  # vectors kept at a restart
    size: int  # vectors held at most
    stride: int  # turns between checks for convergence
    least: int  # turns before the first check
    patience: float = PATIENCE  # turns still to go that justify a polynomial


class Outcome(NamedTuple):
    """What a round of Lanczos has reached."""

    ritz: Ritz
    settled: Array
    steps: Array  # each is as many products as it takes to multiply k vectors
    degree: Array  # of the polynomial for the next round


class _Krylov(NamedTuple):
    Q: Array  # (size, n), the basis as rows, zero beyond `filled`
    T: Array  # (size + block, size), the lower triangle; the rows past `filled` couple to `block`
    block: Array  # (n, block), the next vectors of the basis
    known: Array  # (n, block), the part of `A @ block` that lies in the basis so far
    filled: Array
    turns: Array  # from -1, a turn that only orthonormalises the start: that is compiled once


class _Search(NamedTuple):
    krylov: _Krylov
    ritz: Ritz  # without its vectors
    S: Array  # (keep, size), the Ritz vectors in the basis, as rows
    values: Array  # (keep,), their eigenvalues in `T`
    settled: Array
    degree: Array  # to go on with


def lanczos(
    apply: Callable[[Array], Array],
    ritz: Ritz,
    start: Array,
    goal: Goal,
    basis: Basis,
    max_steps: Array,
    degree: Array,
    seed: Array,
    reserve: int = 0,
) -> Outcome:
    """Find the leading eigenpairs of `apply` outside the locked vectors of `ritz`.

    It works on a polynomial of this `degree`, and stops early if another would be much faster.
    The last `reserve` steps are kept for degree 1.
    """
    b, keep, size = basis.block, basis.keep, basis.size
    turns_per_step = -(-goal.k // b)
    polynomial, active = Polynomial.lifting(ritz.values[goal.k], degree), ritz.active
    deflations = over_lanes(polynomial.deflations(ritz))

    def product(Q: Array, V: Array) -> Array:
        def outside_locked(_: Array, W: Array) -> Array:
            return outside_rows(Q[:keep], W, skip=active)[0]

        W: Array = lax.fori_loop(0, deflations, outside_locked, apply(V))
        return W

    def in_budget(krylov: _Krylov) -> Array:
        return lax.div(jnp.maximum(krylov.turns, 0), jnp.int32(turns_per_step)) * degree < max_steps

    def can_grow(krylov: _Krylov) -> Array:
        return (krylov.filled + b <= size) & in_budget(krylov)

    def goes_on(search: _Search) -> Array:
        return ~search.settled & (search.degree == degree)

    def extend(search: _Search) -> _Search:
        stride = jnp.where(search.degree > 1, 1, basis.stride)
        until = jnp.maximum(search.krylov.turns + stride, basis.least)
        krylov = lax.while_loop(
            lambda krylov: can_grow(krylov) & (krylov.turns < until),
            lambda krylov: _turn(polynomial, product, krylov, seed),
            search.krylov,
        )
        # The minimum changes nothing, but keeps XLA from compiling each mask apart from the loop.
        ritz = search.ritz._replace(locked=jnp.minimum(search.ritz.locked, krylov.filled))
        values, S = rayleigh_ritz(krylov.T[:size], keep, ritz.locked, krylov.filled)
        error = jnp.sqrt(abs2(_coupling(krylov, S)).sum(0))
        pairs = polynomial.unfolded(ritz, values, error)
        verdict, turns = goal.judge(pairs, b), krylov.turns
        steps_left = max_steps - lax.div(turns * degree, jnp.int32(turns_per_step))
        room = (steps_left - reserve) * float(turns_per_step)
        better = next_degree(
            search.degree, pairs, values, verdict, goal.k, turns, basis.patience, room
        )
        better = jnp.where(turns >= 2 * basis.least, better, degree)
        return _Search(krylov, pairs, S, values, verdict.settled & (turns >= basis.least), better)

    def cycle(search: _Search) -> _Search:
        search = lax.while_loop(lambda s: goes_on(s) & can_grow(s.krylov), extend, search)
        return search._replace(krylov=_restart(search))

    Q = jnp.pad(ritz.locked_vectors, ((0, size - keep), (0, 0)))
    ritz = ritz._replace(vectors=Q[:0])
    T = jnp.zeros((size + b, size), Q.dtype)
    krylov = _Krylov(Q, T, start, jnp.zeros_like(start), ritz.locked, jnp.int32(-1))
    krylov, pairs, _, values, settled, better = lax.while_loop(
        lambda search: goes_on(search) & in_budget(search.krylov),
        cycle,
        _Search(krylov, ritz, T[:keep], jnp.zeros_like(ritz.values), jnp.bool_(False), degree),
    )

    def smoothed(zero: Array, Q: Array) -> Array:
        # Adding the counter keeps XLA from moving this work out of a loop that seldom runs.
        coupling = krylov.T[keep : keep + b, :keep] + zero
        rows = polynomial.smoothed(Q[:keep], values, coupling, krylov.block)
        return lax.dynamic_update_slice_in_dim(Q, rows, 0, 0)

    # A loop of one turn or none, since `lax.cond` would copy the basis.
    Q = lax.fori_loop(0, over_lanes(jnp.minimum(degree - 1, 1)), smoothed, krylov.Q)
    pairs = pairs._replace(vectors=Q[:keep])
    steps = lax.div(krylov.turns * degree + (turns_per_step - 1), jnp.int32(turns_per_step))
    return Outcome(pairs, settled, jnp.clip(steps, 0, max_steps), better)


def _turn(
    polynomial: Polynomial, product: Callable[[Array, Array], Array], krylov: _Krylov, seed: Array
) -> _Krylov:
    """Add one block to the basis, by the three-term recurrence and a full reorthogonalisation."""
    Q, T, block, known, filled, turns = krylov
    started = turns >= 0
    rows = jnp.where(started, block.T, 0)
    Q = lax.dynamic_update_slice_in_dim(Q, rows, filled, 0, allow_negative_indices=False)
    W = polynomial.times(functools.partial(product, Q), block, known, started)
    diagonal = jnp.where(started, inner(block, W), 0)
    W = W - dot(block, diagonal)
    following = orthonormalise(W, fold(seed, turns), against=Q)
    below = inner(following, W) * started
    shift = np.eye(len(below), dtype=W.dtype) * (polynomial.degree * started > 1)
    column = jnp.concatenate([(diagonal + adjoint(diagonal)) / 2 + shift, below])
    T = lax.dynamic_update_slice(T, column, (filled, filled), allow_negative_indices=False)
    filled = filled + len(below) * started
    return _Krylov(Q, T, following, dot(block, adjoint(below)), filled, turns + 1)


def _coupling(krylov: _Krylov, S: Array) -> Array:
    """Return the residuals of the Ritz vectors `Q S`, as coefficients of the next block."""
    T, filled, b = krylov.T, krylov.filled, krylov.block.shape[1]
    return dot(lax.dynamic_slice_in_dim(T, filled, b, allow_negative_indices=False), S.T)


def _restart(search: _Search) -> _Krylov:
    """Shrink the basis to the Ritz vectors."""
    krylov, S = search.krylov, search.S
    keep, size = S.shape
    diagonal = jnp.where(search.ritz.active, search.values, 0) * np.eye(keep, dtype=S.dtype)
    Q, coupling = dot(S, krylov.Q), _coupling(krylov, S)
    return krylov._replace(
        Q=jnp.pad(Q, ((0, size - keep), (0, 0))),
        T=jnp.pad(jnp.concatenate([diagonal, coupling]), (0, size - keep)),
        known=transposed_dot(Q, adjoint(coupling)),
        filled=jnp.int32(keep),
    )
