"""Benchmark jsvd beside its peers, and print Markdown tables."""

import argparse
import multiprocessing
from pathlib import Path

from benchmarks import cases, defaults, interfaces, measure, race, scale

SUITES = ["defaults", *race.FAMILIES, "interfaces", "scale"]


def rank(text: str) -> tuple[str, int]:
    name, k = text.rsplit("=", 1)
    return name, int(k)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["defaults", "gradient"])
    parser.add_argument("--data", type=Path, help="a folder of .npz files: an array X, or sparse")
    parser.add_argument("--rank", nargs="+", type=rank, default=[], metavar="NAME=K")
    parser.add_argument("--tfidf", nargs="+", default=[], metavar="NAME", help="files of counts")
    parser.add_argument("--plot", type=Path, help="save the race's time against error")
    args = parser.parse_args()
    files = list(cases.from_folder(args.data, dict(args.rank), args.tfidf)) if args.data else []
    if args.data and not files:
        parser.error(f"{args.data} holds no .npz matrices")

    multiprocessing.set_forkserver_preload(["benchmarks.defaults", "benchmarks.scale"])
    measure.describe_machine()
    if "defaults" in args.suite:
        defaults.run(files)
    if families := [name for name in args.suite if name in race.FAMILIES]:
        race.run(files, families, args.plot)
    if "interfaces" in args.suite:
        interfaces.run()
    if "scale" in args.suite:
        scale.run()


if __name__ == "__main__":
    main()
