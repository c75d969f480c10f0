"""Many tiny Parquet files, which compiled loops read together, against pyarrow."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.errors import InputError
from etl.sources import chunks, units
from etl.sources.base import Probing, Request
from etl.sources.listing import list_files
from etl.sources.parquet import format
from etl.sources.parquet.format import Parquet
from etl.sources.parquet.small_files import read_files
from etl.sources.schema import SourceSchema

pytestmark = pytest.mark.slow

NUMBERS = [
    *map(pa.type_for_alias, ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "date32", "duration[s]"]),
    pa.timestamp("ns", "UTC"),
]


def table_of(seed, rows):
    rng = np.random.default_rng(seed)
    words = ["", "é", "a" * 70, "ab" * 200, "abcdefghijk" * 9, *(rng.bytes(n).hex() for n in (1, 4, 9, 300))]
    columns = {
        str(kind): pa.array(rng.integers(0, 256, rows * kind.byte_width, np.uint8).view(f"u{kind.byte_width}") // 3 * 2)
        for kind in NUMBERS
    }
    columns = {name: values.view(kind) for (name, values), kind in zip(columns.items(), NUMBERS, strict=True)}
    columns |= {"float": pa.array(rng.random(rows, np.float32)), "double": pa.array(rng.normal(size=rows))}
    columns |= {"runs": pa.array(np.arange(rows) // 40), "flag": pa.array(rng.random(rows) < 0.5)}
    columns |= {str(kind): pa.array(rng.choice(words, rows)).cast(kind) for kind in (pa.string(), pa.binary())}
    gaps = [pa.array(rng.random(rows) < rng.choice([0, 0.05, 0.5, 1])) for _ in columns]
    table = pa.table(
        {name: pa.compute.if_else(gap, None, columns[name]) for name, gap in zip(columns, gaps, strict=True)}
    )
    return table.append_column(pa.field("required", pa.int32(), nullable=False), pa.array(range(rows), pa.int32()))


def written(table, **options):
    pq.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "none", "write_statistics": False},
        {"use_dictionary": False},
        {"data_page_size": 1, "write_batch_size": 16, "dictionary_pagesize_limit": 200},
    ],
)
def test_each_type_and_kind_of_page_is_decoded_as_it_was_written(version, options):
    tables = [table_of(seed, rows) for seed, rows in enumerate([1, 7, 8, 100, 700])]
    contents = [written(table, data_page_version=version, **options) for table in tables]
    found = read_files(contents, list(map(len, tables)), Request(tables[0].schema, 1 << 20))
    found.validate(full=True)
    assert pa.table(found).cast(tables[0].schema).equals(pa.concat_tables(tables))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_damaged_file_is_declined_or_read_as_pyarrow_reads_it(version):
    table, rng = table_of(0, 60).select(["int64", "runs", "flag", "binary", "required"]), np.random.default_rng(0)
    whole, declined = written(table, data_page_version=version, store_schema=False, write_statistics=False), 0
    for _ in range(1500):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.integers(256)
        found = read_files([whole, bytes(content)], [60, 60], Request(table.schema, 1 << 20))
        declined += found is None
        try:
            expected = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            continue  # perhaps for a field that no value depends on
        assert found is None or found.slice(60).to_pydict() == expected.to_pydict()
    assert 100 < declined < 1400


def chunks_of(folder, monkeypatch, *, together, chunk_bytes=1 << 20):
    monkeypatch.setattr(format, "_MANY_FILES", 1 if together else 10**9)
    monkeypatch.setattr(chunks, "_MANY_FILES", 1 if together else 10**9)
    files = list_files({"train": [str(folder)]}, {}, "/nowhere")
    probes = Parquet().probe_all(files, Probing(0, {}))
    columns = SourceSchema(files, [probe.schema for probe in probes])
    request, [unit] = Request(columns.select(columns.names), chunk_bytes), units.cut_units(files, probes, 1 << 30)
    return probes, list(chunks.read_unit(Parquet(), unit, request))


def test_a_folder_of_unlike_files_gives_the_same_rows_either_way(tmp_path, monkeypatch):
    table = table_of(0, 30).select(["int32", "string"])
    late = pa.array([2**62] * 30, pa.timestamp("us"))
    kinds = [
        lambda path: pq.write_table(table, path),
        lambda path: pq.write_table(table, path, compression="zstd"),
        lambda path: pq.write_table(table, path, row_group_size=20),
        lambda path: pq.write_table(table, path, write_page_checksum=True),
        lambda path: pq.write_table(table.slice(0, 0), path),
        lambda path: pq.write_table(table.cast(pa.schema({"int32": "i8", "string": "large_string"})), path),
        lambda path: pq.write_table(table.append_column("list", pa.array([[1]] * 30)), path),
        lambda path: pq.write_table(table.append_column("late", late), path),
        lambda path: table.to_pandas().rename_axis("row").to_parquet(path),
        lambda path: table.to_pandas()[["string"]].to_parquet(path),
        lambda path: pl.from_arrow(table).write_parquet(path, compression="snappy"),
    ]
    for part, write in enumerate([*kinds, None]):
        (folder := tmp_path / f"part={part}").mkdir()
        for number, own in enumerate([write] * 2 if write else kinds):
            own(folder / f"{number}.parquet")
    results = []
    for together in (True, False):
        probes, chunks = chunks_of(tmp_path, monkeypatch, together=together)
        schemas = [probe.schema.serialize() for probe in probes]
        origins = np.concatenate([chunk.origins for chunk in chunks]).tolist()
        results.append((probes, schemas, origins, pa.Table.from_batches([chunk.rows for chunk in chunks])))
    assert results[0] == results[1]


def test_usual_files_need_no_library_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    for number in range(5):
        pq.write_table(table_of(number, 20), tmp_path / f"{number}.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(format, "opened", None)
        assert [len(chunk.rows) for chunk in chunks_of(tmp_path, patch, together=True)[1]] == [100]
    content = (path := tmp_path / "3.parquet").read_bytes()
    path.write_bytes(content[:4] + bytes(30) + content[34:])
    with pytest.raises(InputError, match=r"3\.parquet: the Parquet file is damaged"):
        chunks_of(tmp_path, monkeypatch, together=True)


def test_a_file_is_cut_alike_whatever_files_come_before_it(tmp_path, monkeypatch):
    cuts = []
    for name, rows in (("b", 3000), ("a", 700)):
        pq.write_table(pa.table({"x": [[n] * 9 for n in range(rows)]}), tmp_path / f"{name}.parquet")
        chunks = chunks_of(tmp_path, monkeypatch, together=False, chunk_bytes=1 << 17)[1]
        last = (units.split_origins(chunk.origins[-1:]) for chunk in chunks)
        cuts.append([int(positions[0]) for files, positions in last if files[0] == len(cuts)])
    assert len(cuts[0]) > 1
    assert cuts[0] == cuts[1]
