"""Complete a low-rank matrix from a tenth of its entries, by iterated hard thresholding.

Each step decomposes the estimate plus its sparse residual, as an operator. Nothing of the size of
the matrix is made.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

import jsvd

M, N, RANK, DENSITY, STEPS = 2000, 1000, 5, 0.1, 40


def entries(L: Array, R: Array, rows: Array, columns: Array) -> Array:
    """Return some entries of `L @ R`."""
    return jnp.sum(L[rows] * R.T[columns], 1)


@jax.jit
def complete(seen: jsvd.SparseMatrix, rows: Array, columns: Array) -> tuple[Array, Array]:
    """Return factors that match `seen`, whose entries lie at `rows` and `columns`."""

    def step(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        L, R = factors
        residual = seen.with_data((seen.data - entries(L, R, rows, columns)) * 0.6 / DENSITY)
        U, s, Vt = jsvd.svd(jsvd.operator(lambda v: residual @ v + L @ (R @ v), (M, N)), RANK)
        return U * s, Vt

    return jax.lax.fori_loop(0, STEPS, step, (jnp.zeros((M, RANK)), jnp.zeros((RANK, N))))


def run() -> float:
    """Return the relative error on entries drawn at random, nearly all of them unseen."""
    rng = np.random.default_rng(0)
    truth = [jnp.asarray(rng.standard_normal(shape)) for shape in ((M, RANK), (RANK, N))]
    pattern = scipy.sparse.random_array((M, N), density=DENSITY, format="csr", rng=rng)
    pattern.sort_indices()  # the order of `jsvd.sparse(pattern).data`
    rows, columns = map(jnp.asarray, pattern.tocoo().coords)
    seen = jsvd.sparse(pattern).with_data(entries(truth[0], truth[1], rows, columns))
    L, R = complete(seen, rows, columns)
    rows, columns = (jnp.asarray(rng.integers(size, size=10_000)) for size in (M, N))
    expected = entries(truth[0], truth[1], rows, columns)
    return float(
        jnp.linalg.norm(entries(L, R, rows, columns) - expected) / jnp.linalg.norm(expected)
    )


if __name__ == "__main__":
    print(f"Relative error of the completed entries: {run():.1e}")
