"""Layers for Flax NNX."""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsvd._extras import needs_extra
from jsvd._layers.factored import apply_factors, checked_layer_rank, factor_kernel
from jsvd._layers.projection import Projection, initial_running, project, running_state
from jsvd._options import checked_rank
from jsvd._results import SVDState

with needs_extra("flax"):
    from flax import nnx

__all__ = ["LowRankLinear", "TruncatedSVD", "compress"]

_Model = TypeVar("_Model", bound=nnx.Module)


class TruncatedSVD(nnx.Module):
    """Project (..., n) activations onto their k leading directions.

    In training it decomposes each batch, with exact gradients, and keeps a running basis as
    `nnx.BatchStat` variables. In evaluation it projects onto that basis. The output coordinates
    are those closest to the running basis, so they are stable but not sorted by variance.

    Args:
        in_features: n.
        k: The number of output features.
        center: Subtract the mean.
        whiten: Give the outputs unit second moment and no correlation.
        momentum: The factor on the weight of all earlier batches, at each step.
        use_running_average: Whether to evaluate; `eval()`, `train()` and `nnx.view` set it.
        dtype: The type of the output. By default, that of the input.
        param_dtype: The type of the running statistics, widened to at least float32.
        axis_name: Inside `jax.shard_map`, the mesh axis over which the batch is split.
        rngs: Gives the basis before the first batch.

    Examples:
        >>> from flax import nnx
        >>> layer = jsvd.nnx.TruncatedSVD(8, 2, rngs=nnx.Rngs(0))
        >>> layer.eval()
        >>> layer(jnp.ones((4, 5, 8))).shape
        (4, 5, 2)
    """

    def __init__(
        self,
        in_features: int,
        k: int,
        *,
        center: bool = False,
        whiten: bool = False,
        momentum: float = 0.9,
        use_running_average: bool | None = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        axis_name: Hashable | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        running = initial_running(rngs.params(), in_features, k, param_dtype)
        self.running = nnx.Dict({name: nnx.BatchStat(value) for name, value in running.items()})
        self.in_features = in_features
        self.k = k
        self.center = center
        self.whiten = whiten
        self.momentum = momentum
        self.use_running_average = use_running_average
        self.dtype = dtype
        self.axis_name = axis_name

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Project `x`. Rows where `mask`, of shape (...), is false do not shape the subspace."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError("Set use_running_average in the constructor, the call or nnx.view.")
        options = Projection(self.center, self.whiten, self.momentum, self.dtype, self.axis_name)
        y, running = project(options, self._values(), x, mask, not use_running_average)
        if not use_running_average:
            for name, value in running.items():
                self.running[name][...] = value
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Switch the mode, for `nnx.view`.

        Args:
            use_running_average: Whether to evaluate.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def running_state(self) -> SVDState:
        """Return the running statistics as a state, with sorted components and their variances."""
        return running_state(self._values(), self.center)

    def _values(self) -> dict[str, Array]:
        return {name: variable[...] for name, variable in self.running.items()}


class LowRankLinear(nnx.Module):
    """A linear layer with the kernel `down @ up`, of shapes (in, rank) and (rank, out).

    Args:
        in_features: The input size, or one size for each entry of `axis`.
        out_features: The output size, or a shape.
        rank: The inner size.
        axis: The input axes to contract, as in `nnx.LinearGeneral`.
        use_bias: Whether to add a bias.
        dtype: The type of the computation. By default, that of the input and parameters.
        param_dtype: The type of the parameters.
        precision: As in `jax.lax.dot_general`.
        rngs: Gives the initial factors, whose product has the scale of `nnx.Linear`'s kernel.

    Examples:
        >>> from flax import nnx
        >>> layer = jsvd.nnx.LowRankLinear(64, 32, 4, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((10, 64))).shape
        (10, 32)
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        rank: int,
        *,
        axis: int | Sequence[int] = -1,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        inputs, outputs, self.axis = map(_as_tuple, (in_features, out_features, axis))
        if len(inputs) != len(self.axis):
            raise ValueError(f"in_features={inputs} needs one size for each of axis={self.axis}.")
        self.rank = checked_layer_rank(rank, inputs, outputs)
        draw = jax.nn.initializers.lecun_normal()
        down = draw(rngs.params(), (math.prod(inputs), rank), param_dtype)
        up = draw(rngs.params(), (rank, math.prod(outputs)), param_dtype)
        self.down = nnx.Param(down.reshape(*inputs, rank))
        self.up = nnx.Param(up.reshape(rank, *outputs))
        self.bias = nnx.data(nnx.Param(jnp.zeros(outputs, param_dtype)) if use_bias else None)
        self.in_features = in_features if isinstance(in_features, int) else inputs
        self.out_features = out_features if isinstance(out_features, int) else outputs
        self.dtype = dtype
        self.precision = precision
        self.batch_axes = 0
        self.preferred_element_type: Any = None

    @classmethod
    def from_linear(cls, layer: nnx.Linear | nnx.LinearGeneral, rank: int) -> Self:
        """Return a layer whose kernel is the best rank-`rank` approximation of `layer`'s."""
        if not isinstance(layer, nnx.Linear | nnx.LinearGeneral):
            raise TypeError(
                f"layer must be an nnx.Linear or nnx.LinearGeneral, got {type(layer).__name__}. "
                "For a whole model, use jsvd.nnx.compress."
            )
        inputs, outputs = _as_tuple(layer.in_features), _as_tuple(layer.out_features)
        down, up = factor_kernel(layer.kernel[...], rank, len(inputs), len(outputs))
        new = nnx.eval_shape(
            lambda: cls(
                layer.in_features,
                layer.out_features,
                rank,
                axis=getattr(layer, "axis", -1),
                dtype=layer.dtype,
                precision=layer.precision,
                rngs=nnx.Rngs(0),
            )
        )
        new.down, new.up = nnx.Param(down), nnx.Param(up)
        new.bias = nnx.data(None if layer.bias is None else nnx.Param(jnp.copy(layer.bias[...])))
        new.batch_axes = len(getattr(layer, "batch_axis", ()))
        new.preferred_element_type = layer.preferred_element_type
        return new

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        """Apply the layer."""
        params = {"down": self.down[...], "up": self.up[...]}
        if self.bias is not None:
            params["bias"] = self.bias[...]
        return apply_factors(
            inputs,
            params,
            self.dtype,
            self.precision,
            self.axis,
            self.batch_axes,
            preferred_element_type=self.preferred_element_type,
            out_sharding=out_sharding,
        )


def compress(model: _Model, rank: int, *, filter: nnx.filterlib.Filter = ...) -> _Model:
    """Return a copy of `model` with `LowRankLinear` layers wherever they save parameters.

    It replaces `nnx.Linear` and `nnx.LinearGeneral`, and so the projections in attention. A shared
    layer stays shared. It leaves alone what a replacement would change in other ways: subclasses,
    layers with their own `dot_general`, and kernels that another module also holds.

    Args:
        model: Any NNX module. It is not changed, and shares no arrays with the copy.
        rank: The rank of each new layer.
        filter: An NNX filter over paths and layers, such as `nnx.PathContains("encoder")` or a
            function of both. By default, every layer.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(30, 20, rngs=nnx.Rngs(0)))
        >>> type(jsvd.nnx.compress(model, 3).layers[0]).__name__
        'LowRankLinear'
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}.")
    rank = checked_rank(rank, 2**31 - 1, "the largest index", "rank")
    selected = nnx.filterlib.to_predicate(filter)
    # Fresh arrays, since a training step may donate those of the copy.
    model = nnx.clone(model, arrays=True)
    holders = collections.Counter(
        id(value) for _, module in nnx.iter_modules(model) for value in vars(module).values()
    )

    def replace(path: tuple[Any, ...], node: Any) -> Any:
        if not (_is_plain_linear(node) and holders[id(node.kernel)] == 1 and selected(path, node)):
            return node
        m, n = (math.prod(_as_tuple(size)) for size in (node.in_features, node.out_features))
        if rank * (m + n) >= m * n:
            return node
        new = LowRankLinear.from_linear(node, rank)
        new.bias = nnx.data(node.bias)
        return new

    return nnx.recursive_map(replace, model)


def _is_plain_linear(node: Any) -> bool:
    return (
        type(node) in (nnx.Linear, nnx.LinearGeneral)
        and node.dot_general in (None, lax.dot_general)
        and getattr(node, "dot_general_cls", None) is None
    )


def _as_tuple(sizes: Any) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
