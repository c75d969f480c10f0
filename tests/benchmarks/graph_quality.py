"""Node classification on BlogCatalog with the example's embeddings, at the node2vec paper's settings.

Needs ETL_TEST_DATA, with graphs/blogcatalog/edges.txt and bc_labels.txt (Lei Tang and Huan Liu's data).
"""

import argparse
import os
import sys
from pathlib import Path

import tests.loopback  # noqa: F401
from tests.benchmarks.measure import WORK, machine, measure
from tests.environments import ROOT
from tests.graph.scoring import f1_scores

REQUIRED_MACRO_F1 = 0.23
SETTINGS = "--length 80 --per-node 10 --p 0.25 --q 0.25 --dimensions 128 --window 10"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", choices=["gensim", "torch"], default="gensim")
    parser.add_argument("--epochs", default="1")
    parser.add_argument("--workers", default="1", help="with one, gensim's result repeats exactly")
    options = parser.parse_args()
    if "ETL_TEST_DATA" not in os.environ:
        sys.exit(__doc__.splitlines()[-1])
    folder, embeddings = Path(os.environ["ETL_TEST_DATA"], "graphs/blogcatalog"), WORK / "blogcatalog.parquet"
    choices = [f"--{key}={value}" for key, value in vars(options).items()]
    example = [sys.executable, ROOT / "docs/examples/node2vec.py", folder / "edges.txt", embeddings]
    run = measure([*example, *SETTINGS.split(), *choices])
    print(f"{run.output}\n{run}; {machine()}")
    macro, micro = f1_scores(embeddings, folder / "bc_labels.txt", splits=10)
    print(f"Half the nodes labelled, 10 splits: Macro-F1 {macro.mean():.3f} (sd {macro.std():.3f}), ", end="")
    print(f"Micro-F1 {micro.mean():.3f}")
    if macro.mean() < REQUIRED_MACRO_F1:
        sys.exit(f"Macro-F1 is below {REQUIRED_MACRO_F1}.")


if __name__ == "__main__":
    main()
