"""A Chebyshev polynomial of `A = X^H X`, which spreads out a crowded end of its spectrum.

`T_d(2 A / edge - 1)` has the eigenvectors of `A`. It maps the values up to `edge` into [-1, 1], and
`edge cosh(a / 2d)^2` to the height `cosh(a)`, so gaps near the edge grow by about `d^2`. Lanczos on
it needs `d` times fewer turns, and its basis no longer has to hold a whole cluster.

A residual `r` of `T_d` may lie anywhere in the spectrum, so it bounds that of `A` poorly. One more
multiplication of the vector by `T_d` damps all of it but the part near the top. This smoothing
takes no product, since it only adds `r / height`, after which the vectors are orthonormalised.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._batching import over_lanes
from jsvd._factorise import inverse_cholesky
from jsvd._linalg import abs2, take
from jsvd._solvers.ritz import Ritz, Verdict, eigensolver_noise
from jsvd._staging import staged
from jsvd._sums import adjoint, dot
from jsvd._tolerances import tolerances

#: The `a` of the first discarded value. A higher one wastes products, a lower one damps less.
_LIFT, _MOST_LIFT = 4.0, 9.0
#: The bounds on the ratio of the wanted heights. The highest sets the rounding of them all.
_SPANS = 1.2, 100.0
#: A height outside these bounds shows that the polynomial does not suit the spectrum.
_LOWEST, _HIGHEST = 2.0, 1e7
#: A value that earlier rounds missed would overflow. It is cut off here, and shows as too high.
_CEILING = 1e3 * _HIGHEST
#: A round is slow if its residuals have fallen by less than this logarithm a turn.
_SLOW = 0.25
#: The turns still to go that justify a new start, where products take most of a turn's time.
PATIENCE = 150
#: With more turns than this to go, a polynomial is a last resort, after this many were taken.
_MOST_TO_GO, _LAST_RESORT = 15_000, 500


class Polynomial(NamedTuple):
    """`T_d(2 A / edge - 1)`. Degree 1 stands for `A` itself.

    Lanczos shifts the others by the identity, which makes them semidefinite too.
    """

    degree: Array
    slope: Array  # 4 / edge

    @classmethod
    @staged("cls")
    def lifting(cls, value: Array, degree: Array) -> "Polynomial":
        """Return the polynomial whose edge lies just below `value`."""
        d = degree.astype(value.dtype)
        # Smoothing gains the height, which must keep up with the growth of the gaps.
        squared_lift = jnp.clip(10 + 0.3 * d, _LIFT**2, _MOST_LIFT**2)
        return cls(degree, (4 * d**2 + squared_lift) / (value * d**2))

    @staged()
    def deflations(self, ritz: Ritz) -> Array:
        """Return how often to project the locked vectors out of each product.

        Once leaves eps of them, which the next product multiplies by their value.
        """
        regrows = tolerances(self.slope.dtype).eps * ritz.values[0] * self.slope > 1e-3
        return jnp.where((self.degree > 1) & (ritz.locked > 0), 1 + regrows.astype(jnp.int32), 0)

    def times(
        self, product: Callable[[Array], Array], V: Array, known: Array, needed: Array
    ) -> Array:
        """Return `T_d V`, or `A V - known` for degree 1; or just `V`, unless `needed`."""

        def step(i: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
            # Reinsch's form of the recurrence, in differences, keeps its digits near the edge.
            rise, last = terms
            W, plain = product(last), i + self.degree == 1
            bend = W * self.slope - 4 * last
            higher = jnp.where(i == 0, bend / 2, rise + bend)
            higher = jnp.where(jnp.abs(higher) < _CEILING, higher, _CEILING)
            higher = jnp.where(i < self.degree, higher, 0)
            return higher, jnp.where(plain, W - rise, last + higher)

        return lax.fori_loop(0, over_lanes(self.degree * needed), step, (known, V))[1]

    @staged()
    def unfolded(self, values: Array, error: Array, ritz: Ritz) -> tuple[Array, Array, Array]:
        """Return values, residuals and noise for `A`, from the shifted polynomial's first two."""
        height = jnp.maximum(values - 1, 1)
        root = (height + jnp.sqrt(height**2 - 1)) ** (1 / self.degree.astype(values.dtype))
        rise = (root - 1) ** 2 / root  # above the edge, times the slope
        highest, most_rise = ritz.top(height), ritz.top(rise)
        smooth = error < height
        bound = error * (4 + rise + jnp.where(smooth, most_rise * (height - 1), 0))
        bound = bound / (self.slope * (height - 1) * jnp.where(smooth, height, 1))
        lifted, plain = (height > _LOWEST) & (highest < _HIGHEST), self.degree == 1
        values = jnp.where(plain, values, (4 + rise) / self.slope)
        error = jnp.where(plain, error, jnp.where(lifted, bound, jnp.inf))
        roughness = jnp.where(lifted & ~plain, highest / height, 1)
        return values, error, eigensolver_noise(ritz.top(values)) * roughness

    @staged()
    def smoothed(self, rows: Array, values: Array, coupling: Array, block: Array) -> Array:
        """Smooth the Ritz vectors in `rows`, whose residuals are `block @ coupling`."""
        height = values - 1
        # The factor two covers every vector that `unfolded` took as smooth, despite rounding.
        smooth = (self.degree > 1) & (height > _LOWEST) & (abs2(coupling).sum(0) < 2 * height**2)
        added = coupling / jnp.where(smooth, height, jnp.inf)
        C = inverse_cholesky(np.eye(len(rows), dtype=rows.dtype) + dot(adjoint(added), added))
        return dot(C.T, rows + dot(added.T, block.T))


@staged("k", "patience")
def next_degree(
    degree: Array,
    ritz: Ritz,
    values: Array,
    verdict: Verdict,
    k: int,
    turns: Array,
    patience: float,
    room: Array,
) -> Array:
    """Return the degree to go on with. Another one means a new start, so it must gain much.

    Args:
        degree: The degree so far.
        ritz: The pairs that it has given.
        values: Their values for the shifted polynomial.
        verdict: How good they are.
        k: How many are wanted.
        turns: The turns that they took.
        patience: The turns still to go that justify leaving degree 1.
        room: How many more products the budget allows a polynomial.
    """
    anchor, last = ritz.values[k], take(values, jnp.maximum(ritz.locked, k - 1))
    waiting = jnp.where(verdict.shortfall > 1, ritz.error, 0)
    unconverged = jnp.where(verdict.converged, 0, ritz.values)
    shortfall, worst, top = jnp.stack([verdict.shortfall, waiting, unconverged]).max(1)
    # With restarts, a turn gains some twelve times the relative gap to the discarded values.
    to_go = jnp.log(shortfall) * last / (12 * jnp.abs(last - values[-1]))
    slow = to_go > jnp.where(degree > 1, PATIENCE, patience)
    slow &= worst > anchor * jnp.exp(-_SLOW * turns)
    # Values that are all but tied may pass as tied, until a polynomial pulls them apart.
    slow &= (to_go < _MOST_TO_GO) | (degree > 1) | (turns > _LAST_RESORT)

    span = jnp.clip(verdict.noise_limit / eigensolver_noise(top), *_SPANS)
    best = jnp.sqrt(_LIFT * jnp.log(span) * anchor / (2 * jnp.abs(top - anchor)))
    # A round takes ten turns or more, and should cost no more than a few times the last.
    best = jnp.minimum(best, degree * jnp.minimum(0.4 * turns, jnp.where(degree > 1, 8, 32)))
    best = jnp.minimum(best, room / 20).astype(jnp.int32)
    failed = jnp.isinf(worst) | (room < 0)
    return jnp.where(failed, 1, jnp.where(slow & (best >= 4 * degree), best, degree))
