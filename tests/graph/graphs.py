"""Graphs set up in this process, and the plain definitions that they are held against."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import stats

from etl.sources.base import Probing, Request
from etl.sources.chunks import read_unit
from etl.sources.edges.format import Edges
from etl.sources.listing import list_files
from etl.sources.schema import SourceSchema
from etl.sources.units import cut_units
from etl.steps.base import Rows, StepContext
from etl.steps.walks import WalksStep
from etl.storage.arrays import to_numpy
from etl.storage.records import get, table_from_bytes
from etl.storage.store import Store


class SetUpGraph:
    """The walks step and its walks, without a cluster. Every task is run `attempts` times."""

    def __init__(self, path, *, task_bytes=256 << 20, part_bytes=4 << 20, seed=0, attempts=1, scratch=None, **options):
        source = Edges(**options)
        self._scratch = tempfile.TemporaryDirectory(dir=scratch)
        self.staging, self.task_counts = Store(self._scratch.name), {}

        def run_tasks(name, tasks):
            self.task_counts[name] = len(tasks)
            return [[task() for _ in range(attempts)][-1] for task in tasks]

        files = source.select(list_files({"train": [str(Path(path).absolute())]}, {}, "/nowhere"), {})
        probes = source.probe_all(files, Probing(part_bytes, {}))
        columns = SourceSchema(files, [probe.schema for probe in probes])
        edges = Rows(source, columns.select(columns.names), cut_units(files, probes, part_bytes))
        context = StepContext(self.staging, self.staging, task_bytes, seed)
        self.result = WalksStep.for_source(source).run(edges, context, run_tasks)
        self.accounts = self.result.audit.accounts
        self.adjacency = self.result.rows.format._adjacency.mapped()

    @property
    def names(self):
        parts = [table_from_bytes(get(self.staging, ref)) for ref in self.result.vocabularies["walk"]]
        return pa.concat_tables(parts).column("value").to_pylist()

    @property
    def arcs(self):
        """Each arc by its ends' names, with its share of its node's weight if that is stored."""
        names, graph = self.names, self.adjacency
        sources = np.repeat(np.arange(len(names)), np.diff(graph.offsets))
        shares = graph.shares if len(graph.shares) else [None] * len(sources)
        return {(names[a], names[b]): share for a, b, share in zip(sources, graph.neighbours, shares, strict=True)}

    @property
    def bad(self):
        tables = [pq.read_table(pa.BufferReader(get(self.staging, ref))) for ref in self.result.audit.rejected]
        return sorted((row["row"], row["reason"]) for table in tables for row in table.to_pylist())

    def chunks(self, reader, chunk_bytes=16 << 20):
        request, units = Request(self.result.rows.schema, chunk_bytes), self.result.rows.units
        return (to_numpy(chunk.rows[0]) for unit in units for chunk in read_unit(reader, unit, request))

    def walks(self, chunk_bytes=16 << 20):
        return np.concatenate(list(self.chunks(self.result.rows.format, chunk_bytes)))


def write_edges(path, edges):
    path.write_text("".join(" ".join(map(str, edge)) + "\n" for edge in edges))
    return path


def plain_graph(edges, *, directed=False, duplicates="max", self_loops="keep"):
    """By node, its neighbours and their weights."""
    graph = defaultdict(dict)
    for source, target, *rest in edges:
        weight = rest[0] if rest else 1
        graph[source], graph[target]
        if weight == 0 or (source == target and self_loops == "drop"):
            continue
        for a, b in {(source, target)} if directed else {(source, target), (target, source)}:
            before = graph[a].get(b, 0)
            graph[a][b] = before + weight if duplicates == "sum" else max(before, weight)
    return dict(graph)


def step_probabilities(graph, before, node, p, q):
    """The node2vec formula. `before` is None at a walk's first step."""

    def bias(target):
        return 1 if before is None else 1 / p if target == before else 1 if target in graph[before] else 1 / q

    masses = {target: weight * bias(target) for target, weight in graph[node].items()}
    return {target: mass / sum(masses.values()) for target, mass in masses.items()}


def agreement(walks, names, graph, p, q, first_steps=True):
    """The p-value of one chi-square test of every step against the formula, and 0 if a step is impossible."""
    size = len(names) + 1
    padded = np.pad(walks.astype(np.int64) + 1, ((0, 0), (int(first_steps), 0)))
    codes, counts = np.unique((padded[:, :-2] * size + padded[:, 1:-1]) * size + padded[:, 2:], return_counts=True)
    named, seen = [None, *names], defaultdict(dict)
    for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
        seen[named[code // size**2], named[code // size % size]][named[code % size]] = count
    statistic = freedom = 0
    for (before, node), observed in seen.items():
        wanted = step_probabilities(graph, before, node, p, q) if node is not None and graph[node] else {None: 1}
        if not observed.keys() <= wanted.keys():
            return 0.0
        # Unlikely steps are pooled until at least 10 are expected.
        total, cells = sum(observed.values()), [[0, 0]]
        for target in sorted(wanted, key=wanted.get):
            if cells[-1][1] >= 10:
                cells.append([0, 0])
            cells[-1][0] += observed.get(target, 0)
            cells[-1][1] += total * wanted[target]
        if len(cells) > 1 and cells[-1][1] < 10:
            cells[-2:] = [np.sum(cells[-2:], axis=0)]
        statistic += sum((count - expected) ** 2 / expected for count, expected in cells)
        freedom += len(cells) - 1
    assert freedom > 0
    return stats.chi2.sf(statistic, freedom)
