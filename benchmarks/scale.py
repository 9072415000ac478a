"""Large sparse matrices, and a file larger than the process. It takes about ten minutes."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.decomposition import IncrementalPCA

import jsvd
from benchmarks import measure
from benchmarks.cases import power_law, words
from benchmarks.contenders import svds
from benchmarks.measure import Call

ROWS, WIDTH, STEP, K = 1_000_000, 1000, 20_000, 50


def run() -> None:
    columns = "Case", "Library", "First call (s)", "Process peak (MB)", "Error"
    measure.heading("Large data", columns)

    def report(label: str, name: str, cold: measure.Cold, error: str) -> None:
        measure.row(label, name, f"{cold.first:.1f}", f"{cold.total_megabytes:.0f}", error)

    for rows in ROWS // 10, ROWS:
        label = f"sparse {rows} x {rows // 5}, {rows // 20_000} M entries, k = 100"
        ours, peer = (measure.in_new_process(_sparse, rows, name) for name in ("jsvd", "ARPACK"))
        difference = measure.worst_error(peer.result, ours.result)
        report(label, "jsvd", ours, f"{difference:.0e} from ARPACK")
        report(label, "ARPACK", peer, "")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npy")
        reference = _write_file(path)
        for name in "jsvd", "IncrementalPCA":
            cold = measure.in_new_process(_from_file, path, name)
            error = measure.worst_error(cold.result, reference)
            report(f"4 GB file, {ROWS} x {WIDTH}, k = {K}", name, cold, f"{error:.0e}")


def _sparse(rows: int, name: str) -> Call:
    X = words(rows, rows // 5, 50)
    if name == "jsvd":
        return lambda: jsvd.fit_transform(X, 100)[0].singular_values
    return lambda: svds(X, 100, "arpack", tol=0.01)  # it squares `tol`, so this is jsvd's default


def _write_file(path: Path) -> np.ndarray:
    """Write rows with a power-law spectrum, and return their centred singular values."""
    file = np.lib.format.open_memmap(path, "w+", np.float32, (ROWS, WIDTH))
    rng, mixing = np.random.default_rng(1), power_law((WIDTH, WIDTH), 0.5)
    gram, total = np.zeros((WIDTH, WIDTH)), np.zeros(WIDTH)
    for start in range(0, ROWS, STEP):
        file[start : start + STEP] = rng.standard_normal((STEP, WIDTH), "f") @ mixing + 1
        block = file[start : start + STEP].astype(float)
        gram, total = gram + block.T @ block, total + block.sum(0)
    file.flush()
    return np.sqrt(np.linalg.eigvalsh(gram - np.outer(total, total) / ROWS)[::-1][:K])


def _from_file(path: Path, name: str) -> Call:
    X = np.load(path, mmap_mode="r")

    def incremental() -> np.ndarray:
        model = IncrementalPCA(K)
        for start in range(0, ROWS, 5 * WIDTH):  # its default batch; `fit` would copy the file
            model.partial_fit(X[start : start + 5 * WIDTH])
        return model.singular_values_

    return (
        (lambda: jsvd.fit_blocks(X, K, center=True).singular_values)
        if name == "jsvd"
        else incremental
    )
