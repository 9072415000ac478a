"""Column means and variances, accurate however far the data lie from the origin."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsvd._linalg import abs2, divide, norm, safe_sqrt
from jsvd._operators.dense import Dense
from jsvd._operators.matrix import Matrix, Table
from jsvd._operators.operator import Operator, Rows
from jsvd._pytree import pytree
from jsvd._results import SVDHistory, SVDInfo, SVDState
from jsvd._sums import two_sum
from jsvd._tolerances import tolerances


@pytree
class Moments:
    """A count of rows and their mean, each with the part that rounding dropped from it."""

    count: Array
    count_error: Array
    mean: Array
    mean_error: Array

    @classmethod
    def empty(cls, n: int, dtype: np.dtype[Any]) -> "Moments":
        """Return the moments of no rows."""
        zero, row = jnp.zeros((), np.finfo(dtype).dtype), jnp.zeros(n, dtype)
        return cls(zero, zero, row, row)

    @classmethod
    def of(cls, table: Table, rows: Rows, refine: bool) -> "Moments":
        """Measure `table`; `refine` spends a second pass on the digits that centring needs."""
        count = rows.total(table.shape[0], table.dtype)

        def mean_of(table: Table) -> Array:
            return divide(rows.across_devices(table.column_sums(rows.weights)), count, count != 0)

        mean = mean_of(table)
        error = jnp.zeros_like(mean)
        # A weighted sum is a product, which rounds too much for one pass.
        if (refine or rows.weights is not None) and isinstance(table, Dense):
            rough = lax.stop_gradient(mean)
            mean, error = two_sum(rough, mean_of(table.minus(rough)))
        return cls(count, jnp.zeros_like(count), mean, error)

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows together."""
        count, count_error = _add(self.count, other.count, self.count_error + other.count_error)
        share = divide(other.count, count, count != 0)
        error = self.mean_error + share * (other.mean_error - self.mean_error)
        return Moments(
            count, count_error, *_add(self.mean, share * (other.mean - self.mean), error)
        )

    def mean_from(self, other: "Moments") -> Array:
        """Return this mean minus that of `other`."""
        return (self.mean - other.mean) + (self.mean_error - other.mean_error)


def _add(a: Array, b: Array, error: Array) -> tuple[Array, Array]:
    total, dropped = two_sum(a, b)
    return two_sum(total, dropped + error)


def centred(table: Table, moments: Moments, center: bool | Array) -> Matrix:
    """Subtract the mean, if `center`, to more digits than one number holds."""
    if center is False:
        return table
    return table.minus(center * moments.mean).minus(center * moments.mean_error)


def squared_spread(table: Table, op: Operator, mean: Array, center: bool) -> Array:
    """Return the scaled sum of squared distances from `mean`; `op` is `table`, centred or not."""
    if center and isinstance(op.matrix, Dense):
        table, mean = op.matrix, jnp.zeros_like(mean)
    return op.rows.across_devices(table.squared_distance(mean, op.rows.weights, op.scale))


def column_squares(Z: Array, rows: Rows) -> Array:
    """Return the weighted sum of squares of each column."""
    return rows.across_devices((rows.weigh(Z) * Z.conj()).real.sum(0))


class Variances(NamedTuple):
    """Sums of squared deviations from the mean, of the data times `scale`."""

    along: Array  # along each component
    total: Array
    scale: Array
    rounding: Array  # from `mean_rounding`


def mean_rounding(mean: Array, dense: bool, center: bool | Array) -> Array:
    """Return the deviation from `mean` that its own rounding can give to constant data."""
    limits = tolerances(mean.dtype)
    # Centring a dense matrix takes in the mean's error. A sparse one's mean is never refined.
    share = limits.rounding * (1 - center) if dense else limits.zero
    return lax.stop_gradient(mean) * share


def spare_count(k: int) -> int:
    """Return how many directions past the k-th a state has room for."""
    return 8 + k // 4


@jax.jit(static_argnums=0)
def build_state(
    k: int,
    components: Array,
    s: Array,
    info: SVDInfo,
    moments: Moments,
    variances: Variances,
    centered: bool | Array,
) -> SVDState:
    """Assemble a state. Components past the k-th become its spare ones."""
    count, scale = moments.count, variances.scale
    along, total = (divide(x, count, count != 0) for x in (variances.along, variances.total))
    varies = ~(total <= abs2(variances.rounding * scale).sum())
    along, total = along * varies, total * varies
    ratio = divide(along, jnp.maximum(total, lax.stop_gradient(along.sum())), varies)
    poison = 1 + 0 * lax.stop_gradient(s[0])
    history = SVDHistory(
        centered=jnp.asarray(centered),
        column_mean=moments.mean,
        spread=safe_sqrt(total) / scale,
        mean_error=moments.mean_error,
        count_error=moments.count_error,
        spare_components=spares(components, k),
        spare_values=spares(s, k),
        spare_ratio=spares(ratio, k),
    )
    return SVDState(
        components=components[:k],
        singular_values=s[:k],
        # The barrier keeps XLA from squaring the scale, which may overflow.
        explained_variance=lax.optimization_barrier(along[:k] / scale) / scale,
        explained_variance_ratio=ratio[:k],
        mean=jnp.where(centered, moments.mean, 0) * poison,
        n_samples=count,
        info=info,
        history=history,
    )


def spares(x: Array, k: int) -> Array:
    """Return the rows of `x` past the k-th, cut or padded to the room that a state has."""
    x = x[k : k + spare_count(k)]
    return jnp.pad(x, [(0, spare_count(k) - len(x))] + [(0, 0)] * (x.ndim - 1))


def with_spares(state: SVDState) -> tuple[Array, Array, Array]:
    """Return the components, singular values and variance ratios, with the spare ones appended."""
    history = state.history
    return (
        jnp.concatenate([state.components, history.spare_components]),
        jnp.concatenate([state.singular_values, history.spare_values]),
        jnp.concatenate([state.explained_variance_ratio, history.spare_ratio]),
    )


def whitening_deviations(state: SVDState) -> Array:
    """Return `s / sqrt(n_samples)`, or 0 where `s` is no more than rounding."""
    limits, count = tolerances(state.singular_values.dtype), state.n_samples
    deviations = divide(state.singular_values, safe_sqrt(count), count != 0)
    stored = limits.storage * norm(state.components * state.mean, 1)
    return deviations * ~(deviations <= limits.zero * deviations[0] + lax.stop_gradient(stored))
