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
    steps: Array  # zero if the input is not finite
    converged: Array
    excess: Array  # (p,), the true squares minus the rounded `s**2`, or zeros if not measured

    def trimmed(self, count: int) -> "Solution":
        """Keep at most `count` values and vectors."""
        return self._replace(s=self.s[:count], V=self.V[:, :count], excess=self.excess[:count])
