"""Queries and frames, as kinds of source for test_contract.py."""

from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from tests.postgres import connect
from tests.tables import write


def add_sqlite(folder, rows, **options):
    from adbc_driver_sqlite import dbapi

    folder.mkdir(exist_ok=True)
    with dbapi.connect(str(folder / "shop.db"), autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("items", rows, mode="create_append")
    return {"sql": "select * from items", "connection": str(folder / "shop.db"), **options}


def add_postgres(address, folder, rows, **options):
    with connect(address) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("items", rows, mode="create_append")
    return {"sql": "select * from items", "connection": address, **options}


def add_frame(convert, folder, rows):
    write(folder / f"part-{len(list(folder.glob('*')))}.parquet", rows)
    return {"path": convert(pa.concat_tables(map(pq.read_table, sorted(folder.iterdir()))))}


def to_pandas(rows):
    import pandas as pd

    return rows.to_pandas(types_mapper=pd.ArrowDtype)


def to_polars(rows):
    import polars as pl

    return pl.from_arrow(rows)


def to_dask(rows):
    import dask.dataframe as dd

    return dd.from_pandas(to_pandas(rows), npartitions=2)


def to_dataset(rows):
    import datasets

    return datasets.Dataset(rows)


FRAMES = {
    "arrow table": lambda rows: rows,
    "pandas": to_pandas,
    "polars": lambda rows: to_polars(rows).lazy(),
    "dask": to_dask,
    "datasets": to_dataset,
}
ADD_FRAME = {name: partial(add_frame, convert) for name, convert in FRAMES.items()}
