"""Latent semantic analysis: topics, explained variance, and the documents nearest to a query.

By default the documents are the docstrings of Python's standard library.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.feature_extraction.text import TfidfVectorizer

import jsvd

SUFFIXES = (".txt", ".md", ".rst")


def library_docstrings() -> dict[str, str]:
    """Return the longer docstrings of the standard library's modules, without importing them."""
    documents = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                text = ast.get_docstring(node) or ""
                if len(text.split()) >= 10:
                    documents[f"{path.name}:{node.lineno} {node.name}"] = text
    return documents


def read_folder(folder: Path) -> dict[str, str]:
    """Return each UTF-8 text file under `folder` as one document."""
    documents = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in SUFFIXES and path.is_file():
            try:
                text = path.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            if "\0" in text:
                raise ValueError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
            documents[str(path.relative_to(folder))] = text
    if len(documents) < 2:
        raise ValueError(f"{folder} must hold two or more {', '.join(SUFFIXES)} files.")
    return documents


def cosines(Z: Array, z: Array) -> Array:
    """Return the cosine between each row of `Z` and `z`; 0 for an empty document."""
    return jnp.nan_to_num(Z @ z / (jnp.linalg.norm(Z, axis=1) * jnp.linalg.norm(z)))


def plot_spectrum(state: jsvd.SVDState, path: Path) -> None:
    """Save the singular values and the variance explained so far, to help choose k."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    index = np.arange(1, len(state.singular_values) + 1)
    left.plot(index, state.singular_values, ".-")
    left.set(xlabel="component", ylabel="singular value", ylim=0)
    right.plot(index, 100 * np.cumsum(state.explained_variance_ratio), ".-")
    right.set(xlabel="components kept (k)", ylabel="variance explained (%)", ylim=0)
    figure.savefig(path, dpi=120)


def analyse(documents: dict[str, str], k: int, query: str, plot: Path | None) -> None:
    """Fit the documents, and print what was found."""
    tfidf = TfidfVectorizer(
        stop_words="english", token_pattern=r"\b[^\W\d_]{2,}\b", sublinear_tf=True, dtype=np.float32
    )
    X = tfidf.fit_transform(documents.values())
    k = min(k, *X.shape)
    state, Z = jsvd.fit_transform(X, k)

    ratios, words = np.asarray(state.explained_variance_ratio), tfidf.get_feature_names_out()
    print(f"{X.shape[0]} documents, {X.shape[1]} words")
    print(f"{k} topics explain {ratios.sum():.1%} of the variance\n")
    for i, weights in enumerate(np.asarray(state.components[:10])):
        print(f"topic {i + 1:2} {ratios[i]:6.2%}  {' '.join(words[np.argsort(-weights)[:8]])}")
    if plot:
        plot_spectrum(state, plot)

    counts = tfidf.transform([query])
    if not counts.nnz:
        print(f"\nNo word of {query!r} is in the documents. Give another with --query.")
        return
    print(f"\nNearest to {query!r}:")
    scores, names = np.asarray(cosines(Z, jsvd.transform(state, counts)[0])), list(documents)
    for i in np.argsort(-scores, kind="stable")[:5]:
        # The repr keeps any control characters in a user's text from reaching the terminal.
        print(f"{scores[i]:6.2f}  {names[i]!r}: {' '.join(documents[names[i]].split())[:60]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="UTF-8 .txt, .md or .rst files")
    parser.add_argument("-k", type=int, default=100, help="the number of topics (100)")
    parser.add_argument("--query", default="read a compressed archive file")
    parser.add_argument("--plot", type=Path, help="save the spectrum to this image file")
    args = parser.parse_args()
    try:
        documents = read_folder(args.folder) if args.folder else library_docstrings()
        analyse(documents, args.k, args.query, args.plot)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
