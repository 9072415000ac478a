"""Keeps LAPACK's threads out of XLA's way during a plain call on the CPU.

JAX takes its small factorisations from SciPy's OpenBLAS. After one of order 64 or more, OpenBLAS's
worker threads spin for about 0.1 s, which halves the speed of the products that follow. At these
sizes the threads gain nothing, so they are switched off while a solver runs and then restored, as
scikit-learn does for its own loops. Traced calls are left alone.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jsvd._mesh import on_mesh
from jsvd._pytree import is_traced

_T = TypeVar("_T")

_lock = threading.Lock()
_running = 0
_restore = contextlib.ExitStack()


def decompose(f: Callable[..., _T], layout: Callable[[], object], *args: Any) -> _T:
    """Return `on_mesh(f, layout, *args)` for a compiled `f` that holds a solver."""
    if is_traced(args) or jax.default_backend() != "cpu":
        return on_mesh(f, layout, *args)
    with serial_lapack():
        return jax.block_until_ready(on_mesh(f, layout, *args))


@contextlib.contextmanager
def serial_lapack() -> Iterator[None]:
    """Limit OpenBLAS to one thread, until the last of any overlapping uses ends."""
    global _running
    with _lock:
        if not _running:
            for library in _libraries():
                _restore.callback(library.set_num_threads, library.num_threads)
                library.set_num_threads(1)
        _running += 1
    try:
        yield
    finally:
        with _lock:
            _running -= 1
            if not _running:
                _restore.close()


@functools.cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  (loads the library, so that the controller finds it)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas").lib_controllers
