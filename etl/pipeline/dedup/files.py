"""Compare clips and images by their files' bytes: a path may be a copy's, or the same in two corpora."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash

from etl.features.loading import RowFile
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare.linked_files import LinkedFiles
from etl.rows.transforms import Columns
from etl.sources.units import Unit
from etl.storage.links import Link

_READ_BYTES = 1 << 20


def with_digests(context: BuildContext, unit: Unit, origins: np.ndarray, columns: Columns) -> Columns:
    """The columns, with a digest in place of each compared file. One that cannot be read is a missing value."""
    if not context.curation.files:
        return columns
    compared = LinkedFiles(context, unit).compared(origins, columns)
    return columns | {name: pa.array(_digests(files), pa.string()) for name, files in compared}


def _digests(files: Iterator[RowFile]) -> Iterator[str | None]:
    by_uri: dict[str, str | None] = {}
    for content, part in files:
        if isinstance(content, Link):
            if content.uri not in by_uri:
                by_uri[content.uri] = None if content.error else _of_file(content)
            digest = by_uri[content.uri]
        elif isinstance(content, tuple):
            samples, rate = content
            values = np.asarray(samples.flatten() if samples.type.num_fields else samples)
            digest = f"{xxhash.xxh3_128_hexdigest(values.tobytes())} {len(samples)} {rate}"
        else:
            digest = xxhash.xxh3_128_hexdigest(content) if content else None
        yield digest and f"{digest} {part}"


def _of_file(link: Link) -> str | None:
    digest = xxhash.xxh3_128()
    try:
        with link.open() as file:
            for data in iter(partial(file.read, _READ_BYTES), b""):
                digest.update(data)
                report(0)
    except FileNotFoundError:
        return None
    return digest.hexdigest() if link.size_bytes else None
