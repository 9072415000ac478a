"""`svd` and `svdvals`."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jsvd._derivative.core import diagonalise, rotate
from jsvd._derivative.subspaces import subspaces
from jsvd._failure import raise_on_failure
from jsvd._linalg import divide
from jsvd._operators.columns import Columns, without_empty_columns
from jsvd._operators.convert import as_input, as_matrix, check_shape
from jsvd._operators.matrix import Matrix
from jsvd._operators.operator import Operator, Rows
from jsvd._options import Options, Settings, settings_for
from jsvd._results import SVDInfo, SVDResult
from jsvd._solvers.solution import Solution
from jsvd._staging import staged
from jsvd._sums import adjoint
from jsvd._threads import decompose

#: Entries within this relative distance of a vector's largest compete to set its sign.
_SIGN_TIE = 1e-4


def svd(X: Any, k: int, **options: Unpack[Options]) -> SVDResult:
    """Compute the k leading singular triplets: `X @ Vt.conj().T == U * s`.

    The largest entry in each row of `Vt` is real and positive. All three factors are
    differentiable; to differentiate their product, use [`low_rank`][jsvd.low_rank].

    Args:
        X: An (m, n) matrix: dense, sparse, or an [`operator`][jsvd.operator].
        k: A static integer from 1 to `min(m, n)`.
        **options: See [`Options`][jsvd.Options].

    Returns:
        `U` (m, k), `s` (k,) and `Vt` (k, n), in a result that also has `info`.

    Raises:
        ValueError: If `X` is not finite or the solver fails. Under a JAX transformation the
            results are NaN instead.

    Examples:
        >>> U, s, Vt = jsvd.svd(jnp.array([[3.0, 0.0], [0.0, -4.0], [0.0, 0.0]]), 1)
        >>> U.shape, s.round(), Vt.shape
        ((3, 1), Array([4.], dtype=float32), (1, 2))
    """
    matrix, rows, settings, columns = _compact_problem(X, k, options)

    def layout() -> Any:
        along, across = matrix.spec
        return SVDResult(P(along, None), P(), P(None, across), P())  # type: ignore[arg-type]

    result = decompose(_svd, layout, matrix, rows, settings)
    raise_on_failure(result.s, result.info)
    return SVDResult(result.U, result.s, columns.restore(result.Vt), result.info)


def svdvals(X: Any, k: int, **options: Unpack[Options]) -> Array:
    """Compute the k largest singular values, in descending order.

    Their gradient needs no linear solve. The arguments are those of [`svd`][jsvd.svd].

    Examples:
        >>> jsvd.svdvals(jnp.diag(jnp.array([1.0, 5.0, 3.0])), 2).round()
        Array([5., 3.], dtype=float32)
    """
    s, info = decompose(_svdvals, P, *_compact_problem(X, k, options)[:3])
    raise_on_failure(s, info)
    return s


def checked_problem(X: Any, k: int, options: Options) -> tuple[Rows, Settings]:
    """Check the arguments of an unweighted decomposition."""
    check_shape(X.shape)
    return Rows(None, options.get("axis_name")), settings_for(X.shape, k, options)


def _compact_problem(X: Any, k: int, options: Options) -> tuple[Matrix, Rows, Settings, Columns]:
    rows, settings = checked_problem(X := as_input(X), k, options)
    X, settings, columns = without_empty_columns(X, settings)
    return as_matrix(X), rows, settings, columns


def triplets(op: Operator, settings: Settings) -> SVDResult:
    """Return the differentiable, signed singular triplets of the matrix behind `op`."""
    found = subspaces(op, settings)
    A, s, B = diagonalise(found.M, found.tie)
    U, V = rotate(found.U, A), rotate(found.V, B)
    if op.flipped:
        U, V = V, U
    phase = phases(V)
    return SVDResult(U * phase, s / op.scale, adjoint(V * phase), report(found.solution, op.scale))


@staged()
def phases(V: Array) -> Array:
    """Return the unit factors that make the leading entry of each column real and positive."""
    size, index = jnp.abs(lax.stop_gradient(V)), jnp.arange(len(V), dtype=jnp.uint32)[:, None]
    # Reductions in place of a look-up, which would gather a sharded V. The tag holds the sign.
    leads, tag = size >= (1 - _SIGN_TIE) * size.max(0), 2 * index + (V.real < 0)
    first = jnp.min(jnp.where(leads, tag, np.uint32(2 * len(V))), 0)
    if not jnp.iscomplexobj(V):
        return 1 - 2 * (first & 1).astype(V.dtype)
    pivot = jnp.sum(V * (tag == first), 0)
    return pivot.conj() / jnp.abs(pivot)


@staged()
def report(solution: Solution, scale: Array) -> SVDInfo:
    """Summarise a solution in the units of the unscaled matrix."""
    residuals = lax.stop_gradient(solution.residuals) / scale
    gap = gap_after(solution.s, len(residuals))
    return SVDInfo(solution.converged, residuals, solution.steps, gap)


def gap_after(s: Array, k: int) -> Array:
    """Return `1 - s_(k+1) / s_k`, where values past the end of `s` are zero."""
    last, following = jnp.pad(lax.stop_gradient(s), (0, 1))[k - 1 : k + 1]
    return divide(last - following, last, last > 0)


@jax.jit
def _svd(matrix: Matrix, rows: Rows, settings: Settings) -> SVDResult:
    return triplets(Operator.of(matrix, rows), settings)


@jax.jit
def _svdvals(matrix: Matrix, rows: Rows, settings: Settings) -> tuple[Array, SVDInfo]:
    result = triplets(Operator.of(matrix, rows), settings)
    return result.s, result.info
