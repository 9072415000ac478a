"""Truncated SVD for JAX: accurate by default, exactly differentiable, and fast."""

import importlib
from types import ModuleType

from jsvd._blocks import fit_blocks
from jsvd._fit import fit, fit_transform, truncate
from jsvd._operators.convert import sparse
from jsvd._operators.free import LinearOperator, operator
from jsvd._operators.prepared import SparseMatrix
from jsvd._options import Options
from jsvd._results import SVDHistory, SVDInfo, SVDResult, SVDState
from jsvd._spectral import low_rank, spectral_map
from jsvd._stream import empty_state, update
from jsvd._svd import svd, svdvals
from jsvd._transform import inverse_transform, transform

__version__ = "0.1.0"

__all__ = [
    "LinearOperator",
    "Options",
    "SVDHistory",
    "SVDInfo",
    "SVDResult",
    "SVDState",
    "SparseMatrix",
    "empty_state",
    "fit",
    "fit_blocks",
    "fit_transform",
    "inverse_transform",
    "low_rank",
    "operator",
    "sparse",
    "spectral_map",
    "svd",
    "svdvals",
    "transform",
    "truncate",
    "update",
]


def __getattr__(name: str) -> ModuleType:
    # The adapters import Flax or scikit-learn, so they load on first use.
    if name in ("linen", "nnx", "sklearn"):
        return importlib.import_module(f"jsvd.{name}")
    raise AttributeError(f"module 'jsvd' has no attribute {name!r}")
