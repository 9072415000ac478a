"""Each library's way to a truncated SVD. A call computes the vectors, and returns the values."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.utils.extmath import randomized_svd

import jsvd
from benchmarks.measure import Call, on_gpu

warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")  # torch calls them beta

#: Settings of rising cost and accuracy, each with its label.
Ladder = list[tuple[str, Call]]

_ITERATIONS = 0, 1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 45, 64, 90, 128
_TOLERANCES = 0.3, 0.1, 0.05, 0.03, 0.02, 0.01, 3e-3, 1e-3, 1e-4


def gram_eigh(X: Any, k: int) -> np.ndarray:
    X = X if X.shape[0] >= X.shape[1] else X.T
    G = X.T @ X
    G = G.toarray() if scipy.sparse.issparse(G) else G
    values, V = scipy.linalg.eigh(G, subset_by_index=(len(G) - k, len(G) - 1), check_finite=False)
    X @ V
    return np.sqrt(values)


def torch_gram_eigh(X: torch.Tensor, k: int) -> torch.Tensor:
    X = X if X.shape[-2] >= X.shape[-1] else X.mT
    values, V = torch.linalg.eigh(X.mT @ X)
    X @ V[..., -k:]
    return values[..., -k:].sqrt()


def svds(X: Any, k: int, solver: str, tol: float = 0) -> np.ndarray:
    return scipy.sparse.linalg.svds(X, k, tol=tol, solver=solver, rng=0, maxiter=30 * k + 300)[1]


def lowrank(X: torch.Tensor, k: int, extra: int, iterations: int) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(0)
    U, s, V = torch.svd_lowrank(X, min(k + extra, *X.shape[-2:]), iterations)
    return U[..., :k], s[..., :k], V[..., :k]


@jax.jit(static_argnums=1)
def full_svd(X: jax.Array, k: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    U, s, Vt = jnp.linalg.svd(X, full_matrices=False)
    return U[..., :k], s[..., :k], Vt[..., :k, :]


def at_defaults(X: Any, k: int) -> dict[str, Call]:
    """Return each feasible library's call with its default settings, from NumPy or SciPy input."""
    calls: dict[str, Call] = {
        "jsvd": lambda: jsvd.fit_transform(X, k)[0].singular_values,
        "scikit-learn": lambda: TruncatedSVD(k, random_state=0).fit(X).singular_values_,
        "ARPACK": lambda: svds(X, k, "arpack"),
        "PROPACK": lambda: svds(X, k, "propack"),
        "torch.svd_lowrank": lambda: lowrank(tensor(X), k, 0, 2)[1],
    }
    if min(X.shape) <= 4000:
        calls["Gram + eigh"] = lambda: gram_eigh(X, k)
    if isinstance(X, np.ndarray) and X.size * min(X.shape) <= 5e10:
        calls["jnp.linalg.svd"] = lambda: full_svd(X, k)[1]
    return calls


def tensor(X: Any) -> torch.Tensor:
    """Bring `X` to PyTorch, on the device that JAX uses."""
    device = "cuda" if on_gpu() else "cpu"
    if isinstance(X, np.ndarray):
        return torch.from_numpy(X).to(device)
    return torch.sparse_csr_tensor(X.indptr, X.indices, X.data, X.shape, device=device)


def ladders(X: Any, k: int) -> Iterator[tuple[str, Ladder]]:
    """Yield the settings of each library, likely winners first. Dense input is converted before."""
    dense = isinstance(X, np.ndarray)
    A, T = (jnp.asarray(X), tensor(X)) if dense else (X, None)
    on_host = X.ndim == 2 and not on_gpu()

    def as_tensor() -> torch.Tensor:
        return tensor(X) if T is None else T

    if X.ndim == 2:
        yield "jsvd", by_tolerance(lambda tol: jsvd.svd(A, k, tol=tol).s)
    else:
        batched = jax.jit(jax.vmap(lambda X, tol: jsvd.svd(X, k, tol=tol), (0, None)))
        yield "jsvd", by_tolerance(lambda tol: batched(A, tol).s)
    if min(X.shape[-2:]) <= 4000:
        if T is None or on_host:
            yield "Gram + eigh", [("", lambda: gram_eigh(X, k))]
        else:
            yield "Gram + eigh", [("", lambda: torch_gram_eigh(T, k))]
    if on_host:
        for solver in "propack", "arpack":
            yield solver.upper(), by_tolerance(functools.partial(svds, X, k, solver))
    for extra in 10, k + 16, 3 * k + 32:
        if dense or not on_host:
            run = lambda p, q: lowrank(as_tensor(), k, p, q)[1]  # noqa: E731
            yield "torch.svd_lowrank", by_iterations(extra, run)
        if on_host:
            yield "scikit-learn", by_iterations(extra, functools.partial(_randomized, X, k))
    if T is not None and X.ndim == 3:
        yield "jnp.linalg.svd", [("", lambda: full_svd(A, k)[1])]
        yield "torch.linalg.svd", [("", lambda: torch.linalg.svd(T, False)[1][..., :k])]


def _randomized(X: Any, k: int, extra: int, iterations: int) -> np.ndarray:
    return randomized_svd(X, k, n_oversamples=extra, n_iter=iterations, random_state=0)[1]


def by_tolerance(run: Callable[[float], Any]) -> Ladder:
    return ladder("tol {}", _TOLERANCES, run)


def by_iterations(extra: int, run: Callable[[int, int], Any]) -> Ladder:
    return ladder(f"+{extra}, {{}} iterations", _ITERATIONS, functools.partial(run, extra))


def ladder(label: str, settings: tuple[Any, ...], run: Callable[[Any], Any]) -> Ladder:
    return [(label.format(setting), functools.partial(run, setting)) for setting in settings]
