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
#: The length of a restart cycle: out of core, and the shortest that is of use.
_MOST_WIDE_TURNS = 8
_FEWEST_TURNS = 4
#: The largest order that OpenBLAS diagonalises on one thread.
_SERIAL_EIGH = 63
#: The entries that stay in cache between products.
_CACHE = 2**23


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
    # Wider blocks need more columns in all. They pay where reading a large operand dominates.
    block = 16 if k > 64 or (k > 16 and isinstance(op.matrix, Dense) and m * n > _CACHE) else 8
    basis = lanczos_basis(n, k, block, product(block))
    if basis is None:
        return Plan(explicit=True)

    solve = 20 * product(k) if sharp else 0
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
        return Plan(explicit=True)
    return Plan(basis=Basis(block, 2 * block, size, stride=1, least=3))


def lanczos_basis(n: int, k: int, block: int, product: float) -> Basis | None:
    """Size the basis for products that take `product` seconds; None if n leaves it no room."""
    keep = k + max(block, k // 4)
    # A check costs an `eigh`, and a late one wastes turns. This stride balances the two.
    rough = keep + max(6 * block, k)
    turn = product + _turn_cost(n, block, rough)
    stride = min(12, round(math.sqrt(_expected_turns(k, block) * _eigh_cost(rough) / turn)) or 1)
    turns = stride * math.ceil(max(6, 0.6 * k / block) / stride)
    # Small orders keep LAPACK on one thread, and so out of XLA's way inside `jit` too.
    most = (
        n - block if keep + _FEWEST_TURNS * block > _SERIAL_EIGH else min(n - block, _SERIAL_EIGH)
    )
    turns = min(turns, (most - keep) // block)
    if turns < _FEWEST_TURNS:
        return None
    return Basis(block, keep, keep + turns * block, stride, least=math.ceil(1.5 * k / block) + 3)


def warm_basis(n: int, k: int, cold: Basis) -> Basis | None:
    """Size a basis whose block holds all k vectors of a warm start."""
    size = cold.keep + 2 * k
    return Basis(k, cold.keep, size, stride=1, least=1) if size + k <= n else None


def _lanczos_cost(n: int, k: int, basis: Basis, product: float) -> float:
    turns = _expected_turns(k, basis.block)
    checks = turns / min(basis.stride, (basis.size - basis.keep) // basis.block)
    turn = product + _turn_cost(n, basis.block, basis.size)
    return turns * turn + checks * _eigh_cost(basis.size)


def _expected_turns(k: int, block: int) -> float:
    return 2.5 * k / block + 10


def _turn_cost(n: int, block: int, size: int) -> float:
    return 1.5e-5 + dense_cost(n, size + 4 * block, block)


def _eigh_cost(n: int) -> float:
    return 2e-5 + 6e-8 * n**2 + 1.5e-11 * n**3
