"""Tables that the two libraries write to MinIO, read by Dask's worker processes, and one larger than the budget."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, WriterProperties, convert_to_deltalake

import etl
from tests.benchmarks.giant_row_group import build_and_measure, write_giant
from tests.flows.services import s3_server
from tests.servers import BUCKET
from tests.sources.lakes import add_delta, catalog_properties, copying, delete_by_vector, iceberg_table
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


@contextmanager
def rest_catalog(table, config):
    """A catalog of one table, which lends `config` to those who have its token."""
    metadata = json.loads(table.metadata.model_dump_json())
    answers = {
        "/v1/config": {"defaults": {}, "overrides": {}},
        "/v1/namespaces/shop/tables/orders": {
            "metadata-location": table.metadata_location,
            "metadata": metadata,
            "config": config,
        },
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer CANARY1" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path.partition("?")[0]]).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_iceberg_by_folder_and_with_the_keys_that_a_catalog_lends(tmp_path, minio, client):
    keys = {
        "s3.endpoint": minio,
        "s3.access-key-id": os.environ["AWS_ACCESS_KEY_ID"],
        "s3.secret-access-key": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    writing = {"warehouse": f"s3://{BUCKET}/iceberg", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    table = iceberg_table(tmp_path, rows(0, 1).schema, **keys, **writing)
    table.update_spec().add_identity("part").commit()
    table.append(rows(0, 24_000))
    table.delete("row < 100")
    expected = table.scan().to_arrow()
    compare({"path": table.location(), "storage_options": {"endpoint_url": minio}}, expected, tmp_path / "a", client)
    in_sqlite = {"catalog": "prod", "catalog_options": catalog_properties(tmp_path) | keys, "table": "shop.orders"}
    assert etl.plan(copying(in_sqlite, ["row"], tmp_path / "b")).files_to_read == 2
    with rest_catalog(table, keys) as uri:
        compare(
            {"catalog_options": {"uri": uri, "token": "CANARY1"}, "table": "shop.orders"},
            expected,
            tmp_path / "b",
            client,
        )
    secrets = b"CANARY", keys["s3.secret-access-key"].encode()
    assert not [path for path in (tmp_path / "b").rglob("*.*") if any(s in path.read_bytes() for s in secrets)]


def test_a_table_larger_than_the_budget_builds_within_it(tmp_path):
    """It has one row group, of which a deletion vector takes every third row."""
    (folder := tmp_path / "table").mkdir()
    count = write_giant(folder / "giant.parquet", 540 << 20)
    convert_to_deltalake(folder)
    delete_by_vector(folder, range(0, count, 3), "u")
    run = build_and_measure(folder, tmp_path / "out", workers=1, memory="512MiB")
    assert etl.Dataset(tmp_path / "out").rows("train") == count * 2 // 3
    assert run.peak_bytes < 512 << 20 < (folder / "giant.parquet").stat().st_size
