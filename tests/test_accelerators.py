"""The guard around an accelerator's eigensolver, tried on whichever device the tests run on."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jsvd
from jsvd._accelerators import guarded_eigh

from oracles import check_svd, gaussian, hard_matrices, using


@using("eigh", "lanczos")
def test_an_eigensolver_that_lets_squares_underflow(method, monkeypatch):
    eigh = jax.lax.linalg.eigh

    def careless(A, **options):
        return eigh(jnp.where(A * A == 0, jnp.diag(jnp.diag(A)), A), **options)

    monkeypatch.setattr(jax.lax.linalg, "eigh", careless)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda A, cpu, default: default(A))
    for X in hard_matrices((70, 53), 3).values():  # JAX has traced nothing for this shape
        check_svd(X, jsvd.svd(X, 3))


def test_no_reflection_comes_near_underflow():
    def as_it_is(A):
        return A[0], A

    fall = np.float32(10) ** -np.arange(40, dtype="f")
    for A in np.full((40, 40), 0.7, "f"), fall[:, None] * gaussian(40, 40) * fall:
        for scale in np.float32([1, 1e-28]):
            guarded = guarded_eigh(as_it_is, A * scale)[1]
            assert abs(scipy.linalg.lapack.ssytrd(guarded, lower=True)[2]).min() > 1e-17
