"""What every method returns."""

from typing import NamedTuple

from jax import Array


class Solution(NamedTuple):
    """Singular values and right vectors in descending order: k converged ones, then spare ones.

    The spare ones are rough unless there are n in all. They estimate the gap and precondition the
    derivative.
    """

    s: Array  # (p,)
    V: Array  # (n, p)
    residuals: Array  # (k,)
    steps: Array
    converged: Array
    U: Array | None = None  # (m, k), from a method that has them anyway
    excess: Array | None = None  # (p,), the true squares minus the rounded `s**2`, once refined
