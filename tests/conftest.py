"""Fixtures that force a method or a precision."""

import jax
import pytest

from jsvd._solvers import choose

METHODS = ["direct", "eigh", "gram", "lanczos", "filtered"]
# Part of jit's cache key, so that programs for different methods live side by side.
_forced = jax.make_user_context()
_choose = choose.choose


def _choose_forced(op, settings, sharp, lanes):
    plan = _choose(op, settings, sharp, lanes)
    if _forced.value is None:
        return plan
    return _plan(_forced.value, op, settings, sharp)._replace(tile=plan.tile if lanes < 3 else None)


def _plan(method, op, settings, sharp):
    n, k = op.shape[1], settings.k
    if method == "direct":
        assert op.has_entries
        return choose.Plan(direct=True)
    if method == "eigh":
        return choose.by_eigh(n, k, sharp)
    if method == "filtered":
        width = choose.filter_width(n, k)
        assert width is not None, "the matrix is too small for a filter"
        return choose.Plan(width=width, fallback=choose.by_eigh(n, k, sharp))
    basis = choose.lanczos_basis(n, k, block=8, product=1e-3)
    assert basis is not None, "the matrix is too small for Lanczos"
    if method == "gram":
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
