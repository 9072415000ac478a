"""A digit classifier with an SVD bottleneck, beside two simpler bottlenecks."""

import jax
import jax.numpy as jnp
import numpy as np
from digits import X_TEST, accuracy, train
from flax import nnx
from jax import Array

import jsvd

HIDDEN, K, STEPS, SEEDS = 64, 12, 500, range(5)
KINDS = "SVD layer", "stopped gradient", "random projection"


class Classifier(nnx.Module):
    def __init__(self, kind: str, rngs: nnx.Rngs) -> None:
        self.kind = kind
        self.encode = nnx.Linear(64, HIDDEN, rngs=rngs)
        self.project = jsvd.nnx.TruncatedSVD(HIDDEN, K, center=True, rngs=rngs)
        self.classify = nnx.Linear(K, 10, rngs=rngs)

    def hidden(self, x: Array) -> Array:
        return nnx.gelu(self.encode(x))

    def __call__(self, x: Array) -> Array:
        h = self.hidden(x)
        if self.kind == "SVD layer":
            return self.classify(self.project(h))
        if self.kind == "stopped gradient":  # follow the subspace, but treat it as a constant
            self.project(jax.lax.stop_gradient(h))
        # A layer that never sees a training batch keeps its random basis.
        return self.classify(self.project(h, use_running_average=True))


def run(kind: str, seed: int) -> tuple[float, float, float]:
    """Return the held-out accuracy in both modes, and the share of the best variance captured."""
    model = Classifier(kind, nnx.Rngs(seed))
    if not jnp.isfinite(train(model, STEPS, seed)).all():
        raise FloatingPointError("The loss is not finite.")
    training = accuracy(model)
    model.eval()
    h = model.hidden(X_TEST)
    best = jsvd.fit(h, K, center=True).explained_variance.sum()
    return accuracy(model), training, float(model.project(h).var(0).sum() / best)


def main() -> None:
    print(f"{'':18} evaluation (worst seed)  training mode  leading variance kept")
    for kind in KINDS:
        evaluation, training, variance = np.transpose([run(kind, seed) for seed in SEEDS])
        print(
            f"{kind:18} {evaluation.mean():10.1%} ({evaluation.min():.1%})"
            f"{training.mean():20.1%}{variance.mean():23.1%}"
        )


if __name__ == "__main__":
    main()
