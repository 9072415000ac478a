"""Penalise the leading singular values of a network's Jacobian, without forming it."""

import jax
import jax.numpy as jnp
from jax import Array

import jsvd

INPUTS, HIDDEN, OUTPUTS = 100, 128, 80
Params = tuple[Array, Array]


def network(params: Params, x: Array) -> Array:
    return jnp.tanh(x @ params[0]) @ params[1]


def leading_gains(params: Params, x: Array) -> Array:
    """Return the three largest factors by which the network stretches a change of `x`."""
    _, jacobian_times = jax.linearize(lambda x: network(params, x), x)
    return jsvd.svdvals(jsvd.operator(jacobian_times, (OUTPUTS, INPUTS)), 3)


def draw(seed: int) -> Params:
    a, b = jax.random.split(jax.random.key(seed))
    first = jax.random.normal(a, (INPUTS, HIDDEN)) / INPUTS**0.5
    return first, jax.random.normal(b, (HIDDEN, OUTPUTS)) / HIDDEN**0.5


@jax.jit
def run(penalty: float) -> tuple[Array, Array]:
    """Imitate a random network. Return the final error, and the largest gain at a new input."""
    X = jax.random.normal(jax.random.key(2), (513, INPUTS))
    X, unseen = X[1:], X[0]

    def error(params: Params) -> Array:
        return jnp.mean((network(params, X) - network(draw(1), X)) ** 2)

    def step(params: Params, x: Array) -> tuple[Params, None]:
        gradient = jax.grad(lambda p: error(p) + penalty * jnp.sum(leading_gains(p, x) ** 2))(
            params
        )
        return jax.tree.map(lambda p, g: p - 5 * g, params, gradient), None

    params, _ = jax.lax.scan(step, draw(0), X)
    return error(params), leading_gains(params, unseen)[0]


if __name__ == "__main__":
    for penalty in 0.0, 0.003:
        error, gain = run(penalty)
        print(f"penalty {penalty}: squared error {error:.3f}, largest gain {gain:.2f}")
