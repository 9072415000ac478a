"""Rows that come from outside memory: checked, and cut into tiles of few distinct shapes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jsvd._failure import not_finite
from jsvd._operators.convert import as_input, check_shape, is_scipy, is_sparse, require_entries
from jsvd._operators.dense import Dense, computing_type
from jsvd._operators.formats import as_scipy, canonical, padded_from_scipy, padded_size
from jsvd._operators.layout import aligned_empty
from jsvd._operators.matrix import Table

#: A tile holds about this many entries: enough for fast products, and small beside memory.
_TILE_ENTRIES = 2**22
_MOST_TILE_ROWS = 2**16


class Tile(NamedTuple):
    """Some rows, then padding; `mask` weighs them with 1 and 0."""

    table: Table
    mask: Any


class Source:
    """A repeatable stream of row blocks. Its attributes are set by the first pass."""

    width: int
    dtype: np.dtype[Any]
    rows: int
    has_sparse = False

    def __init__(self, source: Any) -> None:
        require_entries(source)
        if isinstance(source, Iterator):
            raise TypeError(
                "source is a one-shot iterator, but fit_blocks reads the data several times. Pass "
                "the function that makes it, or use jsvd.update, which needs one pass."
            )
        if not callable(source):
            if not hasattr(source, "shape"):
                raise TypeError(
                    "source must be an array or a function that returns an iterator of row blocks, "
                    f"got {type(source).__name__}. For a list of blocks, pass lambda: blocks."
                )
            check_shape(source.shape)
        self._source = source
        self._passes = 0
        self._checksum = 0

    def tiles(self) -> Iterator[Tile]:
        """Make one pass over the rows."""
        from tqdm.auto import tqdm  # slow to import

        self._passes += 1
        rows = checksum = 0
        total = self.rows if self._passes > 1 else getattr(self._source, "shape", [None])[0]
        label = f"jsvd pass {self._passes}"
        with tqdm(desc=label, total=total, unit=" rows", disable=None, leave=False) as bar:
            for group in self._groups():
                count = sum(block.shape[0] for block in group)
                tile, digest = self._tile(group, count, rows)
                rows, checksum = rows + count, (checksum + digest) % 2**64
                yield tile
                bar.update(count)
        self._check_pass(rows, checksum)

    def _check_pass(self, rows: int, checksum: int) -> None:
        if self._passes == 1:
            self.rows, self._checksum = rows, checksum
            if not rows:
                raise ValueError("source gave no rows.")
        elif not rows:
            raise ValueError(
                "source gave no rows on its second pass, so it returns a one-shot iterator. It "
                "must make a fresh iterator on every call."
            )
        elif (rows, checksum) != (self.rows, self._checksum):
            what = "other values" if rows == self.rows else f"{rows} rows in place of {self.rows}"
            raise ValueError(
                f"source changed between passes: pass {self._passes} gave {what}. It must give "
                "the same rows every time."
            )

    def _blocks(self) -> Iterator[Any]:
        """Yield NumPy or CSR blocks of the right width."""
        for index, block in enumerate(self._raw_blocks()):
            block = as_input(block, f"Block {index}")
            if index == 0 and self._passes == 1 and len(block.shape) == 2:
                self.width, self.dtype = block.shape[1], computing_type(block.dtype)
            if len(block.shape) != 2 or block.shape[1] != self.width or not self.width:
                raise ValueError(
                    f"Block {index} has shape {block.shape}, but every block must be 2-D, and as "
                    f"wide as the first ({getattr(self, 'width', 'n')} columns)."
                )
            if block.dtype.kind == "c" and self.dtype.kind != "c":
                raise TypeError(f"Block {index} is complex, but the first is real. Use one type.")
            self.has_sparse |= is_sparse(block)
            yield canonical(as_scipy(block)) if is_sparse(block) else np.asarray(block)

    def _raw_blocks(self) -> Iterable[Any]:
        source = self._source
        if callable(source):
            return source()
        if is_sparse(source):
            return [source]
        step = self._dense_rows(source.shape[1])
        return (source[start : start + step] for start in range(0, source.shape[0], step))

    def _groups(self) -> Iterator[list[Any]]:
        """Cut and gather the blocks into lists that fill one tile each."""
        group: list[Any] = []
        used = 0.0  # the share of a tile that `group` fills
        for block in self._blocks():
            m, capacity = block.shape[0], self._dense_rows(self.width)
            if is_scipy(block):
                capacity = min(_MOST_TILE_ROWS, max(1, _TILE_ENTRIES * m // max(block.nnz, 1)))
            if group and is_scipy(block) != is_scipy(group[0]):
                yield group
                group, used = [], 0.0
            start = 0
            while start < m:
                piece = block[start : start + max(1, round((1 - used) * capacity))]
                start, used = start + piece.shape[0], used + piece.shape[0] / capacity
                if (1 - used) * capacity < 0.5:
                    yield [*group, piece]
                    group, used = [], 0.0
                else:  # a reader may refill its buffer for the next block
                    group.append(piece.copy())
        if group:
            yield group

    def _tile(self, group: list[Any], count: int, first_row: int) -> tuple[Tile, int]:
        """Join blocks into a tile, and return a checksum that ignores the order of the rows."""
        if is_scipy(group[0]):
            import scipy.sparse

            joined = scipy.sparse.vstack(group, "csr", self.dtype)
            table: Table = padded_from_scipy(joined)
            values, digest = joined.data, int(joined.indices.sum(dtype=np.uint64))
        else:
            height = min(padded_size(count), self._dense_rows(self.width))
            values, digest = aligned_empty((height, self.width), self.dtype), 0
            with np.errstate(over="ignore"):
                np.concatenate(group, out=values[:count], casting="unsafe")
            values[count:] = 0
            table = Dense(values)  # type: ignore[arg-type]
        if self._passes == 1 and not np.isfinite(values).all():
            place = f"A block in rows {first_row} to {first_row + count - 1}"
            raise not_finite(place, self.dtype)
        mask = (np.arange(table.shape[0]) < count).astype(np.finfo(self.dtype).dtype)
        return Tile(table, mask), digest + int(values.view(np.uint32).sum(dtype=np.uint64))

    @staticmethod
    def _dense_rows(width: int) -> int:
        return min(_MOST_TILE_ROWS, max(64, _TILE_ENTRIES // width))
