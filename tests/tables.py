"""Writing small sources, building them, and reading the shards back with nothing but pyarrow."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import etl
from etl.pipeline.build import run_build
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor


def write(path, columns, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, **options)
    return path


def spec_for(folder, features, source="raw", output="out", **keys):
    path = source if isinstance(source, dict | list) else str(Path(folder) / source)
    return {"source": {"path": path}, "output": str(Path(folder) / output), "features": features, **keys}


def build(folder, features, *parts, **keys):
    """Write each part as a file of the source, and build that."""
    for number, part in enumerate(parts):
        write(Path(folder) / "raw" / f"part-{number}.parquet", part)
    spec = spec_for(folder, features, **keys)
    etl.build(spec)
    return etl.Dataset(spec["output"])


def build_cramped(spec, task_bytes, progress=None):
    """A build with far less memory a task than the command line allows, so that little data takes every path."""
    run_build(load_spec(spec), PicklingExecutor(task_bytes=task_bytes), progress)
    return etl.Dataset(spec["output"])


def stored(data, split="train", by=None):
    tables = [pa.ipc.open_file(path).read_all() for path in data.shards(split)]
    table = pa.concat_tables(tables) if tables else data.manifest.shard_schema.empty_table()
    return table.sort_by(by) if by else table


def shard_bytes(data):
    return {(split, Path(path).name): Path(path).read_bytes() for split in data.splits for path in data.shards(split)}


def rejected(data):
    return sorted(pq.read_table(data.rejected_files()).to_pylist(), key=lambda row: (row["file"], row["row"]))


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


ROW = {"row": {"type": "copy", "column": "row"}}
