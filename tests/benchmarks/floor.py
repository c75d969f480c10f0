"""The least that a build could do: `python floor.py KIND SOURCE OUTPUT BYTES` decodes the input once, on all cores,
and writes so many bytes to the disk. It computes nothing: no token, no id and no walk."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SHARD_BYTES = 64 << 20


def parquet(source):
    import polars as pl

    for path in sorted(source.glob("*.parquet")):
        pl.read_parquet(path)


def csv(source):
    import polars as pl

    pl.read_csv(source, infer_schema_length=10_000)


def jsonl(source):
    import polars as pl

    for path in sorted(source.glob("*.jsonl")):
        pl.read_ndjson(path)


def edges(source):
    import polars as pl

    pl.read_csv(source, separator="\t", has_header=False)


def clips(source):
    import soundfile

    paths = [source.parent / json.loads(line)["audio_filepath"] for line in source.read_text().splitlines()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: len(soundfile.read(path, dtype="int16")[0]), paths))


def images(source):
    from PIL import Image

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: Image.open(path).getpixel((0, 0)), source.glob("*/*.jpg")))


def write(path, size_bytes, block=memoryview(os.urandom(1 << 20))):  # noqa: B008
    with path.open("wb", buffering=0) as file:
        while size_bytes:
            size_bytes -= file.write(block[:size_bytes])
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    kind, source, output, total = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
    {"parquet": parquet, "csv": csv, "jsonl": jsonl, "edges": edges, "clips": clips, "images": images}[kind](source)
    with ThreadPoolExecutor(2 * os.cpu_count()) as writers:
        starts = range(0, total, SHARD_BYTES)
        list(writers.map(lambda start: write(output / str(start), min(SHARD_BYTES, total - start)), starts))
