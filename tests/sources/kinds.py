"""Every kind of source that holds a table, for test_contract.py. A new kind is one function and one entry of KINDS."""

import io
import json
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.hub import serving_hub
from tests.sources.copied_kinds import ADD_FRAME, add_postgres, add_sqlite
from tests.sources.lakes import add_delta, add_iceberg
from tests.tables import write
from tests.web import serving_files


@dataclass(frozen=True)
class Kind:
    add: Callable
    """`add(folder, rows)` appends an Arrow table to the source in that folder, and returns its block of the spec."""
    lacks: tuple[str, ...] = ()
    """The columns of test_contract.TYPED whose type this kind cannot hold."""
    appends: bool = True
    """Whether a later build reads only the rows that were added."""


def next_file(folder, suffix):
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"part-{len(list(folder.iterdir()))}.{suffix}"


def add_parquet(folder, rows):
    write(next_file(folder, "parquet"), rows, row_group_size=1000)
    return {"path": str(folder)}


def add_arrow(folder, rows):
    with pa.ipc.new_file(next_file(folder, "arrow"), rows.schema) as writer:
        writer.write_table(rows, 1000)
    return {"path": str(folder)}


def add_csv(folder, rows):
    pyarrow.csv.write_csv(rows, next_file(folder, "csv"))
    return {"path": str(folder)}


def add_json(folder, rows):
    next_file(folder, "jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.to_pylist()))
    return {"path": str(folder)}


def add_lhotse(folder, rows):
    """A table's columns are the custom fields of cuts."""
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "r.wav"}]}
    cut = {"id": "c", "start": 0, "duration": 1, "channel": 0, "supervisions": [], "recording": recording}
    lines = (json.dumps(cut | {"custom": row}) + "\n" for row in rows.to_pylist())
    next_file(folder, "cuts.jsonl").write_text("".join(lines))
    return {"path": str(folder), "format": "lhotse"}


def add_images(folder, rows):
    """Class folders hold no table, but one may lie beside them."""
    part = next_file(folder, "images")
    write(
        part / "metadata.parquet", rows.append_column("file_name", pa.array([f"{n}.png" for n in rows["row"]], "str"))
    )
    (part / "0.png").touch()
    return {"path": str(folder)}


def postgres(request):
    return Kind(partial(add_postgres, request.getfixturevalue("postgres"), cursor="row"), lacks=("place",))


NOT_IN_SQLITE = ("price", "day", "at", "instant", "items", "place")


def add_excel(folder, rows):
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Data")
    for row in [rows.column_names, *(list(row.values()) for row in rows.to_pylist())]:
        sheet.append(row)
    book.save(next_file(folder, "xlsx"))
    return {"path": str(folder)}


def parquet_bytes(rows):
    pq.write_table(rows, sink := io.BytesIO(), row_group_size=1000)
    return sink.getvalue()


def add_zip(folder, rows):
    with zipfile.ZipFile(path := folder.with_suffix(".zip"), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"part-{len(archive.namelist())}.parquet", parquet_bytes(rows))
    return {"path": str(path)}


def on_hub(request):
    hub = (stack := ExitStack()).enter_context(serving_hub())
    request.addfinalizer(stack.close)

    def add(folder, rows):
        hub.repository().push({f"data/{len(hub.repository().commits)}.parquet": parquet_bytes(rows)})
        return hub.block("hf://datasets/me/rows/data")

    return Kind(add)


def on_web(request):
    server = (stack := ExitStack()).enter_context(serving_files())
    request.addfinalizer(stack.close)

    def add(folder, rows):
        server.files[f"/{len(server.files)}.parquet"] = parquet_bytes(rows)
        return {"path": [server.address + path for path in server.files]}

    return Kind(add)


# An entry that needs a server takes `marks=pytest.mark.slow`. It may be a function of pytest's `request` that gives a
# Kind, and so use fixtures.
KINDS = [
    pytest.param(Kind(add_parquet), id="parquet"),
    pytest.param(Kind(add_arrow), id="arrow"),
    pytest.param(Kind(add_csv, lacks=("price", "blob", "items", "place")), id="csv"),
    pytest.param(Kind(add_json, lacks=("price", "blob", "day", "at", "instant", "place")), id="json"),
    pytest.param(Kind(add_lhotse, lacks=("price", "blob", "day", "at", "instant", "items", "place")), id="lhotse"),
    pytest.param(Kind(add_images), id="images"),
    pytest.param(
        Kind(add_excel, lacks=("whole", "price", "at", "instant", "blob", "items", "place")),
        id="excel",
        marks=pytest.mark.slow,
    ),
    pytest.param(Kind(add_zip), id="zip", marks=pytest.mark.slow),
    pytest.param(on_hub, id="hub", marks=pytest.mark.slow),
    pytest.param(on_web, id="http", marks=pytest.mark.slow),
    pytest.param(Kind(add_delta), id="delta"),
    pytest.param(Kind(add_iceberg), id="iceberg", marks=pytest.mark.slow),
    pytest.param(Kind(partial(add_sqlite, cursor="row"), NOT_IN_SQLITE), id="sqlite", marks=pytest.mark.slow),
    pytest.param(postgres, id="postgres", marks=pytest.mark.slow),
    *(pytest.param(Kind(add, appends=False), id=name, marks=pytest.mark.slow) for name, add in ADD_FRAME.items()),
]
