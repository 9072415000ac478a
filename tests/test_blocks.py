"""`fit_blocks`."""

import itertools

import chex
import numpy as np
import pytest
import scipy.sparse

import jsvd

from oracles import check_state, compilations, decaying, gaussian, planted, random_sparse, reference

SHAPE, K = (300, 30), 4


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr("jsvd._operators.source._TILE_ENTRIES", 64 * SHAPE[1])


def cut(X, *edges):
    """Return a source of blocks of `X`, which counts its passes."""

    def source():
        source.passes += 1
        return (X[a:b] for a, b in itertools.pairwise([0, *edges, X.shape[0]]))

    source.passes = 0
    return source


@pytest.mark.parametrize("center", [False, True])
def test_meets_the_contract(center):
    graded = planted(np.logspace(0, -10, 8), SHAPE)
    for X in decaying(SHAPE), graded, gaussian(*SHAPE) + 1000, np.zeros(SHAPE, np.float32):
        check_state(X, jsvd.fit_blocks(cut(X, 1, 1, 8, 200), K, center=center), center)
    X = decaying(SHAPE)
    state = jsvd.fit_blocks(X * np.float32(1e-20), K, center=center)
    np.testing.assert_allclose(state.components, reference(X - center * X.mean(0), K)[2], atol=1e-4)


def test_memmap_gives_the_state_of_fit(tmp_path):
    np.save(tmp_path / "X.npy", X := decaying(SHAPE))
    state, expected = jsvd.fit_blocks(np.load(tmp_path / "X.npy", "r"), K), jsvd.fit(X, K)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, expected)
    chex.assert_trees_all_close(state.replace(info=0), expected.replace(info=0), atol=1e-4)


def test_few_passes_and_no_compilation_per_block():
    X = decaying(SHAPE)
    jsvd.fit_blocks(X, K)
    source = cut(X, *np.cumsum(np.arange(1, 24)))
    with compilations() as compiled:
        jsvd.fit_blocks(source, K)
    assert (len(compiled), source.passes) == (0, 3)


def test_reader_that_reuses_its_buffer():
    X, buffer = decaying(SHAPE), np.empty((4, SHAPE[1]), np.float32)

    def source():
        for block in np.split(X, 75):
            buffer[:] = block
            yield buffer

    check_state(X, jsvd.fit_blocks(source, K))


def test_wide_sparse_blocks():
    X = random_sparse((256, 400), 0.05) @ scipy.sparse.diags_array(np.arange(1, 401) ** -0.5)
    source = cut(X.tocsr(), 100)
    check_state(X, jsvd.fit_blocks(source, K, center=True), True, implicit=True)
    assert source.passes <= 10


def test_mixed_blocks():
    X = random_sparse(SHAPE, 0.3)
    blocks = [X[:100].toarray(), jsvd.sparse(X[100:150]), X[150:].tocoo()]
    check_state(X, jsvd.fit_blocks(lambda: blocks, K))


def test_wide_dense_blocks(monkeypatch):
    monkeypatch.setattr("jsvd._solvers.choose._WIDEST_STREAMED_GRAM", 100)
    X = decaying((256, 400))
    check_state(X, jsvd.fit_blocks(X, K))


def test_errors_name_the_cause():
    X, seeds = decaying(SHAPE), itertools.count()
    spent = iter([X])
    mistakes = {
        "one-shot iterator, but": iter([X]),
        "returns a one-shot iterator": lambda: spent,
        r"Block 1 has shape \(300, 29\)": lambda: [X, X[:, 1:]],
        r"Block 0 has shape \(30,\)": lambda: X,
        "rows 256 to 319 contains NaN": lambda: [X, X * np.nan],
        "changed between passes.*other values": lambda: [decaying(SHAPE, seed=next(seeds))],
        "changed between passes.*rows in place of": lambda: [X[next(seeds) :]],
        "no rows": lambda: [],
        "pass lambda: blocks": [X],
        "k must be from 1 to 3": X[:, :3],
    }
    for message, source in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=message):
            jsvd.fit_blocks(source, K)


def test_progress_shows_on_a_terminal_only(capsys, monkeypatch):
    jsvd.fit_blocks(decaying(SHAPE), K)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    jsvd.fit_blocks(decaying(SHAPE), K)
    assert "jsvd pass 3" in capsys.readouterr().err
