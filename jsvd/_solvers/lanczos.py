"""Randomized block Lanczos with thick restarts: the method for large matrices.

The basis `Q` grows by one block a turn, and `T = Q^H A Q` with it. When the basis is full, it
shrinks to the best Ritz vectors, so memory stays bounded however many turns are needed.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._linalg import abs2, orthonormalise
from jsvd._random import fold
from jsvd._solvers.ritz import Goal, Ritz, rayleigh_ritz
from jsvd._sums import adjoint, dot, inner, transposed_dot


class Basis(NamedTuple):
    """The dimensions of the iteration."""

    block: int  # vectors added in a turn
    keep: int  # vectors kept at a restart
    size: int  # vectors held at most
    stride: int  # turns between checks for convergence
    least: int  # turns before the first check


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
    settled: Array


def lanczos(
    apply: Callable[[Array], Array],
    ritz: Ritz,
    start: Array,
    goal: Goal,
    basis: Basis,
    max_steps: Array,
    seed: Array,
) -> tuple[Ritz, Array, Array]:
    """Find the leading eigenpairs of `apply` outside the locked vectors of `ritz`.

    A step is as many turns as it takes to add k vectors.

    Returns:
        The pairs, whether they have settled, and the number of steps taken.
    """
    b, keep, size = basis.block, basis.keep, basis.size
    turns_per_step = -(-goal.k // b)

    def in_budget(krylov: _Krylov) -> Array:
        return lax.div(jnp.maximum(krylov.turns, 0), jnp.int32(turns_per_step)) < max_steps

    def can_grow(krylov: _Krylov) -> Array:
        return (krylov.filled + b <= size) & in_budget(krylov)

    def extend(search: _Search) -> _Search:
        until = jnp.maximum(search.krylov.turns + basis.stride, basis.least)
        krylov = lax.while_loop(
            lambda krylov: can_grow(krylov) & (krylov.turns < until),
            lambda krylov: _turn(apply, krylov, seed),
            search.krylov,
        )
        # The minimum changes nothing, but keeps XLA from compiling each mask apart from the loop.
        ritz = search.ritz._replace(locked=jnp.minimum(search.ritz.locked, krylov.filled))
        values, S = rayleigh_ritz(krylov.T[:size], keep, ritz.locked, krylov.filled)
        pairs = ritz.with_active(values, jnp.sqrt(abs2(_coupling(krylov, S)).sum(0)))
        return _Search(
            krylov, pairs, S, goal.judge(pairs, b).settled & (krylov.turns >= basis.least)
        )

    def cycle(search: _Search) -> _Search:
        search = lax.while_loop(lambda s: ~s.settled & can_grow(s.krylov), extend, search)
        return search._replace(krylov=_restart(search))

    Q = jnp.pad(ritz.locked_vectors, ((0, size - keep), (0, 0)))
    ritz = ritz._replace(vectors=Q[:0])
    T = jnp.zeros((size + b, size), Q.dtype)
    krylov = _Krylov(Q, T, jnp.zeros_like(start), start, ritz.locked, jnp.int32(-1))
    krylov, pairs, _, settled = lax.while_loop(
        lambda search: ~search.settled & in_budget(search.krylov),
        cycle,
        _Search(krylov, ritz, T[:keep], jnp.bool_(False)),
    )
    steps = lax.div(krylov.turns + (turns_per_step - 1), jnp.int32(turns_per_step))
    return pairs._replace(vectors=krylov.Q[:keep]), settled, jnp.maximum(steps, 0)


def _turn(apply: Callable[[Array], Array], krylov: _Krylov, seed: Array) -> _Krylov:
    """Add one block to the basis, by the three-term recurrence and a full reorthogonalisation."""
    Q, T, block, known, filled, turns = krylov
    Q = lax.dynamic_update_slice_in_dim(Q, block.T, filled, 0, allow_negative_indices=False)
    started = turns >= 0
    W = lax.cond(over_lanes(started), apply, lambda zeros: zeros, block) - known
    diagonal = inner(block, W)
    W = W - dot(block, diagonal)
    following = orthonormalise(W, fold(seed, turns), against=Q)
    below = inner(following, W) * started
    column = jnp.concatenate([(diagonal + adjoint(diagonal)) / 2, below])
    T = lax.dynamic_update_slice(T, column, (filled, filled), allow_negative_indices=False)
    filled = filled + len(below) * started
    return _Krylov(Q, T, following, dot(block, adjoint(below)), filled, turns + 1)


def _coupling(krylov: _Krylov, S: Array) -> Array:
    """Return the residuals of the Ritz vectors `Q S`, as coefficients of the next block."""
    T, filled, b = krylov.T, krylov.filled, krylov.block.shape[1]
    return dot(lax.dynamic_slice_in_dim(T, filled, b, allow_negative_indices=False), S.T)


def _restart(search: _Search) -> _Krylov:
    """Shrink the basis to the Ritz vectors."""
    krylov, ritz, S, _ = search
    keep, size = S.shape
    diagonal = jnp.where(ritz.active, ritz.values, 0) * np.eye(keep, dtype=S.dtype)
    Q, coupling = dot(S, krylov.Q), _coupling(krylov, S)
    return krylov._replace(
        Q=jnp.pad(Q, ((0, size - keep), (0, 0))),
        T=jnp.pad(jnp.concatenate([diagonal, coupling]), (0, size - keep)),
        known=transposed_dot(Q, adjoint(coupling)),
        filled=jnp.int32(keep),
    )
