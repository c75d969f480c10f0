"""A synthetic graph with a few huge hubs, so that the sum of its squared degrees is about 10**10."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tests.benchmarks.measure import WORK

NODES, EDGES = 685_551, 1_386_002
LENGTH = 40
_LOT_EDGES = 1 << 20


def edge_list(nodes=NODES, edges=EDGES):
    """The file, written if it is absent. Sources are spread evenly; the target of rank r comes up as often as 1/r."""
    path = WORK / f"graph-{nodes}-{edges}.tsv"
    if path.exists():
        return path
    WORK.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    by_rank, sources = random.permutation(nodes), random.permutation(edges) % nodes
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    with path.with_suffix(".partial").open("wb") as file:
        for own in np.split(sources, range(_LOT_EDGES, edges, _LOT_EDGES)):
            targets = by_rank[((nodes + 1.0) ** random.random(len(own))).astype(np.int64) - 1]
            pyarrow.csv.write_csv(pa.table({"a": own, "b": targets}), file, options)
    return path.with_suffix(".partial").replace(path)


def walks_spec(edges, output, **walks):
    source = {"path": str(edges), "format": "edges", "walks": {"length": LENGTH, **walks}}
    return {"source": source, "output": str(output), "features": {"walk": {"type": "walk"}}}


def spec_file(edges, output, **walks):
    path = WORK / "graph.yaml"
    path.write_text(json.dumps(walks_spec(edges, output, **walks)))
    return path
