"""The keyword options that every decomposition takes, and the checks on its arguments."""

from collections.abc import Hashable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsvd._pytree import is_traced, pytree, static
from jsvd._results import SVDResult, SVDState


class Options(TypedDict, total=False):
    """Keyword options of every function that decomposes. Each is `None` by default.

    Attributes:
        key: A PRNG key for the random start. The default is fixed, so results repeat.
        tol: The residual to reach, relative to the singular value: by default 1e-4 in single
            precision and 1e-8 in double.
        max_steps: A limit on the work; a step costs about as much as one power iteration on k
            vectors. If you set it, running out returns the best estimate with
            `info.converged == False`. If you do not, running out is an error.
        init: An earlier state or result to start from, when `max_steps` is below 30. With more
            steps, or an empty state, the solver starts cold.
        axis_name: Inside `jax.shard_map`, the mesh axis over which the rows are split.
    """

    key: Array | None
    tol: float | Array | None
    max_steps: int | Array | None
    init: SVDState | SVDResult | None
    axis_name: Hashable | None


@pytree
class Settings:
    """Checked options, in the form that passes into a compiled function."""

    k: int = static()
    key: Array | None = None
    tol: Any = None
    max_steps: Any = None
    init: Array | None = None  # (any count, n)


def settings_for(shape: tuple[int, int], k: object, options: Options) -> Settings:
    """Check `k` and `options` against a matrix of `shape`."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"Unknown option {unknown[0]!r}. The solver's options are {known}.")
    (m, n), axis_name = shape, options.get("axis_name")
    if axis_name is not None:
        m *= _axis_size(axis_name)
    tol, max_steps = options.get("tol"), options.get("max_steps")
    check_scalar("tol", tol, "iuf", lambda x: 0 <= x < 1, "a number from 0 up to 1")
    check_scalar("max_steps", max_steps, "iu", lambda x: 0 < x < 2**31, "a positive int32")
    k = checked_rank(k, min(m, n), f"the smaller side of X, which is {m} x {n}")
    key, init = _checked_key(options.get("key")), _start(options, n)
    # A warm start is of use only if steps are limited.
    return Settings(k, key, tol, max_steps, None if max_steps is None else init)


def is_integer(x: object) -> bool:
    """Tell whether `x` is a Python or NumPy integer."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def checked_rank(k: Any, most: int, reason: str, name: str = "k") -> int:
    """Return `k` as an `int`, if it is one from 1 to `most`."""
    if is_traced(k):
        raise TypeError(
            f"{name} sets the shape of the result, so it cannot be traced, but got {k}. Close "
            f"over it, or mark it static: jax.jit(f, static_argnames={name!r})."
        )
    if not is_integer(k):
        raise TypeError(f"{name} must be a Python or NumPy integer, got {k!r}.")
    if not 1 <= k <= most:
        raise ValueError(f"{name} must be from 1 to {most} ({reason}), got {k}.")
    return int(k)


def check_scalar(name: str, value: Any, kinds: str, is_valid: Any, wanted: str) -> None:
    """Check the type of an optional scalar, and its value unless it is traced."""
    if value is None:
        return
    array = value if isinstance(value, Array) else np.asarray(value)
    if array.ndim or array.dtype.kind not in kinds:
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    if not is_traced(value) and not is_valid(np.asarray(value)):
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")


def check_flag(name: str, value: object) -> None:
    """Check an option that selects the program to compile."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, and static under jit; got {value!r}.")


def checked_weights(weights: Any, m: int, dtype: np.dtype[Any]) -> Any:
    """Return `weights` as one real number for each of `m` rows."""
    if weights is None:
        return None
    if not isinstance(weights, Array):
        weights = np.asarray(weights)
    if weights.shape != (m,):
        raise ValueError(f"weights must have shape ({m},), one for each row; got {weights.shape}.")
    if weights.dtype.kind not in "biufV":
        raise TypeError(f"weights must be real numbers, got dtype {weights.dtype}.")
    weights = weights.astype(np.finfo(dtype).dtype)
    valid = ((weights >= 0) & (weights < np.inf)).all()
    if not is_traced(valid) and not valid:
        raise ValueError(
            f"weights must be finite and not negative, but they range from {weights.min()} to "
            f"{weights.max()}. Use 0 to leave a row out."
        )
    return weights


def check_state(state: object, name: str = "state") -> None:
    """Check that `state` is one fitted state."""
    if not isinstance(state, SVDState):
        raise TypeError(
            f"{name} must be an SVDState from jsvd.fit or jsvd.empty_state, got "
            f"{type(state).__name__}. The state comes first, then the data."
        )
    _check_single(state.components, name)


def _check_single(components: Array, name: str) -> None:
    if components.ndim != 2:
        raise ValueError(
            f"{name} is a stack from vmap: its components have shape {components.shape}. Use it "
            f"under jax.vmap, or pick one with jax.tree.map(lambda x: x[i], {name})."
        )


def _axis_size(axis_name: Any) -> int:
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not a mapped axis here. Use it inside jax.shard_map; "
            "a sharded array needs no axis_name."
        ) from None


def _checked_key(key: Any) -> Array | None:
    if key is None:
        return None
    if hasattr(key, "dtype"):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else key.ndim == 1 and key.dtype == np.uint32:
            checked: Array = key
            return checked
    raise TypeError(f"key must be one PRNG key, such as jax.random.key(0); got {key!r}.")


def _start(options: Options, n: int) -> Array | None:
    init = options.get("init")
    if init is None:
        return None
    if not isinstance(init, SVDState | SVDResult):
        raise TypeError(f"init must be an SVDState or an SVDResult, got {type(init).__name__}.")
    components = init.components if isinstance(init, SVDState) else init.Vt
    _check_single(components, "init")
    if components.shape[1] != n:
        raise ValueError(
            f"init has {components.shape[1]} features, but X has {n}. Pass a result for a matrix "
            "of the same width."
        )
    return components
