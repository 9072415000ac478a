"""A scikit-learn estimator."""

from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from jsvd._extras import needs_extra
from jsvd._fit import fit_transform

with needs_extra("sklearn"):
    from sklearn import decomposition
    from sklearn.utils import check_random_state, check_scalar
    from sklearn.utils.validation import validate_data

__all__ = ["TruncatedSVD"]

_LOWER_BOUNDS = {
    "n_components": (Integral, 1),
    "n_iter": (Integral, 0),
    "n_oversamples": (Integral, 1),
    "tol": (Real, 0),
}
_CHOICES = {
    "algorithm": ("arpack", "randomized"),
    "power_iteration_normalizer": ("auto", "QR", "LU", "none"),
}


class TruncatedSVD(decomposition.TruncatedSVD):  # type: ignore[misc]
    """scikit-learn's `TruncatedSVD`, fitted by jsvd.

    The arguments, methods and fitted attributes are scikit-learn's. `algorithm`, `n_iter`,
    `n_oversamples`, `power_iteration_normalizer` and `tol` are checked and have no effect: every
    fit meets jsvd's accuracy contract. `random_state=None` gives repeatable results.

    float32 input computes in float32 and everything else in float64, whatever JAX's settings are.
    Only fitting uses JAX, so `transform` never compiles.

    Examples:
        >>> from jsvd.sklearn import TruncatedSVD
        >>> TruncatedSVD(2).fit(np.diag([3.0, 2.0, 1.0])).singular_values_.round(6)
        array([3., 2.])
    """

    def fit_transform(self, X: Any, y: object = None) -> np.ndarray:
        """Fit to the dense or sparse `X`, and return its projection. `y` is ignored."""
        self._check_arguments()
        X = validate_data(
            self,
            X,
            accept_sparse=["csr", "csc", "coo"],
            dtype=[np.float64, np.float32],
            ensure_min_features=2,
            ensure_all_finite=False,  # the solver's first product checks this
        )
        if self.n_components > X.shape[1]:
            raise ValueError(
                f"n_components({self.n_components}) must be <= n_features({X.shape[1]})."
            )
        seed = 0
        if self.random_state is not None:
            seed = check_random_state(self.random_state).randint(2**31 - 1)
        with jax.enable_x64(X.dtype == np.float64):
            # Like scikit-learn, give fewer components than asked if there are fewer samples.
            k = min(self.n_components, X.shape[0])
            state, Z = fit_transform(X, k, key=jax.random.key(seed))
        # In this order, a sparse product reads the components without copying them.
        self.components_ = np.array(state.components, order="F")
        self.singular_values_ = np.array(state.singular_values)
        self.explained_variance_ = np.array(state.explained_variance)
        self.explained_variance_ratio_ = np.array(state.explained_variance_ratio)
        return np.array(Z)

    def _check_arguments(self) -> None:
        for name, (kind, least) in _LOWER_BOUNDS.items():
            value = getattr(self, name)
            if not isinstance(value, kind):  # scikit-learn's own error is a ValueError
                raise ValueError(f"{name} must be {kind.__name__.lower()}, got {value!r}.")
            check_scalar(value, name, kind, min_val=least)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}.")
