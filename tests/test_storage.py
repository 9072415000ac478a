"""States and layers survive pickle and Orbax, and stored ones keep opening."""

import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jsvd

from oracles import check_state

X = np.arange(40.0).reshape(8, 5) ** 2 % 7
STORED = Path(__file__).parent / "stored" / "state-format-1.pickle"


@pytest.fixture
def round_trip(tmp_path):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()

    def through_orbax(tree, like):
        checkpointer.save(tmp_path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(tmp_path / "checkpoint", like)

    return through_orbax


def test_pickle():
    for tree in jsvd.fit(X, 5, center=True), jsvd.svd(X, 5):
        chex.assert_trees_all_equal(pickle.loads(pickle.dumps(tree)), tree)


def test_format_1_opens_and_continues():
    state = pickle.loads(STORED.read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jsvd.empty_state(5, 5))
    assert vars(state).keys() == vars(jsvd.empty_state(5, 5)).keys()
    assert vars(state.history).keys() == vars(jsvd.empty_state(5, 5).history).keys()
    check_state(np.r_[X, 2 * X], jsvd.update(state, 2 * X), center=True)


def test_orbax_state(round_trip):
    state = jsvd.fit(X, 5, center=True)
    chex.assert_trees_all_equal(round_trip(state, jsvd.empty_state(5, 5)), state)


def test_orbax_layers(round_trip):
    nnx = pytest.importorskip("flax.nnx")

    def model(seed):
        rngs = nnx.Rngs(seed)
        layers = jsvd.nnx.TruncatedSVD(5, 2, rngs=rngs), jsvd.nnx.LowRankLinear(2, 3, 1, rngs=rngs)
        return nnx.Sequential(*layers)

    def variables(seed):
        return jsvd.linen.TruncatedSVD(2, True).init(jax.random.key(seed), X)

    trained, fresh = model(0), model(1)
    trained(X)
    restored = round_trip(
        {"nnx": nnx.state(trained), "linen": variables(0)},
        {"nnx": nnx.state(fresh), "linen": variables(1)},
    )
    nnx.update(fresh, restored["nnx"])
    np.testing.assert_array_equal(fresh(X[::-1]), trained(X[::-1]))
    chex.assert_trees_all_equal(restored["linen"], variables(0))
    # The names are format 1.
    layers = restored["nnx"]["layers"]
    assert " ".join(sorted(layers[1])) == "bias down up"
    assert " ".join(sorted(layers[0]["running"])) == (
        "basis column_mean components count_error explained_variance explained_variance_ratio mean "
        "mean_error n_samples singular_values spare_components spare_ratio spare_values spread"
    )
