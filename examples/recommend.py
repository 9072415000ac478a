"""Recommend from a sparse user-item matrix, through its rank-k approximation.

Nothing of size users x items is made: scores exist for a bounded batch of users at a time.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse
from jax import Array
from scipy.sparse import csr_array

import jsvd

COLUMNS = ["user", "item", "rating"]
USERS_AT_ONCE = 64
NEIGHBOURS = 200


def generated_ratings(users: int = 600, items: int = 400) -> pd.DataFrame:
    """Draw ratings from six tastes. People mostly rate what they like, and what is popular."""
    rng = np.random.default_rng(0)
    tastes, traits = rng.standard_normal((users, 6)), rng.standard_normal((items, 6))
    popularity, tables = rng.standard_normal(items), []
    for user, taste in enumerate(tastes):
        liking = traits @ taste / 6**0.5
        seen = np.argsort(1.5 * liking + popularity + rng.gumbel(size=items))[-40:]
        stars = np.clip(np.round(2.3 + liking[seen] + 0.4 * rng.standard_normal(40)), 1, 5)
        tables.append(pd.DataFrame({"user": str(user), "item": seen.astype(str), "rating": stars}))
    return pd.concat(tables, ignore_index=True)


def read_ratings(path: Path) -> pd.DataFrame:
    """Read a comma-separated UTF-8 file with the columns user, item and rating."""
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, skip_blank_lines=False)
    except (UnicodeDecodeError, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{path} is not a comma-separated UTF-8 table: {error}") from None
    header = [name.strip().lower() for name in table.columns]
    if not isinstance(table.index, pd.RangeIndex) or any(header.count(c) != 1 for c in COLUMNS):
        raise ValueError(
            f"The first line of {path} must name each column, with user, item and rating among "
            f"them, separated by commas. It reads {list(table.columns)}."
        )
    table = table.set_axis(header, axis=1)[COLUMNS].fillna("").map(lambda x: " ".join(x.split()))
    table = table[(table != "").any(axis=1)]
    ratings = pd.to_numeric(table.rating, errors="coerce").astype(float)
    problems = {
        "has no user or no item": (table.user == "") | (table.item == ""),
        "needs a rating written like 3.5": ~np.isfinite(ratings),
        "rates an item a second time; keep one": table.duplicated(["user", "item"]),
    }
    for problem, rows in problems.items():
        if rows.any():
            row = rows.idxmax()
            raise ValueError(f"Line {row + 2} of {path} {problem}: {list(table.loc[row])}.")
    if len(table) < 10:
        raise ValueError(f"{path} has {len(table)} ratings. At least 10 are needed.")
    return table.assign(rating=ratings)


def unit_rows(Z: Array) -> Array:
    """Normalise each row, so that products are cosines."""
    return jnp.nan_to_num(Z / jnp.linalg.norm(Z, axis=-1, keepdims=True))


@dataclasses.dataclass(frozen=True)
class Recommender:
    """Rank-k embeddings of the users and items of a ratings matrix."""

    ratings: csr_array
    state: jsvd.SVDState
    users: Array  # (users, k); a user's denoised row is this times `state.components`
    means: np.ndarray  # each user's mean rating
    residuals: csr_array  # the ratings minus those means
    tastes: Array  # (users, k), unit rows from the residuals

    @classmethod
    def fit(cls, ratings: csr_array, k: int) -> "Recommender":
        state, users = jsvd.fit_transform(ratings, k)
        # `center=True` would count unrated items as zeros, so subtract from stored entries only.
        counts, residuals = np.diff(ratings.indptr), ratings.copy()
        means = np.where(counts, ratings.sum(1) / np.maximum(counts, 1), ratings.data.mean())
        residuals.data -= np.repeat(means, counts).astype(np.float32)
        tastes = unit_rows(jsvd.fit_transform(residuals, k)[1])
        return cls(ratings, state, users, means, residuals, tastes)

    def top_unseen(self, rows: csr_array, n: int) -> np.ndarray:
        """Return the best n unseen items for each row of ratings. The users may be new."""
        scores = jsvd.inverse_transform(self.state, jsvd.transform(self.state, rows))
        return best_unseen(np.array(scores), rows, n)

    def similar_users(self, user: int, n: int) -> np.ndarray:
        return nearest(self.users, user, n)

    def similar_items(self, item: int, n: int) -> np.ndarray:
        return nearest(self.state.components.T * self.state.singular_values, item, n)

    def predict(self, user: int, items: np.ndarray) -> np.ndarray:
        """Predict ratings: the user's mean, plus what like-minded users' residuals say."""
        weights, others = map(np.asarray, _neighbours(self.tastes, user))
        theirs = self.residuals[others][:, items]
        rated = csr_array((np.ones(theirs.nnz), theirs.indices, theirs.indptr), theirs.shape)
        # The 1 shrinks toward the user's mean when few neighbours have rated the item.
        return self.means[user] + (weights @ theirs) / (weights @ rated + 1)


@jax.jit
def _neighbours(tastes: Array, user: int) -> tuple[Array, Array]:
    cosines = jnp.maximum(tastes @ tastes[user], 0).at[user].set(0)
    return jax.lax.top_k(cosines, min(NEIGHBOURS, len(tastes)))


def nearest(embeddings: Array, index: int, n: int) -> np.ndarray:
    """Return the n other rows with the largest cosine to row `index`."""
    unit = unit_rows(embeddings)
    order = np.argsort(-np.asarray(unit @ unit[index]), kind="stable")
    return order[order != index][:n]


def best_unseen(scores: np.ndarray, seen: csr_array, n: int) -> np.ndarray:
    """Return each row's n best columns outside `seen`, and -1 once there are no more."""
    scores[seen.tocoo().coords] = -np.inf
    best, items = jax.lax.top_k(scores, min(n, scores.shape[1]))
    return np.where(np.isfinite(best), items, -1)


def evaluate(model: Recommender, held_out: csr_array) -> dict[str, float]:
    """Return the mean recall@10 over users and the RMSE over ratings, each beside a baseline."""
    popularity = np.bincount(model.ratings.indices, minlength=held_out.shape[1]).astype("f")
    users = np.flatnonzero(np.diff(held_out.indptr))
    recalls, squares = np.zeros(2), np.zeros(2)
    for batch in np.split(users, range(USERS_AT_ONCE, len(users), USERS_AT_ONCE)):
        seen = model.ratings[batch]
        popular = best_unseen(np.tile(popularity, (len(batch), 1)), seen, 10)
        for user, *lists in zip(batch, model.top_unseen(seen, 10), popular, strict=True):
            row = held_out[[user]]
            recalls += [np.isin(row.indices, top).mean() for top in lists]
            guesses = model.predict(user, row.indices), model.means[user]
            squares += [np.sum((guess - row.data) ** 2) for guess in guesses]
    names = "recall", "popularity", "rmse", "mean"
    return dict(zip(names, [*recalls / len(users), *np.sqrt(squares / held_out.nnz)], strict=True))


def report(table: pd.DataFrame, k: int, user_name: str | None) -> None:
    """Measure the model on held-out ratings, then refit on all of them and show one user."""
    (rows, users), (columns, items) = (pd.factorize(table[c], sort=True) for c in COLUMNS[:2])
    shape, values = (len(users), len(items)), table.rating.to_numpy(np.float32)
    ratings = scipy.sparse.coo_array((values, (rows, columns)), shape).tocsr().tocoo()
    if user_name is not None and user_name not in users:
        raise ValueError(f"There is no user {user_name!r}.")
    fit = functools.partial(Recommender.fit, k=min(k, *shape))

    def part(mask: np.ndarray) -> csr_array:
        return csr_array((ratings.data[mask], (ratings.row[mask], ratings.col[mask])), shape)

    held = np.random.default_rng(0).permutation(ratings.nnz) < ratings.nnz // 5
    scores = evaluate(fit(part(~held)), part(held))
    print(f"{shape[0]} users, {shape[1]} items, {ratings.nnz} ratings, 20% held out")
    print(f"recall@10 {scores['recall']:.3f}, by popularity {scores['popularity']:.3f}")
    print(f"RMSE {scores['rmse']:.3f}, by the user's mean {scores['mean']:.3f}\n")

    model = fit(ratings.tocsr())
    user = 0 if user_name is None else users.get_loc(user_name)
    own = model.ratings[[user]]
    top = model.top_unseen(own, 5)[0]
    top, favourite = top[top >= 0], own.indices[own.data.argmax()]
    print(f"Users like {users[user]!r}: {list(users[model.similar_users(user, 5)])}")
    print(f"Items like {items[favourite]!r}: {list(items[model.similar_items(favourite, 5)])}")
    for item, stars in zip(items[top], model.predict(user, top), strict=True):
        print(f"Recommended: {item!r}, predicted rating {stars:.1f}")
    newcomer = csr_array(([own.data.max()], ([0], [favourite])), (1, shape[1]))
    top = model.top_unseen(newcomer, 5)[0]
    print(f"For a new user who likes {items[favourite]!r}: {list(items[top[top >= 0]])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="a file with user, item and rating")
    parser.add_argument("-k", type=int, default=20, help="the rank (20)")
    parser.add_argument("--user", help="the user to show (the first)")
    args = parser.parse_args()
    try:
        report(read_ratings(args.csv) if args.csv else generated_ratings(), args.k, args.user)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
