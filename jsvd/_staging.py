"""Steps of a solver that do not touch the matrix, and so can be traced once for many matrices."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_P = ParamSpec("_P")
_T = TypeVar("_T")


def staged(*static: str) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Like `jax.jit` with these `static` arguments, also where compilation is switched off.

    Inside a larger program it only saves tracing. In `fit_blocks`, whose loops run in Python, it
    compiles one program in place of one for each operation.
    """

    def decorate(f: Callable[_P, _T]) -> Callable[_P, _T]:
        compiled = jax.jit(f, static_argnames=static, inline=True)

        @functools.wraps(f)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            with jax.disable_jit(False):
                return compiled(*args, **kwargs)

        return call

    return decorate
