"""Graphs given as lists of edges. The rows are node2vec walks, made after a set-up job has built the adjacency."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import InputError, listed
from etl.options import Count, OptionError, Options, Real
from etl.sources.base import Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.edges.columns import EdgeColumns
from etl.sources.edges.files import EdgeFile, is_parquet
from etl.sources.lines.decoded import Encoding, TextFormat
from etl.sources.lines.file import suffix_of
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options as StorageOptions

Bias = Annotated[Real, Field(ge=1e-100, le=1e100)]

# Marks a bad record's position as a row of a Parquet file, since one source may have text files too.
_ROW = 1 << 38


class Walks(Options):
    length: Annotated[Count, Field(ge=2, le=1 << 16)] = 80
    """Nodes in a walk, the first included."""
    per_node: Count = 10
    """Walks that start at each node."""
    p: Bias = 1.0
    """The return parameter: the step back to the previous node is weighted by 1/p."""
    q: Bias = 1.0
    """The in-out parameter: a step to a node that is no neighbour of the previous one is weighted by 1/q."""
    directed: bool = False
    """Whether an edge leads only from its source to its target."""
    weighted: bool | None = None
    """Whether to use weights. By default they are used if the files clearly have them."""
    duplicates: Literal["max", "sum"] = "max"
    """An edge listed several times becomes one, with the largest of its weights or their sum. No weight counts as 1."""
    self_loops: Literal["keep", "drop"] = "keep"
    """What becomes of an edge from a node to itself. The node stays either way."""


class Edges(EdgeColumns, TextFormat):
    """A graph as text or Parquet with one edge a record. Its rows are walks, in the column `walk`."""

    position_unit: ClassVar[str] = "row"

    walks: Walks = Walks()
    """The graph's kind, and how it is walked."""

    @model_validator(mode="after")
    def _weights_wanted(self) -> Self:
        if self.weight_column is not None and self.walks.weighted is False:
            raise OptionError("weight_column", "it would be ignored, since `walks` has `weighted: false`.")
        return self

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return all(suffix_of(file) in ("edgelist", "edges", "edg") for file in files)

    def select(self, files: list[SourceFile], storage_options: StorageOptions) -> list[SourceFile]:
        if others := sorted({file.split for file in files} - {"train"}):
            raise InputError(
                f"A graph has one source, and this one also has {listed(others)}. List only the edges to be walked; "
                "`split` can then divide the walks."
            )
        return files

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions & (_ROW - 1), np.where(positions & _ROW, "row", "line").tolist()

    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        return self.probe_all([file], Probing(part_bytes, storage_options))[0]

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        options = probing.storage_options
        binary = for_each_file("plan", partial(is_parquet, options=options), files, probing)
        texts = [file for file, is_binary in zip(files, binary, strict=True) if not is_binary]
        encodings = dict(zip((file.uri for file in texts), self.find_encodings(texts, probing), strict=True))
        return for_each_file("plan", partial(self._probe, encodings, probing.part_bytes, options), files, probing)

    def _probe(
        self, encodings: dict[str, Encoding], part_bytes: int, options: StorageOptions, file: SourceFile
    ) -> Probe:
        encoding = encodings.get(file.uri, Encoding())
        parts = EdgeFile(file, self, self.walks.weighted, options, encoding.name).parts(part_bytes)
        schema = pa.schema([])
        return Probe(schema, [part._replace(detail=encoding.name) for part in parts], notes=encoding.notes)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        raise NotImplementedError
