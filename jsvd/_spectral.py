"""`low_rank` and `spectral_map`: matrices rebuilt from the leading triplets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from jsvd._derivative.core import Sampled, diagonalise, map_core, sample
from jsvd._derivative.subspaces import subspaces
from jsvd._failure import raise_on_failure
from jsvd._mesh import on_mesh
from jsvd._operators.convert import as_input, as_matrix, require_entries
from jsvd._operators.dense import result_type
from jsvd._operators.matrix import Matrix
from jsvd._operators.operator import Operator, Rows
from jsvd._options import Options, Settings
from jsvd._results import SVDInfo
from jsvd._sums import adjoint, dot
from jsvd._svd import checked_problem, report
from jsvd._threads import decompose


def low_rank(X: Any, k: int, **options: Unpack[Options]) -> Array:
    """Return the best rank-k approximation `U diag(s) Vt`, as a dense (m, n) array.

    Its derivative is exact even where kept singular values are tied, unlike that of the product
    of the factors. The arguments are those of [`svd`][jsvd.svd], without matrix-free operators.

    Examples:
        >>> X = jnp.diag(jnp.array([3.0, 3.0, 1.0]))
        >>> float(jax.grad(lambda X: jsvd.low_rank(X, 2)[0, 1])(X)[0, 1].round())
        1.0
    """
    require_entries(X := as_input(X))
    rows, settings = checked_problem(X, k, options)
    matrix = as_matrix(X)
    run = functools.partial(_low_rank, dtype=result_type(X.dtype))
    Y, s, info = decompose(run, lambda: (P(*matrix.spec), P(), P()), matrix, rows, settings)
    raise_on_failure(s, info)
    return Y


def spectral_map(f: Callable[[Array], Array], X: Any, k: int, **options: Unpack[Options]) -> Array:
    """Return `U diag(f(s)) Vt`, as a dense (m, n) array.

    Its derivative is exact even where kept singular values are tied.

    Args:
        f: A real JAX function that acts on each singular value alone. It may close over trained
            parameters, which get their gradients.
        X: An (m, n) matrix, dense or sparse.
        k: A static integer from 1 to `min(m, n)`.
        **options: See [`Options`][jsvd.Options].

    Examples:
        >>> X = jnp.diag(jnp.array([3.0, 2.0, 1.0]))
        >>> def shrunk(threshold):
        ...     return jsvd.spectral_map(lambda s: jax.nn.relu(s - threshold), X, 2)
        >>> float(jax.grad(lambda threshold: shrunk(threshold).trace())(0.5).round())
        -2.0
    """
    if not callable(f):
        raise TypeError(f"f must be a function, got {type(f).__name__}: spectral_map(f, X, k).")
    require_entries(X := as_input(X))
    rows, settings = checked_problem(X, k, options)
    matrix = as_matrix(X)

    def layout() -> tuple[P, ...]:
        along, across = matrix.spec
        return P(along, None), P(), P(across, None)

    # `f` runs between two compiled parts, so that a new closure compiles nothing.
    U, core, V = decompose(_factors, layout, matrix, rows, settings)
    raise_on_failure(core.s, core.info)
    run = functools.partial(_product, dtype=result_type(X.dtype))
    return on_mesh(run, lambda: P(*matrix.spec), U, core, core.sample(f), V)


class Core(NamedTuple):
    """The k x k matrix `U^H X V`, times `scale`, ready to have a function applied to it."""

    M: Array
    tie: Array
    scale: Array
    s: Array  # unscaled
    info: SVDInfo

    def sample(self, f: Callable[[Array], Array]) -> Sampled:
        """Evaluate `f` at the singular values."""

        def checked(s: Array) -> Array:
            values = jnp.asarray(f(s))
            if values.shape not in ((), s.shape) or jnp.iscomplexobj(values):
                raise ValueError(
                    f"f must give one real number for each singular value, shape {s.shape}, but "
                    f"returned {values.dtype}{list(values.shape)}."
                )
            return jnp.broadcast_to(values, s.shape).astype(s.dtype)

        return sample(checked, self.s, self.tie / self.scale)

    def mapped(self, f: Sampled) -> Array:
        """Return the core with `f(s)` in place of its singular values."""
        result: Array = map_core(self.M, self.tie, f, 1 / self.scale)
        return result


def factors(op: Operator, settings: Settings) -> tuple[Array, Core, Array]:
    """Return bases of the leading subspaces and the core between them, all exact at ties."""
    found = subspaces(op, settings)
    U, M, V = (found.V, adjoint(found.M), found.U) if op.flipped else found[:3]
    s = diagonalise(M, found.tie)[1] / op.scale
    return U, Core(M, found.tie, op.scale, s, report(found.solution, op.scale)), V


@jax.jit
def _factors(matrix: Matrix, rows: Rows, settings: Settings) -> tuple[Array, Core, Array]:
    return factors(Operator.of(matrix, rows), settings)


@functools.partial(jax.jit, static_argnames="dtype")
def _product(U: Array, core: Core, f: Sampled, V: Array, dtype: np.dtype[Any]) -> Array:
    return dot(dot(U, core.mapped(f)), adjoint(V)).astype(dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _low_rank(
    matrix: Matrix, rows: Rows, settings: Settings, dtype: np.dtype[Any]
) -> tuple[Array, Array, SVDInfo]:
    op = Operator.of(matrix, rows)
    found = subspaces(op, settings)
    # X V V^H needs no left vectors, and no division by a singular value in its derivative.
    left, right = found.Z / op.scale, found.V
    Y = dot(right, adjoint(left)) if op.flipped else dot(left, adjoint(right))
    return Y.astype(dtype), jnp.diagonal(found.M).real / op.scale, report(found.solution, op.scale)
