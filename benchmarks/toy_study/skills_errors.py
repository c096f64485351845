"""What a sweep's models answer when they count held-out concepts, in percent and for each seed.

python benchmarks/toy_study/skills_errors.py runs/shuffled_skills-*
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="the sweep's folder")
    sweep = parser.parse_args().sweep
    print("novel  0 for what is there  right on 2 or 3  run")
    for path in sorted(sweep.glob("*/*/seed*/records/novel.parquet")):
        records = pq.read_table(path).to_pydict()
        truth, answer = np.array(records["truth"]), np.array(records["prediction"])
        is_right = answer == truth
        overlooked = answer[truth != "0"] == "0"
        counted = is_right[np.isin(truth, ["2", "3"])]
        run = path.parents[1].relative_to(sweep)
        print(f"{100 * is_right.mean():5.1f}  {100 * overlooked.mean():19.1f}  {100 * counted.mean():15.1f}  {run}")


if __name__ == "__main__":
    main()
