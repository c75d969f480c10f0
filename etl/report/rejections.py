"""A few of the rejected records for each reason."""

import posixpath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from etl.dataset import Dataset
from etl.report.figures import shortened
from etl.storage.records import Record, get

_EXAMPLES = 3
# Each holds up to 8 MiB.
_MOST_FILES = 32


class Rejected(Record):
    file: str
    """Within the source's folder."""
    unit: str
    row: int
    detail: str


def rejections(data: Dataset) -> dict[str, list[Rejected]]:
    """From the newest segments first. A rare reason may have none, if it is in none of the files that were read."""
    found: dict[str, list[Rejected]] = {reason: [] for reason in data.rejected}
    folder, left = _source_folder(data), _MOST_FILES
    for segment in reversed(data.manifest.segments):
        for ref in segment.rejected:
            wanted = [
                reason
                for reason, count in segment.accounts.rejected.items()
                if len(found[reason]) < min(count, _EXAMPLES)
            ]
            if not wanted or not left:
                break
            table, left = pq.ParquetFile(pa.BufferReader(get(data.store, ref))).read(), left - 1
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


def _source_folder(data: Dataset) -> str:
    paths = [path for own in data.manifest.spec.get("source", {}).get("path", {}).values() for path in own]
    folder = posixpath.dirname(posixpath.commonprefix(paths).partition("*")[0])
    # Nothing starts so.
    return f"{folder}/" if folder.strip("/") else "\0"
