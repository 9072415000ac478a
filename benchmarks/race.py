"""Time to a fixed accuracy, with each library at the fastest of its settings that reaches it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import jsvd
from benchmarks import contenders, measure
from benchmarks.cases import (
    Case,
    gaussian,
    generated,
    geometric,
    kernel,
    neighbours,
    power_law,
    ratings,
    reference_values,
    signal,
    words,
)
from benchmarks.contenders import Ladder
from benchmarks.measure import Call, ms

FAMILIES = {
    "dense": [
        generated(power_law, 2, (500, 300), 1),
        generated(power_law, 200, (2000, 2000), 0.5),
        generated(power_law, 20, (10_000, 2000), 0.5),
        generated(power_law, 10, (100_000, 200), 1),
        generated(gaussian, 10, (1500, 3000)),
        generated(power_law, 12, (700, 700), 0.3),
        generated(power_law, 40, (3000, 800), 1.5),
        generated(gaussian, 5, (20_000, 1200)),
        generated(power_law, 100, (1500, 12_000), 0.7),
        generated(gaussian, 16, (600, 40_000)),
        generated(power_law, 10, (1500, 30_000), 0.6),
        generated(power_law, 3, (100_000, 27), 0.7),
        generated(geometric, 20, (4000, 2000), 0.8),
        generated(kernel, 30, 3000, 2, 0.4),
        generated(signal, 10, (5000, 2000), 10, 0.1),
    ],
    "sparse": [
        generated(words, 10, 100_000, 30_000, 20),
        generated(words, 300, 20_000, 8000, 30),
        generated(words, 20, 400, 300_000, 60),
        generated(words, 60, 50_000, 50_000, 40),
        generated(ratings, 40, 20_000, 5000, 60),
        generated(ratings, 30, 300, 200_000, 3000),
        generated(neighbours, 10, 20_000, 2, 10),
    ],
    "vmap": [
        generated(gaussian, 2, (10_000, 8, 8)),
        generated(power_law, 4, (2000, 32, 24), 1),
        generated(power_law, 8, (256, 128, 128), 1),
        generated(power_law, 8, (32, 1000, 500), 0.5),
        generated(gaussian, 2, (6000, 12, 6)),
        generated(power_law, 12, (1500, 30, 30), 0.5),
        generated(power_law, 6, (500, 80, 48), 1),
        generated(power_law, 10, (100, 300, 400), 0.7),
        generated(power_law, 3, (5000, 20, 10), 0.8),
        generated(gaussian, 10, (800, 36, 60)),
        generated(power_law, 20, (200, 150, 72), 0.6),
        generated(gaussian, 2, (10_000, 64, 3)),
        generated(gaussian, 50, (32, 200, 400)),
        generated(power_law, 8, (900, 500, 20), 0.8),
        generated(power_law, 3, (8750, 10, 80), 1.2),
        generated(power_law, 5, (2500, 40, 50), 1.2),
        generated(power_law, 4, (1600, 12, 133), 0.8),
        generated(power_law, 12, (3000, 28, 28), 2),
        generated(geometric, 8, (100, 200, 200), 0.5),
    ],
    "gradient": [
        generated(power_law, 8, (256, 512), 1),
        generated(power_law, 20, (4000, 2000), 0.5),
        generated(power_law, 10, (8000, 2000), 1),
    ],
}

#: Cases that played no part in tuning.
HELD_OUT = {
    "dense": [
        generated(power_law, 25, (1200, 900), 0.6),
        generated(power_law, 64, (8000, 3000), 0.8),
        generated(gaussian, 20, (800, 1000)),
        generated(power_law, 3, (60_000, 1000), 0.8),
        generated(gaussian, 20, (9000, 100)),
        generated(geometric, 32, (2500, 6000), 0.87),
        generated(kernel, 16, 4000, 3, 0.7),
    ],
    "sparse": [
        generated(words, 24, 80_000, 20_000, 10),
        generated(ratings, 80, 60_000, 15_000, 25),
        generated(words, 12, 500, 100_000, 200),
        generated(neighbours, 25, 40_000, 3, 15),
    ],
    "vmap": [
        generated(power_law, 5, (64, 600, 200), 1.2),
        generated(power_law, 2, (945, 273, 12), 1.2),
        generated(power_law, 18, (129, 80, 290), 1.2),
        generated(power_law, 2, (5681, 33, 16), 1.8),
        generated(power_law, 5, (733, 56, 73), 1.3),
    ],
    "gradient": [
        generated(power_law, 16, (1000, 1000), 0.7),
        generated(power_law, 40, (3000, 600), 1),
    ],
}

_GAVE_UP = np.linalg.LinAlgError, torch.linalg.LinAlgError
#: For each library, the (seconds, error) of every setting tried.
Trials = dict[str, list[tuple[float, float]]]


def run(files: Sequence[Case], families: Iterable[str], plot: Path | None) -> None:
    columns = "Case", "jsvd (ms)", "Error", "Fastest peer", "Peer (ms)", "Ratio", "Other peers (ms)"
    examples: dict[str, tuple[str, Trials]] = {}
    for family in families:
        measure.heading(f"Race: {family}", columns)
        ratios, held_out = [], HELD_OUT[family]
        for case in [*(c for c in files if _belongs(c, family)), *FAMILIES[family], *held_out]:
            X = case.load()
            label = case.label(X) + " (held out)" * (case in held_out)
            if family == "gradient":
                ratio, trials = _race(label, *_gradients(X, case.k), goal=1e-3)
            else:
                reference = reference_values(X, case.k)
                error = functools.partial(measure.worst_error, reference=reference)
                ratio, trials = _race(label, contenders.ladders(X, case.k), error, 1e-4)
            ratios.append(ratio)
            examples.setdefault(family, (label, trials))
        mean, fresh = map(measure.geometric_mean, (ratios, ratios[-len(held_out) :]))
        print(f"\nGeometric mean {mean:.2f} (held out: {fresh:.2f}), least {min(ratios):.2f}.")
    if plot:
        _plot(examples, plot)


def _belongs(case: Case, family: str) -> bool:
    return family in (("dense", "gradient") if isinstance(case.load(), np.ndarray) else ("sparse",))


def _race(
    label: str, ladders: Iterable[tuple[str, Ladder]], error: Callable[[Any], float], goal: float
) -> tuple[float, Trials]:
    """Print one row, and return how many times faster jsvd is than its fastest peer."""
    best: dict[str, tuple[float, str, Call, float]] = {}
    trials: Trials = {}
    for name, ladder in ladders:
        if name.startswith("j") or measure.on_gpu():
            with contextlib.suppress(*_GAVE_UP):
                ladder[0][1]()  # compile
        for setting, call in ladder:
            seconds, reached = math.inf, math.inf
            with contextlib.suppress(*_GAVE_UP):
                result, seconds = measure.briefly(call)
                reached = error(result)
                trials.setdefault(name, []).append((seconds, reached))
            if reached <= goal and seconds < best.get(name, (math.inf,))[0]:
                best[name] = seconds, setting, call, reached
            fastest = min((x[0] for peer, x in best.items() if peer != "jsvd"), default=math.inf)
            if reached <= goal or math.inf > seconds > 1.5 * fastest:
                break
    times = measure.side_by_side({name: x[2] for name, x in best.items()})
    ours = times.pop("jsvd")
    peer, *others = sorted(times, key=times.__getitem__)
    ratio, rest = times[peer] / ours, ", ".join(f"{name} {ms(times[name])}" for name in others)
    winner = f"{peer} {best[peer][1]}".strip()
    measure.row(
        label, ms(ours), f"{best['jsvd'][3]:.0e}", winner, ms(times[peer]), f"{ratio:.1f}", rest
    )
    return ratio, trials


def _gradients(
    X: np.ndarray, k: int
) -> tuple[Iterator[tuple[str, Ladder]], Callable[[Any], float]]:
    """Return the ways to differentiate a random linear function of the rank-k approximation."""
    C = np.random.default_rng(1).standard_normal(X.shape, "f")
    A, B = jnp.asarray(X), jnp.asarray(C)
    matrix, cotangent = contenders.tensor(X), contenders.tensor(C)

    def by_torch(factor: Callable[..., Any], *settings: Any, dtype: Any = torch.float32) -> Any:
        T = matrix.to(dtype).detach().requires_grad_()
        U, s, V = factor(T, *settings)
        ((cotangent.to(dtype) @ V) * U * s).sum().backward()
        return T.grad

    def torch_full(T: torch.Tensor) -> tuple[torch.Tensor, ...]:
        U, s, Vt = torch.linalg.svd(T, full_matrices=False)
        return U[:, :k], s[:k], Vt[:k].T

    def sliced(A: jax.Array, B: jax.Array) -> jax.Array:
        U, s, Vt = contenders.full_svd(A, k)
        return jnp.sum(jnp.matmul(B, Vt.T, precision="highest") * U * s)

    ours = jax.jit(jax.value_and_grad(lambda A, B, tol: jnp.vdot(B, jsvd.low_rank(A, k, tol=tol))))
    full = jax.jit(jax.value_and_grad(sliced))

    def ladders() -> Iterator[tuple[str, Ladder]]:
        yield "jsvd", contenders.by_tolerance(lambda tol: ours(A, B, tol)[1])
        yield "jnp.linalg.svd", [("", lambda: full(A, B)[1])]
        yield "torch.linalg.svd", [("", lambda: by_torch(torch_full))]
        for extra in k + 16, 10, 3 * k + 32:
            run = functools.partial(by_torch, contenders.lowrank, k)
            yield "torch.svd_lowrank", contenders.by_iterations(extra, run)

    reference = measure.on_host(by_torch(torch_full, dtype=torch.float64))
    size = np.linalg.norm(reference)
    return ladders(), lambda G: float(np.linalg.norm(measure.on_host(G) - reference) / size)


def _plot(examples: dict[str, tuple[str, Trials]], path: Path) -> None:
    figure = Figure((12, 3.6 * math.ceil(len(examples) / 2)), layout="constrained")
    names = list(dict.fromkeys(name for _, trials in examples.values() for name in trials))
    for i, (family, (label, trials)) in enumerate(examples.items()):
        axes = figure.add_subplot(math.ceil(len(examples) / 2), 2, i + 1)
        for name, points in trials.items():
            seconds, errors = np.transpose(points)
            marker = "*" if name == "jsvd" else "."
            axes.loglog(1e3 * seconds, errors, marker, c=f"C{names.index(name)}", ms=11, label=name)
        axes.axhline(1e-3 if family == "gradient" else 1e-4, color="grey", linewidth=0.7)
        axes.set(xlabel="milliseconds", ylabel="relative error")
        axes.set_title(f"{family}: {label}", fontsize=10, parse_math=False)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=90)
