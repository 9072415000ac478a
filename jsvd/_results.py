"""The immutable pytrees that the public functions return.

Pickles and checkpoints store these classes by name and their fields by name. Both are part of the
stored format.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jsvd._pytree import is_traced, pytree


@pytree
class SVDInfo:
    """How a decomposition went. It has no derivative.

    Attributes:
        converged: Whether every triplet met `tol`.
        residuals: (k,) An estimate of `|X^H u - s v|` or `|X v - s u|`, whichever is larger, in
            the units of `s`.
        steps: The steps taken, in the unit of `max_steps`.
        gap: An estimate of `1 - s_(k+1) / s_k`. Near zero, the kept subspace is ill-determined.
    """

    converged: Array
    residuals: Array
    steps: Array
    gap: Array


@pytree
class SVDResult:
    """A truncated SVD. It unpacks as `U, s, Vt`.

    Attributes:
        U: (m, k) The left singular vectors, as columns.
        s: (k,) The singular values, descending.
        Vt: (k, n) The conjugated right singular vectors, as rows.
        info: The solver's report.
    """

    U: Array
    s: Array
    Vt: Array
    info: SVDInfo

    def __iter__(self) -> Iterator[Array]:
        return iter((self.U, self.s, self.Vt))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


@pytree
class SVDHistory:
    """What `update` needs to know about earlier rows, beyond the public fields of the state."""

    centered: Array  # (), bool
    column_mean: Array  # (n,), whether or not the state is centred
    spread: Array  # (), the square root of the summed column variances
    # What rounding dropped from `column_mean` and `n_samples`, so that long streams lose nothing.
    mean_error: Array
    count_error: Array
    # Directions past the k-th, which may yet grow into the leading k. Unused rows are zero.
    spare_components: Array
    spare_values: Array
    spare_ratio: Array


@pytree
class SVDState:
    """A fitted projection.

    Attributes:
        components: (k, n) The conjugated right singular vectors, as rows.
        singular_values: (k,) Descending.
        explained_variance: (k,) The variance of each column of `transform(state, X)`. Without
            centring it need not descend.
        explained_variance_ratio: (k,) The same, over the summed column variances of `X`.
        mean: (n,) The row that `transform` subtracts; zeros unless centred.
        n_samples: The number of rows, or their total weight.
        info: The solver's report.
        history: What `update` needs. Its fields are private.
    """

    components: Array
    singular_values: Array
    explained_variance: Array
    explained_variance_ratio: Array
    mean: Array
    n_samples: Array
    info: SVDInfo
    history: SVDHistory

    def replace(self, **changes: Any) -> "SVDState":
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        shown = {
            "singular_values": self.singular_values,
            "explained_variance_ratio": self.explained_variance_ratio,
            "n_samples": self.n_samples,
            "centered": getattr(self.history, "centered", None),
            "converged": getattr(self.info, "converged", None),
        }
        lines = [f"components={_outline(self.components)}"]
        lines += [f"{name}={_summary(value)}" for name, value in shown.items()]
        return "SVDState(\n" + "".join(f"  {line},\n" for line in lines) + ")"


def _outline(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else repr(x)


def _summary(x: Any) -> str:
    if is_traced(x) or not isinstance(x, Array | np.ndarray) or x.ndim > 1:
        return _outline(x)
    return np.array2string(np.asarray(x), precision=4, threshold=6)


for _cls in (SVDInfo, SVDResult, SVDHistory, SVDState):
    # Pickles then name the public location, and survive any move of this file.
    _cls.__module__ = "jsvd"
