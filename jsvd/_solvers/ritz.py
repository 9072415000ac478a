"""Approximate singular vectors, and the one place that decides whether they are good enough."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._factorise import eigh_descending, leading_eigenpairs
from jsvd._linalg import take
from jsvd._pytree import pytree, static
from jsvd._staging import staged
from jsvd._tolerances import tolerances

#: Rounding in an eigensolver leaves residuals of this many eps times its largest eigenvalue.
_EIGENSOLVER_NOISE = 8
#: A product with `X` rounds by about eps s1, of which this share lies along any one left vector.
_PRODUCT_NOISE = 0.12
#: The share of `tol` that such rounding may take in a solution that will be differentiated.
_SHARP_NOISE = 0.1
#: Values further apart than this separate within a few turns, however loose `tol` is.
_WIDEST_CLUSTER = 3e-3
#: Going this far past `tol` takes about as long as a round that looks for more copies of a value.
_MOST_OVERSHOOT = 16


class Ritz(NamedTuple):
    """Approximate eigenpairs of `X^H X`: the locked ones first, then the rest in descending order.

    A locked pair has converged, and later rounds search only its orthogonal complement.
    """

    numbers: Array  # (p, 3), the three properties below: XLA compiles a kernel for each array
    vectors: Array  # (p, n), as rows, which XLA multiplies and reorders faster
    locked: Array  # ()

    @classmethod
    def unknown(cls, p: int, n: int, dtype: np.dtype[Any]) -> "Ritz":
        """Return the state before the first round."""
        numbers = np.tile(np.array([0, np.inf, 0], np.finfo(dtype).dtype), (p, 1))
        return cls(jnp.asarray(numbers), jnp.zeros((p, n), dtype), jnp.int32(0))

    @property
    def values(self) -> Array:
        """The squares of the singular values."""
        return self.numbers[:, 0]

    @property
    def error(self) -> Array:
        """The residuals in exact arithmetic."""
        return self.numbers[:, 1]

    @property
    def noise(self) -> Array:
        """The residuals that rounding may add."""
        return self.numbers[:, 2]

    @property
    def active(self) -> Array:
        """Which pairs are not locked."""
        return self.locked <= np.arange(len(self.numbers))

    @property
    def locked_vectors(self) -> Array:
        """The vectors, with zeros in place of the active ones."""
        return jnp.where(self.active[:, None], 0, self.vectors)

    def top(self, values: Array) -> Array:
        """Return the entry of `values` that belongs to the largest active pair."""
        return take(values, self.locked)

    def largest(self, top: Array) -> Array:
        """Return the largest singular value, if `top` is the square of the largest active one."""
        return jnp.sqrt(jnp.maximum(top, jnp.where(self.locked > 0, self.values[0], 0)))

    def reordered(self, order: Array) -> "Ritz":
        """Permute the pairs."""
        return self._replace(numbers=take(self.numbers, order), vectors=take(self.vectors, order))

    def with_active(self, values: Array, error: Array, noise: Array) -> "Ritz":
        """Take the active pairs from a new eigensolve."""
        numbers = jnp.stack([values, error, noise], 1)
        return self._replace(numbers=jnp.where(self.active[:, None], numbers, self.numbers))


def product_noise(top: Array, s1: Array) -> Array:
    """Return the rounding of `X^H X V`, where no active value exceeds `top`.

    Locking does not shrink the error of either product, since `X` keeps its largest value `s1`.
    """
    return _PRODUCT_NOISE * tolerances(s1.dtype).eps * s1 * jnp.sqrt(top)


def eigensolver_noise(top: Array) -> Array:
    """Return the residual that an eigensolver's rounding leaves, beside the eigenvalue `top`."""
    return _EIGENSOLVER_NOISE * tolerances(top.dtype).eps * top


def above(bound: Array, count: int) -> Array:
    """Return shifts that lift vectors above a spectrum within `bound`, with no ties among them."""
    # The least shift is far from underflow, and its rounding far below any value that counts.
    bound = jnp.maximum(bound, tolerances(bound.dtype).eps ** 4)
    return bound * np.linspace(2, 1.5, count, dtype=bound.dtype)


@staged("count")
def rayleigh_ritz(
    T: Array, count: int, locked: Array, filled: Array | None = None
) -> tuple[Array, Array]:
    """Diagonalise the active part of `T = Q^H X^H X Q`.

    Locked vectors stay in place. Given `filled`, later columns are empty and go last, and only the
    lower triangle counts. The result is the first `count` values, and their vectors as rows.
    """
    T, is_locked, is_empty = active_part(T, locked, len(T) if filled is None else filled)
    bound = jnp.max((jnp.abs(T) + jnp.abs(T).T).sum(0))  # a `T` of rounding noise is indefinite
    shifts = above(bound, len(T))
    T = T + np.eye(len(T), dtype=bool) * (shifts * is_locked - shifts * is_empty)
    values, S = leading_eigenpairs(T, count) if filled is None else eigh_descending(T)
    return jnp.maximum(values[:count], 0), in_place(S.T[:count], locked)


def active_part(T: Array, locked: Array, filled: Array | int) -> tuple[Array, Array, Array]:
    """Clear the locked columns and the empty rows of `T`, and tell which those are."""
    index = np.arange(len(T))
    is_locked, is_empty = locked > index, jnp.less_equal(filled, index)
    return jnp.where(is_locked | is_empty[:, None], 0, T), is_locked, is_empty


def in_place(rows: Array, locked: Array) -> Array:
    """Make the eigenvectors in `rows` exact, where they concern the first `locked` coordinates."""
    count, size = rows.shape
    is_locked = locked > np.arange(size)
    return jnp.where(is_locked | is_locked[:count, None], np.eye(count, size, dtype=bool), rows)


class Verdict(NamedTuple):
    """How far a set of Ritz pairs is from the goal."""

    rank: Array  # (p,), each pair's place in descending order
    converged: Array  # (p,)
    shortfall: Array  # (p,), the factor by which the residual must yet fall in this round, or 1
    settled: Array  # more steps in this round would not help
    parting: Array  # a few more would show that no values are copies, and so save another round
    unsure: Array  # even if all have converged, this round may have missed a value
    distinct: Array  # the values sought stand apart, so no larger one can hide among them
    noise_limit: Array  # the rounding in `X^H X` that the k-th pair can bear


@pytree
class Goal:
    """The k leading triplets to residual `tol`; if `sharp`, well enough to differentiate."""

    tol: Array
    #: The norm of a part of the data that products cancel. It counts as the largest value.
    offset: Array
    k: int = static()
    sharp: bool = static()

    @staged("block")
    def judge(self, ritz: Ritz, block: int | None = None) -> Verdict:
        """Compare `ritz` with the goal; `block` is the width of the Krylov block, if any."""
        k, limits = self.k, tolerances(ritz.values.dtype)
        s, active = jnp.sqrt(ritz.values), ritz.active
        index = np.arange(len(s))
        rank = jnp.sum((s > s[:, None]) | ((s == s[:, None]) & (index < index[:, None])), 1)
        kept = rank < k

        places = rank == np.array([0, k - 1, k, k - 1])[:, None]
        top, last, following, last_error = jnp.stack([s, s, s, ritz.error]).sum(1, where=places)
        s1, floor = jnp.maximum(top, self.offset), self._floor(top)
        level = jnp.maximum(s, floor)

        # More copies of a value matter if they would move the k-th by more than `tol` allows.
        matters = s > last * (1 + limits.value * jnp.maximum(1, self.tol / limits.residual)) + floor
        tol, cluster, lasting = self.tol, jnp.zeros_like(active), jnp.zeros_like(active)
        if block is not None:
            tol, cluster, lasting = self._clusters(ritz, s, level, active & kept, block)

        # Every pair aims at the smallest one's target, since a locked pair's residual leaks into
        # those found later. A vector's error is its residual over the gap, hence the sharp target.
        aim = tol * last + floor
        # A pair tied across the cut is held fixed, and need only be good enough to show the tie.
        shows_tie = limits.tie * s1 / 4
        if self.sharp:
            finest = jnp.where(s - following < 2 * shows_tie, shows_tie, limits.eps * s1)
            aim = jnp.minimum(aim, jnp.maximum(3 * tol * (s - following), finest))
        target = jnp.maximum(aim * level - ritz.noise, aim * level / 2)
        small = ritz.error <= target

        resolved = ritz.noise <= self.bearable(s, last, top)

        # The best pair that is not kept stands guard when no kept one can: it must be seen to lie
        # below the k-th value. A larger value that it hid would have a share of about 1/sqrt(n).
        guard = index == ritz.locked + jnp.sum(active & kept)
        relies_on_locked = jnp.any(~active & (rank == k - 1))
        share = jnp.where(relies_on_locked, 0.3 / ritz.vectors.shape[1] ** 0.5, 0.1)
        least = jnp.where(last - s < 2 * shows_tie, aim, floor) if self.sharp else aim
        margin = jnp.maximum(share * (last - s), least)
        unguarded = guard & ~(ritz.error <= margin * level) & (relies_on_locked | self.sharp)

        # Squaring can cost a value its digits when far larger ones share its round. Those dominant
        # values are found first, alone. The bound on the k-th value errs high while it converges.
        highest = jnp.sqrt(last**2 + last_error)
        limit = self.bearable(jnp.maximum(s, highest), highest, top)
        swamped = jnp.any(active & (ritz.noise > limit) & (s**2 + ritz.noise >= last**2))
        large = eigensolver_noise(ritz.values) > self.bearable(highest, highest, top)
        dominant = active & large & swamped

        waiting = jnp.where(
            dominant.any(), dominant & resolved & ~small, (active & kept & ~small) | unguarded
        )
        # More values may follow one that fills a block, or the last place that the round has.
        open_ended = matters & (cluster | (active & (index == index[-1])))
        return Verdict(
            rank=rank,
            converged=kept & small & resolved,
            shortfall=jnp.where(waiting, ritz.error / jnp.where(kept, target, margin * level), 1),
            settled=~waiting.any(),
            parting=jnp.any(cluster & matters) & ~jnp.any((lasting & matters) | dominant),
            unsure=open_ended.any() | dominant.any(),
            distinct=~cluster.any() & ~relies_on_locked,
            noise_limit=self.bearable(last, last, top),
        )

    def bearable(self, s: Array, last: Array, top: Array) -> Array:
        """Return the rounding in `X^H X` that `s` can bear, if the k values span `top` to `last`.

        Rounding moves a value by as much as it adds to the residual, not by the square of that.
        """
        limits, floor = tolerances(s.dtype), self._floor(top)
        share = min(limits.value / limits.residual, _SHARP_NOISE if self.sharp else 1)
        return (self.tol * share * last + floor) * jnp.maximum(s, floor)

    def is_steep(self, ritz: Ritz, values: Array) -> Array:
        """Tell whether the k-th of these new `values` cannot bear an eigensolver's usual noise."""
        top, last = ritz.top(values), jnp.sqrt(values[self.k - 1])
        return eigensolver_noise(top) > self.bearable(last, last, ritz.largest(top))

    @staged()
    def with_product_noise(self, noise: Array, ritz: Ritz, values: Array) -> Array:
        """Raise the `noise` of new `values` to the rounding of the products that gave them."""
        top = ritz.top(values)
        return jnp.maximum(noise, product_noise(top, jnp.maximum(ritz.largest(top), self.offset)))

    @staged()
    def residuals(self, ritz: Ritz) -> Array:
        """Return the residuals of the first k pairs, which descend, as singular triplets."""
        s = jnp.sqrt(ritz.values)
        return (jnp.maximum(ritz.error, ritz.noise) / jnp.maximum(s, self._floor(s[0])))[: self.k]

    def _clusters(
        self, ritz: Ritz, s: Array, level: Array, sought: Array, block: int
    ) -> tuple[Array, Array, Array]:
        """Return the tolerance to aim at, and the `sought` values that may have unseen copies.

        A block of b vectors finds at most b copies of a value, and values within ten residuals act
        as copies. In such a cluster the error of a value is as large as its residual. The third
        result marks the values that a few more turns would still leave in a cluster.
        """
        limits, tol = tolerances(s.dtype), self.tol
        # The residuals so far, and those that a few more turns would leave.
        errors = jnp.stack([ritz.error, tol * level**2 / _MOST_OVERSHOOT])
        reached = jnp.where(sought, (errors + ritz.noise) / level**2, 0).max(1)
        spread = jnp.minimum(tol, _WIDEST_CLUSTER) + 10 * limits.residual
        spread = jnp.minimum(spread, limits.value + 10 * reached)[:, None, None]

        def fills_block(reach: Array) -> Array:
            near = ritz.active & (s <= s[:, None]) & (reach >= s[:, None] * (1 - spread))
            return sought & (near.sum(-1) >= block - min(2, block // 4))

        cluster, lasting = fills_block(s)
        if limits.value < limits.residual:
            # Some copies may still be on their way.
            suspect = fills_block(jnp.where(tol <= limits.residual, s + ritz.error / level, s))[0]
            tol = jnp.where(suspect.any(), tol * (limits.value / limits.residual), tol)
        return tol, cluster, lasting

    def _floor(self, top: Array) -> Array:
        """Return the residual that rounding leaves beside a largest singular value of `top`."""
        rounding = tolerances(top.dtype).rounding * jnp.maximum(top, self.offset)
        return jnp.maximum(rounding, jnp.finfo(top.dtype).tiny ** 0.5)
