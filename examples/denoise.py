"""Denoise digits by shrinking each image's singular values, with a learned threshold.

Every training step holds a vmapped batch of 128 decompositions, and differentiates through them.
"""

import jax
import jax.numpy as jnp
from digits import X_TEST, train
from flax import nnx
from jax import Array

import jsvd

NOISE, RANK = 0.3, 5


class Denoiser(nnx.Module):
    def __init__(self) -> None:
        # What the images share is taken out first, so its gradient passes through the SVD.
        self.background = nnx.Param(jnp.zeros((8, 8)))
        self.threshold = nnx.Param(jnp.zeros(()))
        self.rngs = nnx.Rngs(noise=0)

    def __call__(self, images: Array) -> Array:
        def shrink(image: Array) -> Array:
            return jsvd.spectral_map(lambda s: nnx.relu(s - self.threshold[...]), image, RANK)

        return jax.vmap(shrink)(images - self.background[...]) + self.background[...]


def squared_error(model: Denoiser, pixels: Array, labels: Array | None = None) -> Array:
    clean = pixels.reshape(-1, 8, 8)
    noisy = clean + NOISE * jax.random.normal(model.rngs.noise(), clean.shape)
    return jnp.mean((model(noisy) - clean) ** 2)


def run(steps: int = 600) -> tuple[float, float, float]:
    """Return the held-out RMS error before and after training, and the threshold."""
    model = Denoiser()
    before = float(squared_error(model, X_TEST)) ** 0.5
    train(model, steps, loss=squared_error)
    return before, float(squared_error(model, X_TEST)) ** 0.5, float(model.threshold[...])


if __name__ == "__main__":
    before, after, threshold = run()
    print(f"RMS error: noisy {NOISE:.3f}, rank {RANK} {before:.3f}, trained {after:.3f}")
    print(f"Learned threshold: {threshold:.2f}")
