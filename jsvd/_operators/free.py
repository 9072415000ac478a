"""`jsvd.operator`: a matrix known only through its products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jsvd._operators.dense import computing_type, dense_cost
from jsvd._operators.matrix import Matrix
from jsvd._options import is_integer
from jsvd._pytree import pytree, static


@pytree
class LinearOperator(Matrix):
    """A matrix-free operator made by [`operator`][jsvd.operator].

    It is a pytree whose leaves are the arrays that its function closes over.
    """

    _arrays: list[Array]
    _program: Any = static()
    _shape: tuple[int, int] = static()
    _dtype: np.dtype[Any] = static()

    @property
    def shape(self) -> tuple[int, int]:
        """The row and column counts."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the vectors that it maps."""
        return self._dtype

    def matmat(self, V: Array) -> Array:
        return jax.vmap(self._matvec, 1, 1)(V)

    def rmatmat(self, U: Array) -> Array:
        # Unlike `linear_transpose`, this passes through `custom_jvp` rules, loops and constants.
        _, transposed = jax.vjp(self.matmat, jnp.zeros((self.shape[1], U.shape[1]), self.dtype))
        result: Array = transposed(U.conj())[0].conj()
        return result

    def cost(self, width: int) -> float:
        # The true cost is unknown; take that of reading the arrays and the vectors once.
        return dense_cost(1, sum(self.shape) + sum(np.size(x) for x in self._arrays), width)

    def _matvec(self, v: Array) -> Array:
        result: Array = jax.core.eval_jaxpr(self._program, self._arrays, v)[0]
        return result

    def __repr__(self) -> str:
        return f"LinearOperator(shape={self.shape}, dtype={self.dtype})"


def operator(
    matvec: Callable[[Array], Array], shape: tuple[int, int], dtype: DTypeLike = jnp.float32
) -> LinearOperator:
    """Wrap a linear function as a matrix for `svd` and `svdvals`.

    The adjoint comes from transposing `matvec`, and gradients reach the arrays that it closes
    over. Each new operator compiles anew, so reuse it or build it inside `jax.jit`.

    Args:
        matvec: A linear JAX function from a vector of length n to one of length m.
        shape: `(m, n)`.
        dtype: The type of both vectors.

    Examples:
        >>> A = jsvd.operator(jnp.cumsum, (100, 100))
        >>> print(f"{jsvd.svdvals(A, 1)[0]:.1f}")
        64.0
    """
    if not callable(matvec):
        raise TypeError(f"matvec must be a function of one vector, got {type(matvec).__name__}.")
    if np.shape(shape) != (2,) or not all(is_integer(size) and size > 0 for size in shape):
        raise ValueError(f"shape must be two positive integers (m, n), got {shape!r}.")
    (m, n), dtype = map(int, shape), computing_type(dtype, "The operator")
    traced, out = jax.make_jaxpr(lambda v: matvec(v), return_shape=True)(np.zeros(n, dtype))
    if getattr(out, "shape", None) != (m,) or out.dtype != dtype:
        raise ValueError(
            f"matvec must map {dtype}[{n}] to {dtype}[{m}], but it returned {out}. "
            "Correct shape, dtype or matvec."
        )
    return LinearOperator(list(traced.consts), traced.jaxpr, (m, n), dtype)
