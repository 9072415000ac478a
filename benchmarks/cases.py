"""The matrices: generated ones, and those in a folder of `.npz` files."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph


@dataclasses.dataclass
class Case:
    """A float32 matrix, or a batch of them, and a rank."""

    name: str
    load: Callable[[], Any]
    k: int

    def label(self, X: Any) -> str:
        return f"{self.name}, {' x '.join(map(str, X.shape))}, k = {self.k}"


def reference_values(X: Any, k: int) -> np.ndarray:
    """Return the leading singular values, computed in float64 without jsvd."""
    X = X.astype(float)
    if scipy.sparse.issparse(X):
        return np.sort(scipy.sparse.linalg.svds(X, k, return_singular_vectors=False))[::-1]
    gram = X.mT @ X if X.shape[-2] >= X.shape[-1] else X @ X.mT
    return np.sqrt(np.linalg.eigvalsh(gram)[..., ::-1][..., :k])


def power_law(shape: tuple[int, ...], power: float) -> np.ndarray:
    """Return a matrix, or a batch, with the singular values `i^-power`."""
    return _planted(shape, np.arange(1, min(shape[-2:]) + 1, dtype="f") ** -power)


def geometric(shape: tuple[int, ...], ratio: float) -> np.ndarray:
    """Return a matrix, or a batch, with the singular values `ratio^i`, down to rounding."""
    values = ratio ** np.arange(min(shape[-2:]))
    return _planted(shape, values[values > 1e-9].astype("f"))


def _planted(shape: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    rng, (*batch, m, n) = np.random.default_rng(0), shape
    U, V = (np.linalg.qr(rng.standard_normal((*batch, p, len(values)), "f"))[0] for p in (m, n))
    return U * values @ V.mT


def kernel(n: int, dimension: int, width: float) -> np.ndarray:
    """Return the Gaussian kernel matrix of random points in the unit cube."""
    points = np.random.default_rng(0).random((n, dimension), "f")
    return rbf_kernel(points, gamma=width**-2)


def signal(shape: tuple[int, int], rank: int, noise: float) -> np.ndarray:
    """Return a product of Gaussian factors of this rank, plus Gaussian noise."""
    factors = gaussian((sum(shape), rank), seed=1)
    return factors[: shape[0]] @ factors[shape[0] :].T + noise * gaussian(shape)


def gaussian(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, "f")


def words(m: int, n: int, per_row: int) -> scipy.sparse.csr_array:
    """Return TF-IDF-like rows of `per_row` distinct words, with Zipf frequencies and 300 topics."""
    rng, blocks = np.random.default_rng(0), []
    for start in range(0, m, 20_000):
        rows = min(20_000, m - start)
        # One word from each of `per_row` bands of frequency keeps a row's words distinct.
        edges = np.geomspace(20, n + 20, per_row + 1).astype(int) - 20
        edges = np.maximum(edges, np.arange(per_row + 1))
        topical = rng.zipf(1.3, (rows, 1)) % 300 * 7919 + rng.integers(0, 8, (rows, per_row))
        draw = np.where(
            rng.random(topical.shape) < 0.3, topical, rng.integers(n, size=topical.shape)
        )
        columns = edges[:-1] + draw % np.diff(edges)
        values = np.log(2 + columns / 4) * rng.uniform(0.5, 1.5, columns.shape)
        indptr = np.arange(rows + 1, dtype="i") * per_row
        entries = values.astype("f").ravel(), columns.astype("i").ravel(), indptr
        blocks.append(scipy.sparse.csr_array(entries, (rows, n)))
    return scipy.sparse.vstack(blocks, "csr")


def ratings(m: int, n: int, per_row: int) -> scipy.sparse.csr_array:
    """Return ratings from 1 to 5, with skewed row lengths and column frequencies."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(m), rng.geometric(1 / per_row, m))
    cells = np.unique(rows * n + (n * rng.random(len(rows)) ** 3).astype(int))
    values = rng.integers(1, 6, len(cells)).astype("f")
    return scipy.sparse.csr_array((values, np.array(np.divmod(cells, n), "i")), (m, n))


def neighbours(n: int, dimension: int, count: int) -> scipy.sparse.csr_array:
    """Return the normalised graph of nearest neighbours that spectral clustering decomposes."""
    A = kneighbors_graph(np.random.default_rng(0).random((n, dimension)), count)
    A = scipy.sparse.csr_array(A + A.T > 0, dtype="f")
    root = scipy.sparse.diags_array(A.sum(1) ** -0.5)
    return (root @ A @ root).tocsr()


def generated(make: Callable[..., Any], k: int, *args: Any) -> Case:
    formulas: dict[object, str] = {power_law: "i^-{}", geometric: "{}^i"}
    name = formulas.get(make, make.__name__).format(args[-1])
    return Case(name, functools.partial(make, *args), k)


def from_folder(folder: Path, ranks: Mapping[str, int], tfidf: Sequence[str]) -> Iterator[Case]:
    """Yield the files that hold a dense array `X`, or that `scipy.sparse.save_npz` wrote."""
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as file:
            if "X" not in file and "format" not in file:
                continue
        load = functools.partial(_load, path, path.stem in tfidf)
        side = min(load().shape)
        yield Case(
            path.stem, load, ranks.get(path.stem, 100 if side > 10_000 else min(50, side // 2))
        )


def _load(path: Path, tfidf: bool) -> Any:
    with np.load(path) as file:
        X = (file["X"] if "X" in file else scipy.sparse.load_npz(path).tocsr()).astype("f")
    return TfidfTransformer().fit_transform(X) if tfidf else X
