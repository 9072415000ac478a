"""Every library at its default settings: time, first call, memory and error."""

from collections.abc import Sequence

from benchmarks import measure
from benchmarks.cases import Case, gaussian, generated, kernel, power_law, reference_values, words
from benchmarks.contenders import at_defaults
from benchmarks.measure import Call, ms

GENERATED = [
    generated(power_law, 20, (10_000, 1000), 0.5),
    generated(gaussian, 10, (3000, 1500)),
    generated(kernel, 30, 3000, 2, 0.4),
    generated(words, 50, 30_000, 10_000, 30),
]


def run(files: Sequence[Case]) -> None:
    columns = "Case", "Library", "Warm (ms)", "First call (ms)", "Peak memory (MB)", "Error"
    measure.heading("Default settings", columns)
    ratios = {}
    for case in [*files, *GENERATED]:
        X = case.load()
        reference, calls = reference_values(X, case.k), at_defaults(X, case.k)
        for name, call in list(calls.items()):
            try:
                call()
            except ValueError as error:  # PROPACK may give up
                measure.row(case.label(X), name, f"failed: {error}", "", "", "")
                del calls[name]
        warm = measure.side_by_side(calls)
        for name in calls:
            cold = measure.in_new_process(_prepare, case, name)
            cells = ms(warm[name]), ms(cold.first), f"{cold.megabytes:.0f}"
            measure.row(
                case.label(X), name, *cells, f"{measure.worst_error(cold.result, reference):.0e}"
            )
        ratios[case.name] = warm["scikit-learn"] / warm["jsvd"]
    for title, cases in ("files", files), ("generated matrices", GENERATED):
        if chosen := [ratios[case.name] for case in cases]:
            print(
                f"\nOn the {title}, jsvd is {measure.geometric_mean(chosen):.2f} times as fast as "
                f"scikit-learn (geometric mean), and at least {min(chosen):.2f} times."
            )


def _prepare(case: Case, name: str) -> Call:
    return at_defaults(case.load(), case.k)[name]
