"""The rest of the interface, each call beside its nearest peer."""

import copy
import functools
import operator
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from sklearn.decomposition import IncrementalPCA, TruncatedSVD

import jsvd
from benchmarks import contenders, measure
from benchmarks.cases import gaussian, power_law, reference_values, words
from benchmarks.measure import Call, ms

#: What is timed, jsvd's call, and the peer's name and call.
Pair = tuple[str, Call, str, Call]


def run() -> None:
    measure.heading("Other calls", ["Call", "jsvd (ms)", "Peer", "Peer (ms)", "Ratio"])
    for dtype in "float32", "float64":
        with jax.enable_x64(dtype == "float64"):
            _report(_projections(dtype), f", {dtype}")
    _report(_others(), "")
    print(f"\n`import jsvd` adds {ms(_import_time())} ms to `import jax`.")
    for label, gradient in ("`fit`", False), ("`fit` with its gradient", True):
        first = min(measure.in_new_process(_first_call, gradient).first for _ in range(3))
        print(f"The first call of {label} on 500 x 400, k = 10, takes {first:.1f} s.")


def _first_call(gradient: bool) -> Call:
    X = jnp.asarray(power_law((500, 400), 0.5))
    loss = jax.jit(jax.grad(lambda X: jsvd.fit(X, 10).components[:, 0].sum()))
    return lambda: loss(X) if gradient else jsvd.fit(X, 10)


def _import_time() -> float:
    """Time the import from cached bytecode, which `pip install` writes."""
    timer = "import time, jax; t = time.time(); import jsvd; print(time.time() - t)"
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", timer]
        return min(float(subprocess.check_output(command, env=env)) for _ in range(4))


def _report(pairs: Iterator[Pair], suffix: str) -> None:
    for label, ours, name, theirs in pairs:
        ours(), theirs()
        a, b = measure.side_by_side({"jsvd": ours, name: theirs}, rounds=3).values()
        measure.row(label + suffix, ms(a), name, ms(b), f"{b / a:.1f}")


def _projections(dtype: str) -> Iterator[Pair]:
    X, S = power_law((20_000, 500), 0.5).astype(dtype), words(30_000, 10_000, 30).astype(dtype)
    yield from _fit_and_transform("dense 20000 x 500", X)
    yield from _fit_and_transform("sparse 30000 x 10000", S)
    state, Z = jsvd.fit_transform(X, 32, center=True)
    peer, rows = IncrementalPCA(32).partial_fit(X[:1000]), np.asarray(Z)
    back = lambda: jsvd.inverse_transform(state, rows)  # noqa: E731
    yield "inverse_transform", back, "scikit-learn", lambda: peer.inverse_transform(rows)
    step = lambda: jsvd.update(state, X[:1000])  # noqa: E731
    yield (
        "update, 1000 x 500",
        step,
        "IncrementalPCA",
        lambda: copy.copy(peer).partial_fit(X[:1000]),
    )


def _fit_and_transform(label: str, X: Any) -> Iterator[Pair]:
    ours, peer = jsvd.sklearn.TruncatedSVD(32).fit(X), TruncatedSVD(32).fit(X)
    state, one, name = jsvd.fit(X, 32), X[:1], "scikit-learn"
    yield f"estimator fit, {label}", lambda: ours.fit(X), name, lambda: peer.fit(X)
    yield f"transform, {label}", lambda: jsvd.transform(state, X), name, lambda: peer.transform(X)
    yield (
        "transform, one such row",
        lambda: jsvd.transform(state, one),
        name,
        lambda: peer.transform(one),
    )
    yield "estimator, one such row", lambda: ours.transform(one), name, lambda: peer.transform(one)


def _others() -> Iterator[Pair]:
    small = gaussian((100, 20))
    yield (
        "fit, 100 x 20",
        lambda: jsvd.fit(small, 5),
        "scikit-learn",
        lambda: TruncatedSVD(5).fit(small),
    )
    square = jnp.asarray(power_law((1000, 1000), 1))
    yield (
        "svd, 1000 x 1000, k = 500",
        lambda: jsvd.svd(square, 500),
        "jnp.linalg.svd",
        lambda: contenders.full_svd(square, 500),
    )
    S = words(30_000, 10_000, 30)
    for label, A, peer in ("A @ V", jsvd.sparse(S), S), ("A.T @ U", jsvd.sparse(S).T, S.T):
        V = gaussian((A.shape[1], 16))
        ours, theirs = (functools.partial(operator.matmul, M, V) for M in (A, peer))
        yield f"sparse {label}, 16 columns", ours, "SciPy", theirs
    X = power_law((4000, 2000), 0.5)
    start = jsvd.fit(X, 50)
    moved = jnp.asarray(X + 0.01 * X.std() * gaussian(X.shape[::-1]).T)
    reference = reference_values(np.asarray(moved), 50)
    for steps in 1, None:
        warm = functools.partial(jsvd.fit, moved, 50, init=start, max_steps=steps)
        error = measure.worst_error(warm().singular_values, reference)
        label = f"warm start, max_steps = {steps}, error {error:.0e}"
        yield label, warm, "a cold fit", lambda: jsvd.fit(moved, 50)
    for shape, k in ((256, 64), 8), ((2048, 512), 16):
        step, full = (_training_step(layer, shape, k) for layer in (_jsvd_layer, _full_svd_layer))
        yield f"training step, {shape[0]} x {shape[1]}, k = {k}", step, "jnp.linalg.svd", full


def _jsvd_layer(h: jax.Array, variables: Any) -> tuple[jax.Array, Any]:
    k = len(variables["batch_stats"]["running"]["basis"])
    return jsvd.linen.TruncatedSVD(k, False, center=True).apply(variables, h, mutable="batch_stats")


def _full_svd_layer(h: jax.Array, variables: Any) -> tuple[jax.Array, Any]:
    """The same layer on full SVDs: decompose, align, and update the running basis."""
    running = variables["batch_stats"]["running"]
    basis, h = running["basis"], h - h.mean(0)

    def leading(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        _, s, Vt = jnp.linalg.svd(rows, full_matrices=False)
        s, Vt = s[: len(basis)], Vt[: len(basis)]
        left, _, right = jnp.linalg.svd(basis @ Vt.T)
        return s, Vt, left @ right @ Vt

    summary = 0.95 * running["singular_values"][:, None] * running["components"]
    new = leading(jnp.vstack([summary, jax.lax.stop_gradient(h)]))
    names = "singular_values", "components", "basis"
    running = running | dict(zip(names, new, strict=True))
    return h @ leading(h)[2].T, {"batch_stats": {"running": running}}


def _training_step(layer: Callable[..., Any], shape: tuple[int, int], k: int) -> Call:
    x, W = (
        jnp.asarray(power_law(shape, 0.5)) * shape[0],
        gaussian((shape[1],) * 2) / shape[1] ** 0.5,
    )

    def loss(W: jax.Array, x: jax.Array, variables: Any) -> tuple[jax.Array, Any]:
        y, variables = layer(nnx.gelu(x @ W), variables)
        return jnp.tanh(y).mean(), variables

    step = jax.jit(jax.grad(loss, has_aux=True))
    variables = step(W, x, jsvd.linen.TruncatedSVD(k, True).init(jax.random.key(0), x))[1]
    return lambda: step(W, x, variables)
