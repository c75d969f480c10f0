"""Write Delta Lake and Iceberg tables with their own libraries, and by hand what those can read but not write."""

import base64
import json
import struct
import uuid
import zlib
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.inline import build_inline
from tests.tables import stored

Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)


def copying(source, names, output, **keys):
    return {
        "source": source,
        "output": str(output),
        "features": {n: {"type": "copy", "column": n} for n in names},
    } | keys


def assert_builds(source, expected, output, by="row", **keys):
    """Build the columns of `expected`, a library's own scan, and compare."""
    expected = pa.table(expected)
    data = etl.Dataset(build_inline(copying(source, expected.column_names, output, **keys)).uri)
    found = [row for split in data.splits for row in stored(data, split).to_pylist()]
    found, wanted = (sorted(rows, key=lambda row: row[by]) for rows in (found, expected.to_pylist()))
    assert found == wanted, (found[:4], wanted[:4])
    assert data.manifest.accounts.read == len(expected)
    return data


def add_delta(folder, rows, **options):
    from deltalake import write_deltalake

    write_deltalake(str(folder), rows, mode="append", **options)
    return {"path": str(folder)}


def delta_actions(folder, kind):
    lines = (line for path in sorted(folder.glob("_delta_log/*.json")) for line in path.read_text().splitlines())
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit_to_delta(folder, *actions):
    version = len(list(folder.glob("_delta_log/*.json")))
    (folder / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def with_delta_features(*names):
    return {
        "protocol": {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": names, "writerFeatures": names}
    }


def vector_bytes(positions):
    from pyroaring import BitMap64

    return struct.pack("<I", 1681511377) + BitMap64(positions).serialize()


def framed(data):
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def delete_by_vector(folder, positions, storage):
    """Give the table's last file a deletion vector: inline (`i`), by id (`u`) or by path (`p`)."""
    data, name, added = vector_bytes(positions), uuid.uuid4(), delta_actions(folder, "add")[-1]
    vector = {"storageType": storage, "sizeInBytes": len(data), "cardinality": len(positions)}
    if storage == "i":
        vector["pathOrInlineDv"] = base64.b85encode(data, pad=True).translate(Z85).decode()
    else:
        (folder / "ab").mkdir(exist_ok=True)
        (path := folder / "ab" / f"deletion_vector_{name}.bin").write_bytes(b"\1" + framed(b"other") + framed(data))
        by_id = "ab" + base64.b85encode(name.bytes).translate(Z85).decode()
        vector |= {"pathOrInlineDv": by_id if storage == "u" else path.as_uri(), "offset": 14}
    removed = {key: added[key] for key in ("path", "dataChange", "deletionVector") if key in added}
    commit_to_delta(
        folder, with_delta_features("deletionVectors"), {"remove": removed}, {"add": added | {"deletionVector": vector}}
    )


def catalog_properties(folder):
    return {"type": "sql", "uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}


def iceberg_table(folder, schema, **properties):
    """The table `shop.orders` of a catalog in this folder."""
    from pyiceberg.catalog import load_catalog

    folder.mkdir(parents=True, exist_ok=True)
    catalog = load_catalog("prod", **catalog_properties(folder) | properties)
    catalog.create_namespace_if_not_exists("shop")
    return catalog.create_table_if_not_exists("shop.orders", schema)


def add_iceberg(folder, rows):
    iceberg_table(folder, rows.schema).append(rows)
    return {"catalog": "prod", "catalog_options": catalog_properties(folder), "table": "shop.orders"}


def add_iceberg_file(table, path, content, file_format):
    """Commit a file, which may hold deletes, to a table without partitions."""
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
    from pyiceberg.typedef import Record

    file = DataFile.from_args(
        content=DataFileContent[content],
        file_path=path.as_uri(),
        file_format=FileFormat[file_format],
        partition=Record(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = 0
    kind = ManifestContent.DATA if content == "DATA" else ManifestContent.DELETES
    with (
        mock.patch.object(ManifestWriterV2, "content", return_value=kind),
        table.transaction() as transaction,
        transaction.update_snapshot().fast_append() as append,
    ):
        append.append_data_file(file)


def delete_by_position(table, path, positions):
    """`positions` are by data file. The suffix of `path` chooses between a Parquet file and deletion vectors."""
    if path.suffix == ".parquet":
        pq.write_table(
            pa.Table.from_pylist([{"file_path": f, "pos": n} for f in positions for n in positions[f]]), path
        )
    else:
        body, blobs = b"PFA1", []
        for file, rows in positions.items():
            blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
            data = framed(vector_bytes(rows))
            blobs += [blob | {"offset": len(body), "length": len(data), "properties": {"referenced-data-file": file}}]
            body += data
        footer = json.dumps({"blobs": blobs}).encode()
        path.write_bytes(body + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
    add_iceberg_file(table, path, "POSITION_DELETES", path.suffix[1:].upper())
