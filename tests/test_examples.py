"""The examples run, and show what they claim."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def load(name):
        if name in ("classify", "compress", "denoise"):
            pytest.importorskip("flax")
        return importlib.import_module(name)

    return load


@pytest.fixture
def run(example, monkeypatch, capsys):
    def main(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        example(name).main()
        return capsys.readouterr().out

    return main


def test_lsa_on_the_standard_library(run):
    nearest = run("lsa", "-k", 60).split("Nearest")[1]
    assert len(re.findall("zip|tarfile|lzma|bz2", nearest)) >= 3


def test_lsa_on_a_folder(run, tmp_path, capsys):
    texts = {"cat": "cats purr and cats sleep", "dog": "dogs bark \x1b[2J", "sea": "ships sail"}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8-sig")
    output = run("lsa", tmp_path, "--query", "sleep", "--plot", tmp_path / "spectrum.png")
    assert "1.00  'cat.txt'" in output
    assert "\x1b" not in output
    assert (tmp_path / "spectrum.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "old.txt").write_text("café", "latin-1")
    with pytest.raises(SystemExit):
        run("lsa", tmp_path)
    assert "old.txt is not UTF-8" in capsys.readouterr().err


def test_recommender_beats_its_baselines(run, example, tmp_path):
    output = run("recommend")
    recall, popularity, rmse, mean = map(float, re.findall(r"\d\.\d{3}", output))
    assert recall > 1.5 * popularity
    assert rmse < 0.95 * mean
    table = example("recommend").generated_ratings().rename(columns=str.title)
    table.to_csv(tmp_path / "ratings.csv", index=False, encoding="utf-8-sig")
    assert run("recommend", tmp_path / "ratings.csv") == output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user;item;rating\na;b;1", "separated by commas"),
        ("user,item,rating\na,b,1,5", "must name each column"),
        ("user,item,rating\n\na,b,five", "Line 3 .* needs a rating"),
        ("user,item,rating\na,b,1\na,b,2", "Line 3 .* second time"),
        ("user,item,rating\n,b,1", "no user"),
    ],
)
def test_bad_ratings_file(example, tmp_path, text, message):
    (tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        example("recommend").read_ratings(tmp_path / "ratings.csv")


def test_classifier(example):
    classify = example("classify")
    results = [classify.run("SVD layer", seed) for seed in classify.SEEDS]
    evaluation, training, variance = np.transpose(results)
    assert evaluation.min() >= 0.95
    assert abs(evaluation - training).max() <= 0.01
    assert variance.min() > 0.99


def test_compress(example, tmp_path):
    [(count, _, tuned)] = example("compress").run([8], tmp_path / "plot.png")
    assert count < 10_000
    assert tuned > 0.95
    assert (tmp_path / "plot.png").exists()


def test_denoiser(example):
    before, after, threshold = example("denoise").run(400)
    assert after < 0.8 * before
    assert threshold > 0.3


def test_jacobian_penalty(example):
    (_, free), (_, penalised) = (example("jacobian_penalty").run(p) for p in (0.0, 0.003))
    assert penalised < 0.8 * free


def test_completion(example):
    assert example("complete").run() < 1e-3
