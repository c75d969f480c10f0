import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.sources.base import Request
from etl.sources.chunks import read_unit
from etl.sources.listing import list_files
from etl.sources.parquet.format import Parquet
from etl.sources.schema import SourceSchema
from etl.sources.units import cut_units
from tests.tables import ROW, build, shard_bytes, stored, write


def names(*paths, output="/nowhere"):
    return [file.name for file in list_files({"train": list(map(str, paths))}, {}, str(output))]


def read(path, columns=None):
    """The source as one table, read as a build reads it."""
    files = list_files({"train": [str(path)]}, {}, "/nowhere")
    probes = [Parquet().probe(file, 0, {}) for file in files]
    source = SourceSchema(files, [probe.schema for probe in probes])
    request = Request(source.select(columns or source.names), 1 << 20)
    units = cut_units(files, probes, 1 << 20)
    return pa.Table.from_batches(
        [c.rows for unit in units for c in read_unit(Parquet(), unit, request)], request.schema
    )


def test_a_folder_a_glob_a_list_and_a_trailing_slash_read_alike(tmp_path):
    parts = [str(write(tmp_path / "raw" / f"part{n}", {"row": range(10 * n, 10 * n + 10)})) for n in range(3)]
    forms = [
        [f"{tmp_path}/raw"],
        [f"{tmp_path}/raw/"],
        [f"{tmp_path}/raw/part*"],
        [f"file://{tmp_path}/raw"],
        parts[::-1],
    ]
    built = [build(tmp_path, ROW, source=form, output=f"out{n}") for n, form in enumerate(forms)]
    assert stored(built[0], by="row")["row"].to_pylist() == list(range(30))
    assert all(shard_bytes(data) == shard_bytes(built[0]) for data in built)


def test_markers_documents_and_the_output_are_passed_over(tmp_path):
    others = ["_SUCCESS", ".a.crc", "a.crc", "_temporary/0/a", "_metadata", ".git/x", "README.md", "spec.yaml", "out/x"]
    for name in [*others, "a", "_k=1/b", "deep/er/c"]:
        write(tmp_path / name, {"x": [1]})
    assert names(tmp_path, output=tmp_path / "out") == ["_k=1/b", "a", "deep/er/c"]
    assert names(tmp_path / "*", output=tmp_path / "out") == ["_k=1/b", "a", "deep/er/c"]
    assert names(tmp_path / "_temporary") == ["0/a"]


def test_brackets_links_and_repeats(tmp_path):
    for name in ("raw/a[1]", "raw/a1", "elsewhere/b"):
        write(tmp_path / name, {"x": [1]})
    (tmp_path / "raw" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "raw" / "loop").symlink_to(tmp_path / "raw")
    assert names(tmp_path / "raw" / "a[1]") == ["a[1]"]
    assert names(tmp_path / "raw" / "a[0-9]") == ["a1"]
    assert names(tmp_path / "raw", tmp_path / "raw" / "a1") == ["a1", "a[1]", "linked/b"]
    assert names(tmp_path / "raw" / "a1", tmp_path / "elsewhere") == ["elsewhere/b", "raw/a1"]
    with pytest.raises(etl.InputError, match="a1: the file is in both the `train` and the `test` source"):
        list_files({"train": [f"{tmp_path}/raw"], "test": [f"{tmp_path}/raw/a1"]}, {}, "/nowhere")
    with pytest.raises(etl.InputError, match=r"\*.parquet: no file matches"):
        names(tmp_path / "raw" / "*.parquet")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_schemas_widen_to_their_union(tmp_path, order):
    narrow = {"x": pa.array([1], pa.int32()), "s": pa.nulls(1), "d": pa.array(["p"]).dictionary_encode(), "bad": [1]}
    wide = {"x": [2**40], "y": [1.5], "s": pa.array(["t"], pa.large_string()), "d": ["q"], "bad": ["unread"]}
    write(tmp_path / order[0], narrow)
    write(tmp_path / order[1], wide)
    table = read(tmp_path, ["x", "y", "s", "d"]).sort_by("x")
    assert table.schema.types == [pa.int64(), pa.float64(), pa.string(), pa.string()]
    assert table.to_pydict() == {"x": [1, 2**40], "y": [None, 1.5], "s": [None, "t"], "d": ["p", "q"]}


def test_hive_partitions_become_typed_columns(tmp_path):
    write(tmp_path / "year=2024" / "zip=007" / "city=New%20York" / "a", {"x": [1]})
    write(tmp_path / "year=2025" / "zip=123" / "city=__HIVE_DEFAULT_PARTITION__" / "a", {"x": [2]})
    first = {"x": 1, "year": 2024, "zip": "007", "city": "New York"}
    assert read(tmp_path).to_pylist() == [first, {"x": 2, "year": 2025, "zip": "123", "city": None}]
    assert read(tmp_path / "year=2024").to_pylist() == read(tmp_path / "year=2024/*/*/a").to_pylist() == [first]


def test_a_file_with_none_of_the_columns_still_gives_its_rows(tmp_path):
    write(tmp_path / "a", {"x": [1]})
    write(tmp_path / "b", {"other": range(100)})
    assert read(tmp_path, ["x"])["x"].to_pylist() == [1] + [None] * 100


def test_files_of_other_writers_read_as_pyarrow_reads_them_whole(real_data):
    paths = sorted((real_data / "parquet-testing").rglob("*.parquet"))
    assert len(paths) > 50
    for path in paths:
        # In nanoseconds, pyarrow's default, Spark's distant times wrap around.
        expected = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        found = read(path, expected.column_names)
        for ours, theirs in zip(found.columns, expected.columns, strict=True):
            # The texts are for NaN, which equals nothing.
            assert ours.equals(theirs.cast(ours.type)) or repr(ours.to_pylist()) == repr(theirs.to_pylist()), path


@pytest.mark.parametrize("columns", [["s"], ["s", "flag"], ["flag"]], ids="+".join)
def test_batches_grow_to_full_size_whoever_decodes_the_columns(tmp_path, columns):
    rows = range(100_000)
    table = pa.table({"s": [str(n) for n in rows], "flag": [n % 3 == 0 for n in rows]}).select(columns)
    [file] = list_files({"train": [str(write(tmp_path / "a", table))]}, {}, "/nowhere")
    request = Request(table.schema, 1 << 20)
    batches = [records.rows for records in Parquet().read(file, Parquet().probe(file, 0, {}).parts, request)]
    assert pa.Table.from_batches(batches).select(columns).equals(table)
    assert len(batches) <= 3 + len(table) // request.chunk_rows


def test_a_large_row_group_is_checked_by_its_checksums_and_keeps_text_that_is_not_utf8(tmp_path):
    texts = [f"value {n}".encode() for n in range(40_000)]
    table, options = (
        pa.table({"s": pa.array(texts).view(pa.string())}),
        {"compression": "none", "write_statistics": False},
    )
    path = write(tmp_path / "checked", table, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"value 777", b"value 778", 1))
    with pytest.raises(etl.InputError, match="damaged"):
        read(path)
    path = write(tmp_path / "plain", table, **options)
    path.write_bytes(path.read_bytes().replace(b"value 777", b"value \xff77", 1))
    assert read(path)["s"].cast(pa.binary()).to_pylist() == [*texts[:777], b"value \xff77", *texts[778:]]
