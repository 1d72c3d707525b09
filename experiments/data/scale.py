"""Tokenises a JSONL file, grown to two sizes, and then opens the larger one again from the cache."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from experiments.harness import HORSESHOE, markdown, measure, read_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL whose first column is text")
    parser.add_argument("--records", type=int, nargs=2, default=[75_000, 750_000])
    options = parser.parse_args()

    rows, usages = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.records:
            with Path(scratch, f"{count}.jsonl").open("w") as file:
                for number, record in zip(range(count), itertools.cycle(read_lines(options.data))):
                    column = next(iter(record))
                    print(json.dumps(record | {column: f"{number}. {record[column]}"}), file=file)
        for count, name in zip([*options.records, options.records[1]], ["first", "first", "second"], strict=True):
            usages.append(
                measure([*HORSESHOE, "data", f"data.path={scratch}/{count}.jsonl", f"data.cache_dir={scratch}/cache"])
            )
            rows.append([f"{count:,}", name, f"{usages[-1].seconds:.1f}", f"{usages[-1].peak_bytes / 1e9:.2f}"])
    print(markdown(["records", "run", "seconds", "peak GB"], rows))
    print(f"\nThe larger file takes {usages[1].seconds / usages[0].seconds:.1f} times as long.")


if __name__ == "__main__":
    main()
