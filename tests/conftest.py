"""Fixtures that force a method or a precision."""

import jax
import pytest

from jsvd._solvers import choose

METHODS = ["direct", "eigh", "gram", "lanczos"]
# Part of jit's cache key, so that programs for different methods live side by side.
_forced = jax.make_user_context()
_choose = choose.choose


def _choose_forced(op, k, sharp):
    if _forced.value is None:
        return _choose(op, k, sharp)
    if _forced.value == "direct":
        assert op.has_entries
        return choose.Plan(direct=True)
    if _forced.value == "eigh":
        return choose.Plan(explicit=True)
    n = op.shape[1]
    basis = choose.lanczos_basis(n, k, block=8, product=1e-3)
    assert basis is not None, "the matrix is too small for Lanczos"
    if _forced.value == "gram":
        return choose.Plan(explicit=True, basis=basis)
    return choose.Plan(basis=basis, warm=choose.warm_basis(n, k, basis))


choose.choose = _choose_forced


@pytest.fixture(params=METHODS)
def method(request):
    """Run the test with each method, or with those that `oracles.using` names."""
    with _forced(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
