"""The one place that chooses a method, from shapes and estimated costs.

The estimates are seconds on two CPU cores. Only their ratios matter.
"""

import math
from typing import NamedTuple

import jax

from jsvd._factorise import MANY_LANES, SMALL_CHOLESKY, SMALL_EIGH, SMALL_SVD
from jsvd._operators.dense import Dense, dense_cost
from jsvd._operators.operator import Operator, gram_cost
from jsvd._options import Settings
from jsvd._solvers.lanczos import Basis
from jsvd._sums import CACHE

#: A full SVD serves up to this many entries, where loops cost more than arithmetic.
_MOST_DIRECT = 4096
#: With more rows its sums can round badly, so it needs a check.
_LONGEST_UNCHECKED = 512
#: Past this side cuSOLVER takes a batch one matrix at a time, and JAX may ask it for a square `U`.
_LONGEST_BATCHED_SVD = 32
#: Across the lanes it serves up to this many, past which a tile outgrows the cache.
_MOST_DIRECT_ACROSS = 8192
#: Out of core, dense data up to this width are summed into a Gram matrix in one pass.
_WIDEST_STREAMED_GRAM = 4096
#: The length of a restart cycle: out of core, and the shortest that is of use.
_MOST_WIDE_TURNS = 8
_FEWEST_TURNS = 4
#: The largest order that OpenBLAS diagonalises on one thread.
_SERIAL_EIGH = 63
#: The entries that a factorisation across the lanes can keep in the cores' own caches.
_NEAR_CACHE = 2**19
#: Up to this order a full `eigh` is the fallback: it is seldom run, and quick to compile.
_LARGEST_FALLBACK_EIGH = 256
#: The costs below are those of one round, but a tile takes as many as its worst lane needs.
_USUAL_ROUNDS = 1.3
#: Even a few values often span more than the decade that one full `eigh` resolves.
_FEWEST_EIGH_ROUNDS = 1.5


class Plan(NamedTuple):
    """How to solve: directly, or in rounds of Lanczos, of filtered iteration, or of `eigh`."""

    direct: bool = False
    explicit: bool = False  # form the Gram matrix
    basis: Basis | None = None  # for Lanczos
    warm: Basis | None = None  # for a first round from a warm start
    width: int | None = None  # of the block, for filtered iteration
    leading: int | None = None  # how many pairs of an SVD or `eigh` to keep, or None for all
    fallback: "Plan | None" = None  # for where that gives up
    tile: int | None = 1  # how many lanes of a `vmap` to solve at once, or None for all

    def count(self, n: int) -> int:
        """Return how many vectors the method finds, in a space of dimension `n`."""
        return self.width or self.leading or (self.basis.keep if self.basis else n)


def choose(op: Operator, settings: Settings, sharp: bool, lanes: int) -> Plan:
    """Return the cheapest plan for one of `lanes` matrices that are solved under a `vmap`.

    `sharp` adds the cost of the derivative's linear solve. It also asks for no fewer spare vectors
    than the plan for one lane gives.
    """
    costs = _alone(op, settings.k, sharp)
    plan = min(costs, key=costs.__getitem__)
    # A loop over lanes would starve an accelerator, and cut them off from a sum over a `vmap` axis.
    if jax.default_backend() != "cpu" or op.rows.axis_name is not None:
        unbatched = plan.direct and lanes > 1 and op.shape[0] > _LONGEST_BATCHED_SVD
        if unbatched and _has_room_for_gram(op):
            plan = by_eigh(op.shape[1], settings.k, sharp)
        return plan._replace(tile=None)
    if _is_whole(op) and _has_room_for_gram(op) and not plan.direct:
        checked = Plan(direct=True, fallback=by_eigh(op.shape[1], settings.k, sharp))
        costs[checked] = _svd_cost(*op.shape)
        plan = min(costs, key=costs.__getitem__)
    if lanes > 1 and op.has_entries:
        costs |= _together(op, settings, sharp, lanes, plan)
    return min(costs, key=costs.__getitem__)


def _alone(op: Operator, k: int, sharp: bool) -> dict[Plan, float]:
    """Return the plans for one matrix, with their costs."""
    m, n = op.shape
    if _is_whole(op) and m <= _LONGEST_UNCHECKED and max(m, n) * n <= _MOST_DIRECT:
        return {Plan(direct=True): _svd_cost(m, n)}

    product, block = op.matrix.cost, _block(op, k)
    basis = lanczos_basis(n, k, block, product(block))
    rounds = max(_FEWEST_EIGH_ROUNDS, _eigh_rounds(k))
    full_eigh = {by_eigh(n, k, sharp): 3e-5 + gram_cost(m, n) + _eigh_cost(n) * rounds}
    if basis is None:
        return full_eigh

    solve = 20 * product(k) if sharp else 0
    lanczos = Plan(basis=basis, warm=warm_basis(n, k, basis))
    costs = {lanczos: _lanczos_cost(n, k, basis, product(block)) + solve}
    if _has_room_for_gram(op):
        costs |= full_eigh
        small_product = dense_cost(n, n, 8) / 2
        if small := lanczos_basis(n, k, 8, small_product):
            searching = _lanczos_cost(n, k, small, small_product)
            costs[Plan(explicit=True, basis=small)] = gram_cost(m, n) + searching + solve
    return costs


def _together(
    op: Operator, settings: Settings, sharp: bool, lanes: int, alone: Plan
) -> dict[Plan, float]:
    """Return the plans whose every operation works on many lanes, with their costs for one."""
    (m, n), width = op.shape, filter_width(op.shape[1], settings.k)
    real = op.dtype.kind == "f"
    across = real and lanes >= MANY_LANES

    def tiled(plan: Plan) -> tuple[Plan, float]:
        """Return `plan` with a tile that stays in cache, and the cost of one `eigh` in it."""
        order, count = plan.width or n, plan.count(n)
        fitting = CACHE // (m * n + 8 * (m + n) * count)
        tile = min(fitting // 2, _NEAR_CACHE // order**2)
        if across and order <= SMALL_EIGH and tile >= MANY_LANES:
            eigh = 1.7e-10 * order**3 + 1.3e-8 * order * count
        else:
            tile, eigh = max(1, fitting // 4), _eigh_cost(order)
        return plan._replace(tile=_even(lanes, tile)), eigh

    costs, gram, start = {}, _has_room_for_gram(op), 4e-4 / lanes
    forming, full = gram_cost(m, n) + 3e-9 * m * n, by_eigh(n, settings.k, sharp)
    size = max(m, n) * n
    small = max(m, n) <= SMALL_SVD and size <= _MOST_DIRECT_ACROSS
    if across and small and (gram or alone.direct) and not op.split[0]:
        tile = _even(lanes, max(4 * MANY_LANES, _NEAR_CACHE // size))
        once = size * (3e-9 + 2e-10 * n) + 3e-8 * n * full.count(n)
        costs[Plan(direct=True, leading=full.leading, tile=tile)] = start + once / _USUAL_ROUNDS
    if gram:
        plan, eigh = tiled(full)
        searching = eigh * _eigh_rounds(settings.k) + 6e-7 + 2e-8 * n * plan.count(n)
        costs[plan] = start + forming + searching
    # Filters have no estimate to give when steps run out, and XLA's complex products are too slow.
    if real and settings.max_steps is None and width and not (sharp and width < alone.count(n)):
        cheap = gram and alone.basis and n <= _LARGEST_FALLBACK_EIGH
        plan, eigh = tiled(Plan(width=width, fallback=full if cheap else alone.fallback or alone))
        shared = start + 1.3 * eigh + (20 * op.matrix.cost(settings.k) if sharp else 0)
        if width > SMALL_CHOLESKY and (plan.tile or lanes) < MANY_LANES:
            shared += 2.5e-7 * width**2  # further checks and Cholesky factors, a lane at a time
        costs[plan] = shared + 8 * op.matrix.cost(width) + 3e-8 * (m + n) * width
        if gram:
            searching = 4 * dense_cost(n, n, width) + 5e-8 * n * width
            costs[plan._replace(explicit=True)] = shared + forming + searching
    return costs


def _even(lanes: int, tile: int) -> int:
    """Share out the lanes in equal tiles of up to `tile`, or more where they would not be many."""
    most = max(1, lanes // MANY_LANES) if tile >= MANY_LANES else lanes
    fewest = min(math.ceil(lanes / tile), most)
    # Tiles that do not overlap save a copy of the results.
    counts = range(fewest, min(2 * fewest, most) + 1)
    return math.ceil(lanes / next((count for count in counts if lanes % count == 0), fewest))


def by_eigh(n: int, k: int, sharp: bool) -> Plan:
    """Diagonalise the Gram matrix. With all its pairs, the derivative's solve is a division."""
    return Plan(explicit=True, leading=None if sharp else min(n, k + 1))


def _block(op: Operator, k: int) -> int:
    """Wider blocks need more columns in all. They pay where reading a large operand dominates."""
    entries = math.prod(op.shape) if isinstance(op.matrix, Dense) else None
    if k > 64 or (k > 16 and entries and entries > CACHE):
        return 16
    return 4 if k <= 2 and entries and entries <= CACHE // 8 else 8


def _is_whole(op: Operator) -> bool:
    """Tell whether all entries lie on one device."""
    return op.has_entries and not op.split[0] and op.rows.axis_name is None


def _has_room_for_gram(op: Operator) -> bool:
    """The Gram matrix may take the place of one copy of X, but no more."""
    return op.has_entries and op.shape[1] <= op.shape[0]


def choose_for_passes(n: int, k: int, dense: bool) -> Plan:
    """Return a plan that needs few products, for data where each is a pass over storage."""
    block = k + 16
    size = block * (2 + _MOST_WIDE_TURNS)
    if size + block > n or (dense and n <= _WIDEST_STREAMED_GRAM):
        return Plan(explicit=True)
    return Plan(basis=Basis(block, 2 * block, size, stride=1, least=2))


def filter_width(n: int, k: int) -> int | None:
    """Size the block of filtered iteration; None if it would be most of the space."""
    width = 8 * math.ceil((k + max(4, k / 2)) / 8)
    return width if 2 * width <= n else None


def lanczos_basis(n: int, k: int, block: int, product: float) -> Basis | None:
    """Size the basis for products that take `product` seconds; None if n leaves it no room."""
    keep = k + max(block, k // 8)
    # A check costs an `eigh`, and a late one wastes turns. This stride balances the two.
    rough = keep + max(6 * block, k)
    turn = product + _turn_cost(n, block, rough)
    stride = min(4, round(math.sqrt(_expected_turns(k, block) * _eigh_cost(rough) / turn / 2)) or 1)
    turns = stride * math.ceil(max(6, 0.6 * k / block) / stride)
    # Small orders keep LAPACK on one thread, and so out of XLA's way inside `jit` too.
    most = (
        n - block if keep + _FEWEST_TURNS * block > _SERIAL_EIGH else min(n - block, _SERIAL_EIGH)
    )
    turns = min(turns, (most - keep) // block)
    if turns < _FEWEST_TURNS:
        return None
    least = math.ceil(1.5 * k / block) + 2
    # A full basis is checked in any case, so the first checks fall whole strides before that.
    least += max(0, keep // block + turns - least) % stride
    basis = Basis(block, keep, keep + turns * block, stride, least)
    # A polynomial saves the rest of a turn, but no products until restarts begin to hurt.
    return basis._replace(patience=18) if product < 0.7 * turn else basis


def warm_basis(n: int, k: int, cold: Basis) -> Basis | None:
    """Size a basis whose block holds all k vectors of a warm start."""
    size = cold.keep + 2 * k
    return Basis(k, cold.keep, size, stride=1, least=1, warm=True) if size + k <= n else None


def _lanczos_cost(n: int, k: int, basis: Basis, product: float) -> float:
    turns = _expected_turns(k, basis.block)
    checks = turns / min(basis.stride, (basis.size - basis.keep) // basis.block)
    turn = product + _turn_cost(n, basis.block, basis.size)
    return turns * turn + checks * _eigh_cost(basis.size)


def _expected_turns(k: int, block: int) -> float:
    return 2.5 * k / block + 10


def _eigh_rounds(k: int) -> float:
    """More values span more decades, and each decade takes another full `eigh`."""
    return max(1, math.log(k / 7, 4))


def _svd_cost(m: int, n: int) -> float:
    return 1e-5 + 8e-8 * n**2 + m * n * (5e-9 + 4e-11 * n)


def _turn_cost(n: int, block: int, size: int) -> float:
    return 1.5e-5 + dense_cost(n, size + 4 * block, block)


def _eigh_cost(n: int) -> float:
    return 2e-6 + 6e-8 * n**2 + 1.5e-11 * n**3
