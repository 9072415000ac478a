"""The scikit-learn estimator."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import decomposition
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from jsvd.sklearn import TruncatedSVD

from oracles import compilations, decaying, random_sparse

X = decaying((60, 30), dtype=np.float64)


def test_check_estimator():
    results = check_estimator(TruncatedSVD(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("data", [X, random_sparse((60, 30), dtype=float), (100 * X).astype(int)])
def test_matches_arpack_in_float64(data):
    ours = TruncatedSVD(4, n_iter=0, n_oversamples=1, tol=0.5, random_state=0)
    peer = decomposition.TruncatedSVD(4, algorithm="arpack")
    Z = ours.fit_transform(data)
    assert (type(Z), Z.dtype, Z.flags.writeable) == (np.ndarray, np.float64, True)
    np.testing.assert_allclose(Z, peer.fit_transform(data.astype(float)), atol=1e-9)
    assert vars(ours).keys() == vars(peer).keys()
    for name in (name for name in vars(peer) if name.endswith("_")):
        np.testing.assert_allclose(getattr(ours, name), getattr(peer, name), atol=1e-9)
    assert not jax.config.jax_enable_x64


def test_frames_pipelines_and_pickles():
    frame = pd.DataFrame(X).add_prefix("x")
    model = pickle.loads(pickle.dumps(TruncatedSVD(4).set_output(transform="pandas").fit(frame)))
    assert list(model.transform(frame).columns) == [f"truncatedsvd{i}" for i in range(4)]
    assert list(model.feature_names_in_) == list(frame.columns)
    grid = {"truncatedsvd__n_components": [1, 30]}
    search = GridSearchCV(make_pipeline(TruncatedSVD(), Ridge(1e-9)), grid, cv=2).fit(X, X[:, 0])
    assert search.best_params_ == {"truncatedsvd__n_components": 30}


def test_transform_never_compiles():
    model = TruncatedSVD(4).fit(X)
    with compilations() as compiled:
        for rows in 1, 2, 9:
            np.testing.assert_allclose(model.transform(X[:rows]), X[:rows] @ model.components_.T)
    assert not compiled


@pytest.mark.parametrize(
    "argument",
    [{"algorithm": "lu"}, {"n_iter": -1}, {"n_components": 1.5}, {"n_components": 31}, {"tol": -1}],
)
def test_arguments_are_validated(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        TruncatedSVD(**argument).fit(X)
