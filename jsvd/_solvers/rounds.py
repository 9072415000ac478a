"""Rounds of an eigensolver on `X^H X`, each outside the vectors that earlier ones have locked.

One round is the rule. Another follows in four cases, all with the same cure:

- Values so small that squaring lost them beside the largest. Without those they are accurate.
- A value repeated so often that the Krylov block may have missed copies.
- A warm start, which may be blind to a new direction.
- Values so crowded that Lanczos starts again, on a polynomial of the matrix.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsvd._operators.operator import Normal
from jsvd._random import fold, noise
from jsvd._solvers.choose import Plan
from jsvd._solvers.filtered import filtered
from jsvd._solvers.gram import Gram, diagonalise
from jsvd._solvers.lanczos import lanczos
from jsvd._solvers.leaks import without_leaks
from jsvd._solvers.ritz import Goal, Ritz
from jsvd._solvers.solution import Solution
from jsvd._staging import staged
from jsvd._sums import dot
from jsvd._tolerances import DEFAULT_MAX_STEPS

#: A smaller budget goes to the warm start. With this many steps a cold one is likely to finish,
#: and sooner: ruling out a direction that a warm start lacks takes about as long as a whole solve.
_COLD_STEPS = 30
#: The default budget ends with this many steps of plain Lanczos. Where few values are distinct, it
#: can part some that no polynomial does.
_RESERVE = 5000


class _Progress(NamedTuple):
    ritz: Ritz
    gram: Gram | None
    noise_limit: Array
    degree: Array  # of the polynomial for Lanczos
    steps: Array
    done: Array


def in_rounds(
    op: Normal, goal: Goal, plan: Plan, seed: Array, max_steps: Array | None, guess: Array | None
) -> Solution:
    """Solve by `plan`. `guess` holds k approximate right vectors to start from."""
    n, k, basis = op.shape[1], goal.k, plan.basis
    budget = jnp.asarray(DEFAULT_MAX_STEPS if max_steps is None else max_steps, jnp.int32)
    # The offset is NaN for input that is not finite, and then no step is taken.
    budget = jnp.where(jnp.isfinite(goal.offset), budget, 0)

    def one_round(progress: _Progress) -> _Progress:
        ritz, gram, round_seed = progress.ritz, progress.gram, fold(seed, progress.steps)
        if gram is not None:
            gram = gram.refreshed(op, ritz, k, progress.noise_limit)
        apply = op.gram if gram is None else lambda V: dot(gram.matrix, V)
        entry_noise = None if gram is None else gram.noise
        # Under `vmap` a lane that is done still comes here, and must not hold up the others.
        left = jnp.where(progress.done, 0, budget - progress.steps)
        if plan.width is not None:
            ritz, settled, steps = filtered(apply, ritz, goal, left > 0, round_seed, entry_noise)
            steps = jnp.where(settled, steps, left)
        elif basis is not None:
            start = noise(fold(round_seed, -1), (n, basis.block), op.dtype)
            degree, reserve = progress.degree, _RESERVE if max_steps is None else 0
            outcome = lanczos(
                apply, ritz, start, goal, basis, left, degree, round_seed, reserve, entry_noise
            )
            ritz, settled, steps, degree = outcome
            progress = progress._replace(degree=degree)
        else:
            assert gram is not None
            ritz = diagonalise(gram, ritz, goal, op.has_entries)
            settled, steps = jnp.bool_(True), jnp.int32(1)
        progress = progress._replace(gram=gram, steps=progress.steps + steps)
        return _lock(progress, ritz, goal, settled, basis and basis.block, budget)

    ritz = Ritz.unknown(plan.count(n), n, op.dtype)
    gram = Gram.unformed(op) if plan.explicit else None
    one = jnp.int32(1)
    progress = _Progress(ritz, gram, jnp.zeros_like(goal.tol), one, jnp.int32(0), jnp.bool_(False))
    if guess is not None and plan.warm is not None:
        allowed = budget * ((budget < _COLD_STEPS) & jnp.any(guess != 0))
        warm = lanczos(op.gram, ritz, guess, goal, plan.warm, allowed, one, fold(seed, -1))
        ritz = warm.ritz
        progress = progress._replace(steps=warm.steps)
        progress = _lock(progress, ritz, goal, jnp.bool_(False), None, budget)

    progress = lax.while_loop(lambda p: ~p.done & (p.steps < budget), one_round, progress)
    ritz = without_leaks(op, progress.ritz, goal)
    return Solution(
        s=jnp.sqrt(ritz.values),
        V=ritz.vectors.T,
        residuals=goal.residuals(ritz),
        steps=progress.steps,
        converged=progress.done,
        excess=jnp.zeros_like(ritz.values),
    )


@staged("block")
def _lock(
    progress: _Progress, ritz: Ritz, goal: Goal, settled: Array, block: int | None, budget: Array
) -> _Progress:
    """End a round: sort the pairs, with the converged ones first if another round can follow."""
    verdict = goal.judge(ritz, block)
    behind = ~verdict.converged & (progress.steps < budget)
    order = jnp.argsort(verdict.rank + len(verdict.rank) * behind, stable=False)
    locked = verdict.converged.sum(dtype=jnp.int32)
    # A Gram matrix may have been formed without a pair that is now unlocked, and must be again.
    unlocked = jnp.any(~ritz.active & ~verdict.converged)
    return progress._replace(
        ritz=ritz.reordered(order)._replace(locked=locked),
        noise_limit=jnp.where(unlocked, -1, verdict.noise_limit),
        done=settled & (locked == goal.k) & ~verdict.unsure,
    )
