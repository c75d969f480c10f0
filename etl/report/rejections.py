"""A few of the rejected records for each reason."""

import posixpath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from etl.dataset import Dataset
from etl.report.figures import shortened
from etl.storage.records import Record, get

_EXAMPLES = 3
# A file of rejected records holds up to 8 MiB.
_MAX_FILES = 32


class Rejected(Record):
    file: str
    """The path within the source's folder."""
    unit: str
    row: int
    detail: str


def rejections(data: Dataset) -> dict[str, list[Rejected]]:
    """Return examples by reason, newest segments first. A rare reason may be in none of the files that are read."""
    found: dict[str, list[Rejected]] = {reason: [] for reason in data.rejected}
    most = {reason: min(count, _EXAMPLES) for reason, count in data.rejected.items()}
    folder, files_left = source_folder(data), _MAX_FILES
    for segment in reversed(data.manifest.segments):
        for ref in segment.rejected:
            wanted = [reason for reason in segment.accounts.rejected if len(found[reason]) < most[reason]]
            if not wanted or not files_left:
                break
            table, files_left = pq.ParquetFile(pa.BufferReader(get(data.store, ref))).read(), files_left - 1
            for reason in wanted:
                rows = table.filter(pc.equal(table["reason"], reason)).slice(0, _EXAMPLES - len(found[reason]))
                found[reason] += [
                    Rejected(
                        file=row["file"].removeprefix(folder),
                        unit=row["unit"],
                        row=row["row"],
                        detail=shortened(row["detail"].replace(folder, ""), 400),
                    )
                    for row in rows.to_pylist()
                ]
    return found


def source_folder(data: Dataset) -> str:
    blocks = [data.manifest.spec.get("source", {}), *data.manifest.spec.get("sources", {}).values()]
    paths = [path for block in blocks for group in block.get("path", {}).values() for path in group]
    folder = posixpath.dirname(posixpath.commonprefix(paths).partition("*")[0])
    # No path starts with NUL, so nothing is removed when there is no common folder.
    return f"{folder}/" if folder.strip("/") else "\0"
