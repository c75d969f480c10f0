"""Tables that the two libraries write to MinIO, read by Dask's worker processes."""

import os

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, WriterProperties

import etl
from tests.flows.services import s3_server
from tests.servers import BUCKET
from tests.sources.lakes import add_delta, catalog_properties, copying, iceberg_table
from tests.tables import stored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


def rows(first, stop):
    """So wide that a file has several parts."""
    noise = np.random.default_rng(first).bytes(400 * (stop - first))
    blobs = [noise[at : at + 400] for at in range(0, len(noise), 400)]
    return pa.table({"row": np.arange(first, stop), "part": np.arange(first, stop) % 2, "blob": blobs})


def compare(source, expected, output, client):
    result = etl.build(copying(source, expected.column_names, output), client=client)
    found = stored(etl.Dataset(result.uri), by="row")
    assert found.equals(expected.cast(found.schema).sort_by("row"))


def test_delta(tmp_path, minio, client):
    uri, theirs = f"s3://{BUCKET}/delta", {"AWS_ENDPOINT_URL": minio, "AWS_ALLOW_HTTP": "true"}
    source = {"path": uri, "storage_options": {"endpoint_url": minio}}
    writing = {"partition_by": ["part"], "writer_properties": WriterProperties(max_row_group_size=4000)}
    add_delta(uri, rows(0, 24_000), storage_options=theirs, **writing)
    DeltaTable(uri, storage_options=theirs).delete("row < 100")
    compare(source, pa.table(DeltaTable(uri, storage_options=theirs).scan()), tmp_path, client)
    add_delta(uri, rows(24_000, 24_010), storage_options=theirs, **writing)
    assert etl.plan(copying(source, ["row", "part", "blob"], tmp_path)).files_to_read == 2
    compare(source, pa.table(DeltaTable(uri, storage_options=theirs).scan()), tmp_path, client)


def test_iceberg_by_folder_and_with_the_catalog_s_own_credentials(tmp_path, minio, client):
    store = {
        "warehouse": f"s3://{BUCKET}/iceberg",
        "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO",
        "s3.endpoint": minio,
        "s3.access-key-id": os.environ["AWS_ACCESS_KEY_ID"],
        "s3.secret-access-key": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    table = iceberg_table(tmp_path, rows(0, 1).schema, **store)
    table.update_spec().add_identity("part").commit()
    table.append(rows(0, 24_000))
    table.delete("row < 100")
    expected, options = table.scan().to_arrow(), catalog_properties(tmp_path) | store
    compare({"path": table.location(), "storage_options": {"endpoint_url": minio}}, expected, tmp_path / "a", client)
    compare({"catalog": "prod", "catalog_options": options, "table": "shop.orders"}, expected, tmp_path / "b", client)
