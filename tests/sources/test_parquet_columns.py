"""The compiled decoder of large row groups, against pyarrow. A build would fall back on pyarrow without a word."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.errors import InputError
from etl.sources.base import Request
from etl.sources.parquet.columns import read_columns
from etl.sources.parquet.footer import Footer
from tests.sources.test_parquet import read

NUMBERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64()]
OPTIONS = st.fixed_dictionaries(
    {
        "compression": st.sampled_from(["none", "snappy", "zstd"]),
        "use_dictionary": st.booleans(),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "version": st.sampled_from(["1.0", "2.6"]),
        "data_page_size": st.sampled_from([100, 1 << 20]),
        "dictionary_pagesize_limit": st.sampled_from([200, 1 << 20]),
        "write_batch_size": st.sampled_from([7, 1024]),
    }
)


def table_of(rows, distinct, missing, seed=0):
    rng = np.random.default_rng(seed)

    def codes():
        """With long runs of one value, and of nulls."""
        repeats = rng.choice([1, 1, 1, 50], rows)
        drawn, absent = rng.integers(0, distinct, rows), rng.random(rows) < missing
        absent[0] = False
        return np.repeat(drawn, repeats)[:rows], np.repeat(absent, repeats[::-1])[:rows]

    columns = {}
    for kind in NUMBERS:
        numbers, absent = codes()
        columns[str(kind)] = pa.array(((numbers - 9) * 1000003).astype(kind.to_pandas_dtype()), mask=absent)
    for name, longest in (("short", 3), ("long", 60), ("coded", 9)):
        numbers, absent = codes()
        columns[name] = pa.array(["é" * (n % longest) + str(n) * (n % 3) for n in numbers.tolist()], mask=absent)
    table = pa.table(columns)
    return table.cast(pa.schema(field.with_nullable(missing > 0) for field in table.schema))


def decoded(data, sizes=(1, 63, 1000, 10**6)):
    reader, table = pq.ParquetFile(handle := pa.BufferReader(data)), {}
    names, rows = reader.schema_arrow.names, reader.metadata.row_group(0).num_rows
    cuts = np.diff(np.unique(np.minimum(np.cumsum([0, *sizes]), rows))).tolist()
    for name, column in read_columns(
        reader,
        handle,
        Footer(handle, reader.metadata, names).chunks(0),
        rows,
        ["coded"],
        Request(reader.schema_arrow, 16 << 20),
    ).items():
        table[name] = pa.chunked_array([column.take(count) for count in cuts])
        table[name].validate(full=name != "coded" and not pa.types.is_string(table[name].type))
    return table


def assert_as_pyarrow(data):
    expected, found = pq.ParquetFile(pa.BufferReader(data)).read_row_group(0), decoded(data)
    assert sorted(found) == sorted(expected.column_names)
    assert pa.types.is_dictionary(found["coded"].type)
    for name, column in found.items():
        assert column.cast(expected[name].type).equals(expected[name]), name


def written(table, **options):
    pq.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


@given(st.integers(1, 3000), st.sampled_from([1, 2, 300, 10**6]), st.sampled_from([0, 0.02, 0.5, 0.99]), OPTIONS)
def test_columns_are_those_of_pyarrow(rows, distinct, missing, options):
    assert_as_pyarrow(written(table_of(rows, distinct, missing, seed=rows), **options))


@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb"])
def test_large_row_groups_of_each_writer(tmp_path, writer):
    table, path = table_of(70_000, 10**6, 0.1), tmp_path / "a.parquet"
    table = table.append_column("wide codes", pa.array(np.arange(70_000) % 40_000))
    if writer == "pyarrow":
        pq.write_table(table, path)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(path)
    else:
        duckdb.from_arrow(table).write_parquet(str(path))
    assert_as_pyarrow(path.read_bytes())
    assert read(path).equals(table)


def test_floats_keep_their_bits():
    values = np.array([np.nan, -0.0, np.inf, 5e-324, -np.nan] * 9)
    found = decoded(written(pa.table({"x": pa.array(values, from_pandas=False)})))["x"].to_numpy()
    assert found.tobytes() == values.tobytes()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"write_page_checksum": True},
        {"use_dictionary": False, "column_encoding": {"int64": "DELTA_BINARY_PACKED", "long": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_other_forms_are_left_to_pyarrow(options):
    assert not decoded(written(table_of(500, 20, 0.1).select(["int64", "long"]), **options))


def flipped(data, places, rng):
    return (data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :] for at in places)


def footer_start(data):
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


@pytest.mark.parametrize("options", [{"compression": "none"}, {"data_page_version": "2.0"}, {"compression": "zstd"}])
def test_a_damaged_column_is_left_to_pyarrow_or_read_as_it_would(options):
    table, rng = table_of(600, 40, 0.2).select(["int32", "long", "coded"]), np.random.default_rng(0)
    data = written(table, data_page_size=100, dictionary_pagesize_limit=200, write_batch_size=200, **options)
    left_out = 0
    for damaged in flipped(data, rng.integers(4, footer_start(data), 400).tolist(), rng):
        left_out += len(table.columns) - assert_not_misread(damaged, table)
    assert left_out > 20


def test_no_flipped_bit_among_the_nulls_shifts_the_values():
    rng = np.random.default_rng(0)
    table = pa.table({"x": pa.array(np.arange(1200) % 5, mask=rng.random(1200) < 0.2)})
    data = written(table, compression="none")
    first = pq.read_metadata(pa.BufferReader(data)).row_group(0).column(0).data_page_offset
    assert sum(assert_not_misread(damaged, table) for damaged in flipped(data, [*range(first, first + 250)] * 4, rng))


def assert_not_misread(damaged, table):
    """Returns how many columns were decoded."""
    for name, column in (found := decoded(damaged)).items():
        try:
            expected = pq.ParquetFile(pa.BufferReader(damaged)).read([name])[name]
        except (OSError, pa.ArrowException):
            # The damage must then be in a field that no value depends on.
            expected = table[name]
        assert column.cast(expected.type).equals(expected), name
    return len(found)


def test_a_flipped_bit_in_the_footer_gives_rows_or_an_error_that_names_the_file(tmp_path):
    """It must not end the process, as asking pyarrow about a damaged column does."""
    data, path, errors = written(pa.table({"x": np.arange(33_000) % 7}), store_schema=False), tmp_path / "a", []
    for damaged in flipped(data, [*range(footer_start(data), len(data) - 8)] * 3, np.random.default_rng(0)):
        path.write_bytes(damaged)
        try:
            read(path)
        except InputError as error:
            errors.append(str(error))
    assert len(errors) > 100
    assert [error for error in errors if str(path) not in error] == []
