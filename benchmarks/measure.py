"""Timing and memory measurement, and the tables that report them."""

import dataclasses
import math
import multiprocessing
import os
import platform
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import psutil

Call = Callable[[], Any]
#: BLAS and OpenMP threads spin for about this long after a call, and would slow the next library.
_SETTLE = 0.15


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def once(call: Call) -> tuple[Any, float]:
    """Return the result of `call` and its time in seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    if on_gpu():
        import torch

        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def briefly(call: Call, seconds: float = 2 * _SETTLE) -> tuple[Any, float]:
    """Like `once`, with the best time in `seconds`: by default, enough for threads to settle."""
    end = time.perf_counter() + seconds
    result, best = once(call)
    while time.perf_counter() < end:
        best = min(best, once(call)[1])
    return result, best


def side_by_side(calls: Mapping[str, Call], rounds: int = 5) -> dict[str, float]:
    """Return each call's best time. They take turns, so that all see the same background load."""
    best = dict.fromkeys(calls, math.inf)
    for turn in range(rounds):
        for name, call in calls.items():
            if turn > 1 and best[name] > max(2, 4 * min(best.values())):
                continue
            time.sleep(0 if on_gpu() else _SETTLE)
            best[name] = min(best[name], briefly(call, 0.1)[1])
    return best


@dataclasses.dataclass
class Cold:
    """A first call in a new process."""

    first: float
    megabytes: float  # the peak above the level before the call, without file-backed pages
    total_megabytes: float
    result: Any


def in_new_process(prepare: Callable[..., Call], *args: Any) -> Cold:
    """Measure the call that `prepare(*args)` returns. Preparing is not measured."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(_cold, (prepare, args))


def _cold(prepare: Callable[..., Call], args: tuple[Any, ...]) -> Cold:
    call, process, done = prepare(*args), psutil.Process(), threading.Event()
    jax.devices()

    def used() -> float:
        info = process.memory_info()
        return (info.rss - getattr(info, "shared", 0)) / 1e6

    def watch() -> None:
        while not done.wait(0.01):
            levels.append(used())

    levels = [used()]
    threading.Thread(target=watch, daemon=True).start()
    result, first = once(call)
    levels.append(used())
    done.set()
    return Cold(first, max(levels) - levels[0], max(levels), jax.device_get(result))


def worst_error(values: Any, reference: np.ndarray) -> float:
    """Return the largest relative error of singular values, given in any order."""
    return float(np.max(abs(-np.sort(-on_host(values), -1) / reference - 1)))


def on_host(array: Any) -> np.ndarray:
    """Return any library's array as float64 NumPy."""
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array, float)


def geometric_mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.01 else f"{seconds * 1e3:.2g}"


def heading(title: str, columns: Sequence[str]) -> None:
    """Start a Markdown table."""
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def describe_machine() -> None:
    print(
        f"{os.cpu_count()} {platform.machine()} cores, JAX {jax.__version__} on "
        f"{jax.devices()[0].device_kind}, Python {platform.python_version()}"
    )
