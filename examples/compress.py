"""Compress a trained digit classifier, fine-tune it, and plot accuracy against size."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax
from digits import accuracy, train
from flax import nnx
from matplotlib.figure import Figure

import jsvd


def size(model: nnx.Module) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


def run(ranks: Sequence[int], plot: Path) -> list[tuple[int, float, float]]:
    """Return, for each rank, the parameter count and the accuracy before and after tuning."""
    rngs = nnx.Rngs(0)
    first, second = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, 256, rngs=rngs)
    model = nnx.Sequential(first, nnx.gelu, second, nnx.gelu, nnx.Linear(256, 10, rngs=rngs))
    train(model, 600)
    print(f"original {size(model):6} parameters, accuracy {accuracy(model):.1%}")

    results = []
    for rank in ranks:
        small = jsvd.nnx.compress(model, rank)
        before = accuracy(small)
        train(small, 300, seed=1)
        count, after = size(small), accuracy(small)
        print(f"rank {rank:3} {count:6} parameters, accuracy {before:.1%}, fine-tuned {after:.1%}")
        results.append((count, before, after))

    figure = Figure((6, 3.8), layout="constrained")
    axes = figure.subplots()
    counts, compressed, tuned = zip(*results, strict=True)
    axes.plot(counts, tuned, "o-", label="compressed and fine-tuned")
    axes.plot(counts, compressed, "o--", label="compressed")
    axes.plot(size(model), accuracy(model), "k*", markersize=10, label="original")
    axes.set(xlim=0, xlabel="parameters", ylabel="held-out accuracy")
    axes.legend()
    figure.savefig(plot, dpi=120)
    print(f"Saved {plot}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("compress.png"))
    run([4, 8, 16], parser.parse_args().plot)
