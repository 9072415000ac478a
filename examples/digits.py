"""The data and the training loop that the Flax examples share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Loss = Callable[[Any, Array, Array], Array]

_images, _labels = load_digits(return_X_y=True)
X_TRAIN, X_TEST, Y_TRAIN, Y_TEST = map(
    jnp.asarray, train_test_split(_images / 16, _labels, random_state=0, stratify=_labels)
)
_ADAM = optax.adam(3e-3)


def cross_entropy(model: Any, x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


def accuracy(model: Any) -> float:
    """Return the share of held-out digits that a copy of `model` gets right."""
    return float(np.mean(np.argmax(nnx.clone(model)(X_TEST), 1) == np.asarray(Y_TEST)))


def train(model: nnx.Module, steps: int, seed: int = 0, loss: Loss = cross_entropy) -> Array:
    """Train `model` in place with Adam, on batches of 128 digits. Return each step's loss."""
    rows = np.random.default_rng(seed).integers(len(X_TRAIN), size=(steps, 128))
    graph, params, rest = nnx.graphdef(model), *nnx.state(model, nnx.Param, ...)
    (params, rest, _), losses = _train(graph, params, rest, rows, loss)
    nnx.update(model, params, rest)
    return losses


@jax.jit(static_argnums=(0, 4))
def _train(graph: Any, params: Any, rest: Any, rows: Array, loss: Loss) -> tuple[Any, Array]:
    def evaluate(params: Any, rest: Any, batch: Array) -> tuple[Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        return loss(model, X_TRAIN[batch], Y_TRAIN[batch]), nnx.state(model, nnx.Not(nnx.Param))

    def step(carry: Any, batch: Array) -> tuple[Any, Array]:
        params, rest, moments = carry
        (value, rest), gradient = jax.value_and_grad(evaluate, has_aux=True)(params, rest, batch)
        updates, moments = _ADAM.update(gradient, moments)
        return (optax.apply_updates(params, updates), rest, moments), value

    return jax.lax.scan(step, (params, rest, _ADAM.init(params)), rows)
