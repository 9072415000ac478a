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
from jsvd._linalg import abs2, outside_rows
from jsvd._solvers.chebyshev import PATIENCE, Polynomial, next_degree
from jsvd._solvers.graded import regraded
from jsvd._solvers.krylov import Krylov
from jsvd._solvers.ritz import Goal, Ritz, rayleigh_ritz
from jsvd._staging import staged
from jsvd._sums import dot
from jsvd._tolerances import tolerances

#: However loose `tol` is, an early check waits until the squared residuals are this small.
_EARLY = 1 / 64
#: After this many times its least turns, a round gains too slowly to go past `tol`.
_LONG_ROUND = 6


class Basis(NamedTuple):
    """The dimensions of the iteration."""

    block: int  # vectors added in a turn
    keep: int  # vectors kept at a restart
    size: int  # vectors held at most
    stride: int  # turns between checks for convergence
    least: int  # turns before the first check, unless the spectrum falls steeply
    patience: float = PATIENCE  # turns still to go that justify a polynomial
    warm: bool = False  # the start is a guess, and not random


class Outcome(NamedTuple):
    """What a round of Lanczos has reached."""

    ritz: Ritz
    settled: Array
    steps: Array  # each is as many products as it takes to multiply k vectors
    degree: Array  # of the polynomial for the next round


class _Inheritance(NamedTuple):
    """What a cycle takes over from those before it."""

    held: Array  # how many leading pairs are final, so that the eigensolver need not see them
    variance: Array  # (size,), the squared noise that each vector of the basis comes with

    @classmethod
    @staged("cls", "k", "size")
    def of(cls, ritz: Ritz, restarted: Array, k: int, size: int) -> "_Inheritance":
        keep, active = len(ritz.values), ritz.active
        final = restarted & (2 * ritz.error <= tolerances(ritz.values.dtype).eps * ritz.values)
        held = jnp.min(jnp.where(active & ~final, np.arange(keep, dtype=np.int32), keep))
        variance = jnp.where(restarted, ritz.noise**2, 0)
        # What all kept vectors share comes from the matrix, and so new ones have it too.
        shared = variance.min(where=active, initial=jnp.inf)
        variance = jnp.pad(variance, (0, size - keep), constant_values=shared)
        return cls(jnp.maximum(ritz.locked, jnp.minimum(held, k - 1)), variance)


class _Search(NamedTuple):
    krylov: Krylov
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
    entry_noise: Array | None = None,
) -> Outcome:
    """Find the leading eigenpairs of `apply` outside the locked vectors of `ritz`.

    It works on a polynomial of this `degree`, and stops early if another would be much faster.
    The last `reserve` steps are kept for degree 1. If `apply` multiplies by a stored Gram matrix,
    `entry_noise` is the rounding of that.
    """
    b, keep, size = basis.block, basis.keep, basis.size
    turns_per_step = -(-goal.k // b)
    polynomial, active = Polynomial.lifting(ritz.values[goal.k], degree), ritz.active
    # The first turn only orthonormalises the start, so that this is compiled once. A random start
    # mixes values of all sizes. One more turn multiplies it, so that the large ones come first.
    locked, graded = ritz.locked, (degree == 1) & (not basis.warm)
    first = jnp.where(graded, jnp.int32(-2), -1)
    deflations = over_lanes(polynomial.deflations(ritz))

    def product(Q: Array, V: Array) -> Array:
        def outside_locked(_: Array, W: Array) -> Array:
            return outside_rows(Q[:keep], W, skip=active)[0]

        W: Array = lax.fori_loop(0, deflations, outside_locked, apply(V))
        return W

    def in_budget(krylov: Krylov) -> Array:
        return lax.div(jnp.maximum(krylov.turns, 0), jnp.int32(turns_per_step)) * degree < max_steps

    def can_grow(krylov: Krylov) -> Array:
        return (krylov.filled + b <= size) & in_budget(krylov)

    def goes_on(search: _Search) -> Array:
        return ~search.settled & (search.degree == degree)

    def may_be_done(krylov: Krylov) -> Array:
        # The diagonal of `T` descends roughly as the values do.
        share, last = jnp.minimum(goal.tol, _EARLY), krylov.T[goal.k - 1, goal.k - 1]
        steep = graded & (krylov.filled > goal.k) & (krylov.remainder() < share * abs2(last))
        return krylov.turns >= jnp.where(steep, 2, basis.least)

    def extracted(krylov: Krylov, ritz: Ritz, before: _Inheritance) -> tuple[Ritz, Array, Array]:
        """Return the Ritz pairs, with their vectors in the basis and their values in `T`."""
        # The minimum changes nothing, but keeps XLA from compiling each mask apart from the loop.
        ritz, T = ritz._replace(locked=jnp.minimum(before.held, krylov.filled)), krylov.T[:size]
        values, S = rayleigh_ritz(T, keep, ritz.locked, krylov.filled)
        most: Array | float = jnp.inf  # a bound on the noise
        if not basis.warm:
            values, S, most = regraded(T, krylov.filled, ritz, goal, values, S, graded, entry_noise)
        error = jnp.sqrt(abs2(krylov.coupling(S)).sum(0))
        squares, error, noise = polynomial.unfolded(values, error, ritz)
        if entry_noise is None:
            noise = goal.with_product_noise(noise, ritz, squares)
        noise = jnp.maximum(jnp.minimum(noise, most), jnp.sqrt(dot(abs2(S), before.variance)))
        return ritz.with_active(squares, error, noise)._replace(locked=locked), S, values

    def extend(before: _Inheritance, search: _Search) -> _Search:
        until = search.krylov.turns + jnp.where(search.degree > 1, 1, basis.stride)
        krylov = lax.while_loop(
            lambda krylov: can_grow(krylov) & ~((krylov.turns >= until) & may_be_done(krylov)),
            lambda krylov: krylov.turned(polynomial, product, krylov.turns > first, seed),
            search.krylov,
        )
        pairs, S, values = extracted(krylov, search.ritz, before)
        verdict, turns = goal.judge(pairs, b), krylov.turns
        steps_left = max_steps - lax.div(turns * degree, jnp.int32(turns_per_step))
        room = (steps_left - reserve) * float(turns_per_step)
        better = next_degree(
            search.degree, pairs, values, verdict, goal.k, turns, basis.patience, room
        )
        better = jnp.where(turns >= 2 * basis.least, better, degree)
        # A slightly larger value takes some turns to emerge from a cluster.
        settled = verdict.settled & (verdict.distinct | (turns >= basis.least))
        settled &= ~verdict.parting | (turns >= _LONG_ROUND * basis.least)
        return _Search(krylov, pairs, S, values, settled, better)

    def cycle(search: _Search) -> _Search:
        before = _Inheritance.of(search.ritz, graded & (search.krylov.turns > 0), goal.k, size)
        step = functools.partial(extend, before)
        search = lax.while_loop(lambda s: goes_on(s) & can_grow(s.krylov), step, search)
        values = jnp.where(active, search.values, 0)
        return search._replace(krylov=search.krylov.restarted(search.S, values))

    Q = jnp.pad(ritz.locked_vectors, ((0, size - keep), (0, 0)))
    ritz = ritz._replace(vectors=Q[:0])
    T = jnp.zeros((size + b, size), Q.dtype)
    krylov = Krylov(Q, T, start, jnp.zeros_like(start), locked, first)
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
