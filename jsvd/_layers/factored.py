"""A linear layer whose kernel is the product of two thin factors, `down` and `up`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsvd._options import checked_rank
from jsvd._svd import svd


def checked_layer_rank(rank: object, inputs: Sequence[int], outputs: Sequence[int]) -> int:
    """Check a rank against the feature shapes of a layer."""
    m, n = math.prod(inputs), math.prod(outputs)
    return checked_rank(rank, min(m, n), f"the smaller side of the {m} x {n} kernel", "rank")


def factor_kernel(
    kernel: Array, rank: int, in_axes: int = 1, out_axes: int = 1
) -> tuple[Array, Array]:
    """Split a kernel of shape (stack..., in..., out...) by its truncated SVD.

    Each factor takes the square roots of the singular values, so that both train at one rate.
    """
    stack = kernel.shape[: -in_axes - out_axes]
    inputs, outputs = kernel.shape[len(stack) : -out_axes], kernel.shape[-out_axes:]
    rank = checked_layer_rank(rank, inputs, outputs)
    downs, ups = [], []
    # A plain loop, so that a bad kernel raises in place of giving NaN.
    for matrix in kernel.reshape(-1, math.prod(inputs), math.prod(outputs)):
        U, s, Vt = svd(matrix, rank)
        downs.append(U * jnp.sqrt(s))
        ups.append(jnp.sqrt(s)[:, None] * Vt)
    return (
        jnp.stack(downs).reshape(*stack, *inputs, rank).astype(kernel.dtype),
        jnp.stack(ups).reshape(*stack, rank, *outputs).astype(kernel.dtype),
    )


def apply_factors(
    x: Array,
    params: Mapping[str, Array],
    dtype: Any,
    precision: Any,
    axis: Sequence[int] = (-1,),
    batch_axes: int = 0,
    **last_product: Any,
) -> Array:
    """Contract `axis` of `x` with `down`, then apply `up` and any `bias`.

    The first `batch_axes` axes of `x` and of the parameters are matched, as in `LinearGeneral`.
    """
    dtype = jnp.result_type(x, *params.values()) if dtype is None else dtype
    x, params = jax.tree.map(lambda a: jnp.asarray(a, dtype), (x, dict(params)))
    batch = tuple(range(batch_axes))
    axis = sorted(a % x.ndim for a in axis)
    inner = tuple(range(batch_axes, batch_axes + len(axis)))
    x = lax.dot_general(x, params["down"], ((axis, inner), (batch, batch)), precision)
    dimensions = ((x.ndim - 1,), (batch_axes,)), (batch, batch)
    y = lax.dot_general(x, params["up"], dimensions, precision, **last_product)
    if "bias" not in params:
        return y
    return y + jnp.expand_dims(params["bias"], tuple(range(batch_axes, x.ndim - 1)))
