"""Layers for Flax Linen."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsvd._extras import needs_extra
from jsvd._layers.factored import apply_factors, checked_layer_rank, factor_kernel
from jsvd._layers.projection import Projection, initial_running, project

with needs_extra("flax"):
    from flax import linen as nn

__all__ = ["LowRankDense", "TruncatedSVD"]


class TruncatedSVD(nn.Module):
    """Project (..., n) activations onto their k leading directions.

    It is [`jsvd.nnx.TruncatedSVD`][jsvd.nnx.TruncatedSVD], with the same options, under the
    conventions of `nn.BatchNorm`: the running basis is in the `batch_stats` collection, `init`
    leaves it unchanged, and `use_running_average` is given either here or in the call.

    Examples:
        >>> layer = jsvd.linen.TruncatedSVD(2, use_running_average=True)
        >>> variables = layer.init(jax.random.key(0), jnp.ones((4, 8)))
        >>> layer.apply(variables, jnp.ones((4, 8))).shape
        (4, 2)
    """

    k: int
    use_running_average: bool | None = None
    center: bool = False
    whiten: bool = False
    momentum: float = 0.9
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    axis_name: Hashable | None = None

    @nn.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Project `x`. Rows where `mask`, of shape (...), is false do not shape the subspace."""
        evaluate = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        running = self.variable(
            "batch_stats",
            "running",
            lambda: initial_running(self.make_rng("params"), x.shape[-1], self.k, self.param_dtype),
        )
        # `init` runs outside any mapped axis.
        axis_name = None if self.is_initializing() else self.axis_name
        options = Projection(self.center, self.whiten, self.momentum, self.dtype, axis_name)
        y, new = project(options, dict(running.value), x, mask, not evaluate)
        if not evaluate and not self.is_initializing():
            running.value = new
        return y


class LowRankDense(nn.Module):
    """A dense layer with the kernel `down @ up`, of shapes (in, rank) and (rank, features).

    The other options are those of `nn.Dense`.

    Examples:
        >>> params = jsvd.linen.LowRankDense.params_from_dense({"kernel": jnp.ones((6, 4))}, 1)
        >>> layer = jsvd.linen.LowRankDense(4, 1, use_bias=False)
        >>> layer.apply({"params": params}, jnp.ones(6)).round()
        Array([6., 6., 6., 6.], dtype=float32)
    """

    features: int
    rank: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Apply the layer."""
        n, draw = inputs.shape[-1], jax.nn.initializers.lecun_normal()
        rank = checked_layer_rank(self.rank, [n], [self.features])
        params = {
            "down": self.param("down", draw, (n, rank), self.param_dtype),
            "up": self.param("up", draw, (rank, self.features), self.param_dtype),
        }
        if self.use_bias:
            zeros = jax.nn.initializers.zeros
            params["bias"] = self.param("bias", zeros, (self.features,), self.param_dtype)
        return apply_factors(inputs, params, self.dtype, self.precision)

    @staticmethod
    def params_from_dense(params: Mapping[str, Any], rank: int) -> dict[str, Any]:
        """Convert the `kernel` and `bias` of an `nn.Dense` to this layer's, by truncated SVD."""
        if "kernel" not in params:
            raise ValueError(
                f"params has the keys {list(params)}, but no 'kernel'. Pass one layer's "
                "parameters, such as variables['params']['Dense_0']."
            )
        rest = dict(nn.unbox(params))
        down, up = factor_kernel(jnp.asarray(rest.pop("kernel")), rank)
        return {"down": down, "up": up, **rest}
