"""The one place that chooses a method, from shapes and estimated costs.

The estimates are seconds on two CPU cores. Only their ratios matter.
"""

import math
from typing import NamedTuple

from jsvd._operators.dense import Dense, dense_cost
from jsvd._operators.operator import Operator
from jsvd._solvers.lanczos import Basis

#: A full SVD serves up to this many entries, where loops cost more than arithmetic.
_MOST_DIRECT = 4096
#: Out of core, dense data up to this width are summed into a Gram matrix in one pass.
_WIDEST_STREAMED_GRAM = 4096
_MOST_WIDE_TURNS = 8


class Plan(NamedTuple):
    """How to solve: directly, or in rounds of Lanczos (given a `basis`) or of a full `eigh`."""

    direct: bool = False
    explicit: bool = False  # form the Gram matrix
    basis: Basis | None = None
    warm: Basis | None = None  # for a first round from a warm start


def choose(op: Operator, k: int, sharp: bool) -> Plan:
    """Return the cheapest plan; `sharp` adds the cost of the derivative's linear solve."""
    m, n = op.shape
    whole = op.has_entries and not op.split[0] and op.rows.axis_name is None
    if whole and max(m, n) * n <= _MOST_DIRECT:
        return Plan(direct=True)

    product = op.matrix.cost
    block = 16 if k > 16 and isinstance(op.matrix, Dense) else 8
    basis = lanczos_basis(n, k, block, product(block))
    if basis is None:
        return Plan(explicit=True)

    solve = 10 * product(k) if sharp else 0
    costs = {
        Plan(basis=basis, warm=warm_basis(n, k, basis)): _lanczos_cost(n, k, basis, product(block))
        + solve
    }
    # The Gram matrix may take the place of one copy of X, but no more.
    if op.has_entries and n <= m:
        forming = m * n * (3e-10 + 9e-12 * n)
        costs[Plan(explicit=True)] = forming + _eigh_cost(n)
        small_product = dense_cost(n, n, 8) / 3
        if small := lanczos_basis(n, k, 8, small_product):
            searching = _lanczos_cost(n, k, small, small_product)
            costs[Plan(explicit=True, basis=small)] = forming + searching + solve
    return min(costs, key=costs.__getitem__)


def choose_for_passes(n: int, k: int, dense: bool) -> Plan:
    """Return a plan that needs few products, for data where each is a pass over storage."""
    block = k + 16
    size = block * (2 + _MOST_WIDE_TURNS)
    if size + block > n or (dense and n <= _WIDEST_STREAMED_GRAM):
        return Plan(explicit=True, basis=lanczos_basis(n, k, 16, 0) if n > 1500 else None)
    return Plan(basis=Basis(block, 2 * block, size, stride=1, least=3))


def lanczos_basis(n: int, k: int, block: int, product: float) -> Basis | None:
    """Size the basis for products that take `product` seconds; None if n leaves it no room."""
    keep = k + max(block, k // 4)
    keep += -keep % block
    turns = max(6, math.ceil(0.6 * k / block))
    size = keep + turns * block
    if size + block > n:
        return None
    turn = product + _turn_cost(n, block, size)
    stride = min(turns, math.ceil(3 * _eigh_cost(size) / turn))
    return Basis(block, keep, size, stride, least=math.ceil(k / block) + 3)


def warm_basis(n: int, k: int, cold: Basis) -> Basis | None:
    """Size a basis whose block holds all k vectors of a warm start."""
    size = cold.keep + 2 * k
    return Basis(k, cold.keep, size, stride=1, least=1) if size + k <= n else None


def _lanczos_cost(n: int, k: int, basis: Basis, product: float) -> float:
    turns = 3 * k / basis.block + 10
    checks = (turns - basis.least) / basis.stride + 1
    turn = product + _turn_cost(n, basis.block, basis.size)
    return turns * turn + checks * _eigh_cost(basis.size)


def _turn_cost(n: int, block: int, size: int) -> float:
    return 6e-5 + dense_cost(n, size + 4 * block, block)


def _eigh_cost(n: int) -> float:
    return 5e-5 + 5e-8 * n**2 + 2.5e-11 * n**3
