"""`fit_blocks`: `fit` for data larger than memory.

It runs the ordinary solver with compilation switched off, so that its loops are Python loops and
each product can be a pass over the source. The work on each tile is compiled as usual.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._failure import raise_on_failure
from jsvd._linalg import norm
from jsvd._operators.operator import Operator, Rows, magnitude
from jsvd._operators.source import Source, Tile
from jsvd._options import Options, check_flag, checked_rank, settings_for
from jsvd._pytree import pytree, static
from jsvd._random import seed_of
from jsvd._results import SVDState
from jsvd._solvers import choose, fail_loudly, goal_of
from jsvd._solvers.rounds import in_rounds
from jsvd._statistics import (
    Moments,
    Variances,
    build_state,
    centred,
    column_squares,
    mean_rounding,
    squared_spread,
)
from jsvd._sums import add_compensated, adjoint, long_dot
from jsvd._svd import phases, report
from jsvd._tolerances import unit_scale

_T = TypeVar("_T")


def fit_blocks(
    source: Any, k: int, *, center: bool = False, **options: Unpack[Options]
) -> SVDState:
    """Fit data that do not fit in memory, in a few passes, as accurately as [`fit`][jsvd.fit].

    Memory does not depend on the number of rows. A terminal shows a progress bar. This function
    reads from the host, so it cannot be traced or differentiated.

    Args:
        source: A 2-D array that is read by slices, such as a `numpy.memmap`; or a function that
            returns a fresh iterator over the same dense or sparse row blocks on every call.
            Blocks may have any number of rows.
        k: The number of components.
        center: Subtract the column means first, which gives PCA.
        **options: See [`Options`][jsvd.Options]. `init` has no effect; `axis_name` is refused.

    Raises:
        ValueError: If a block has the wrong width or is not finite, or the source changes.

    Examples:
        >>> def blocks():
        ...     for size in 3, 1, 5:
        ...         yield np.ones((size, 4))
        >>> jsvd.fit_blocks(blocks, 1).singular_values.round()
        Array([6.], dtype=float32)
    """
    check_flag("center", center)
    checked_rank(k, 2**31 - 1, "the largest index")
    if options.get("axis_name") is not None:
        raise TypeError("fit_blocks runs on one device, and takes no axis_name.")
    source = Source(source)
    tiles = source.tiles()
    first = next(tiles)
    settings_for((2**31 - 1, source.width), k, options)  # now, and not after a whole pass
    zero = jnp.zeros((), np.finfo(source.dtype).dtype)
    frame, size = _Frame(Moments.empty(source.width, source.dtype), zero, center), zero
    for tile in itertools.chain([first], tiles):
        frame, size = _survey(tile, frame, size.block_until_ready())

    op, scale = _Streamed(source, frame), frame.scale
    settings = settings_for(op.shape, k, options)
    plan = choose.choose_for_passes(source.width, k, dense=op.has_entries)
    goal = goal_of(op, scale, settings, sharp=False)
    with jax.disable_jit():
        solution = in_rounds(op, goal, plan, seed_of(settings.key), settings.max_steps, None)
    solution = fail_loudly(solution, scale, settings)
    s, info = solution.s[:k] / scale, report(solution, scale)
    raise_on_failure(s, info)

    V = solution.V[:, :k] * phases(solution.V[:, :k])
    rounding = mean_rounding(frame.moments.mean, not source.has_sparse, center)
    along, total = op.add_up(_variances, V)
    variances = Variances(along, total, scale, rounding)
    return build_state(k, adjoint(V), s, info, frame.moments, variances, center)


@pytree
class _Frame:
    """What all tiles share: the moments of the whole source, and its scale."""

    moments: Moments
    scale: Array
    center: bool = static()

    def operator(self, tile: Tile) -> Operator:
        matrix = centred(tile.table, self.moments, self.center)
        return Operator(matrix, Rows(tile.mask), self.scale, flipped=False)


@dataclasses.dataclass(frozen=True)
class _Streamed:
    """The normal operator of a source: each product is one pass."""

    source: Source
    frame: _Frame

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.rows, self.source.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    @property
    def has_entries(self) -> bool:
        return not self.source.has_sparse

    def gram(self, V: Array) -> Array:
        return self.add_up(_apply, Operator.gram, V)

    def projected(self, V: Array) -> Array:
        return self.add_up(_apply, Operator.projected, V)

    def gram_matrix(self, basis: Array) -> Array:
        return self.add_up(_apply, Operator.gram_matrix, basis)

    def offset(self) -> Array:
        moments, implicit = self.frame.moments, self.frame.center and self.source.has_sparse
        return implicit * norm(moments.mean) * self.frame.scale * jnp.sqrt(moments.count)

    def add_up(self, f: Callable[..., _T], *args: Any) -> _T:
        """Add up `f(tile, frame, *args)` over the tiles."""
        with jax.disable_jit(False):
            sums = None
            for tile in self.source.tiles():
                # Waiting here, and no sooner, reads one tile while the last is multiplied.
                jax.block_until_ready(sums)
                term = f(tile, self.frame, *args)
                sums = _add(sums or jax.tree.map(jnp.zeros_like, (term, term)), term)
        assert sums is not None
        return sums[0]


@jax.jit
def _survey(tile: Tile, frame: _Frame, size: Array) -> tuple[_Frame, Array]:
    rows = Rows(tile.mask)
    moments = frame.moments.merged(Moments.of(tile.table, rows, refine=frame.center))
    size = jnp.maximum(size, magnitude(centred(tile.table, moments, frame.center), rows))
    return _Frame(moments, unit_scale(size), frame.center), size


@functools.partial(jax.jit, static_argnums=2)
def _apply(tile: Tile, frame: _Frame, f: Callable[[Operator, Array], Array], V: Array) -> Array:
    return f(frame.operator(tile), V)


@jax.jit
def _variances(tile: Tile, frame: _Frame, V: Array) -> tuple[Array, Array]:
    op, mean = frame.operator(tile), frame.moments.mean
    Z = op.matmat(V) - long_dot(mean[:, None] * (not frame.center), V * op.scale, 0)
    return column_squares(Z, op.rows), squared_spread(tile.table, op, mean, frame.center)


_add = jax.jit(add_compensated)
