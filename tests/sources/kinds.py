"""Every kind of source that holds a table, for test_contract.py. A new kind is one function and one entry of KINDS."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.csv
import pytest

from tests.sources.copied_kinds import ADD_FRAME, add_postgres, add_sqlite
from tests.sources.lakes import add_delta, add_iceberg
from tests.tables import write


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


def add_images(folder, rows):
    """Class folders hold no table, but one may lie beside them."""
    part = next_file(folder, "images")
    write(
        part / "metadata.parquet", rows.append_column("file_name", pa.array([f"{n}.png" for n in rows["row"]], "str"))
    )
    (part / "0.png").touch()
    return {"path": str(folder)}


def postgres(request, **options):
    add = partial(add_postgres, request.getfixturevalue("postgres"), **options)
    return Kind(add, lacks=("place",), appends=bool(options))


NOT_IN_SQLITE = ("price", "day", "at", "instant", "items", "place")
# An entry that needs a server takes `marks=pytest.mark.slow`. It may be a function of pytest's `request` that gives a
# Kind, and so use fixtures.
KINDS = [
    pytest.param(Kind(add_parquet), id="parquet"),
    pytest.param(Kind(add_arrow), id="arrow"),
    pytest.param(Kind(add_csv, lacks=("price", "blob", "items", "place")), id="csv"),
    pytest.param(Kind(add_json, lacks=("price", "blob", "day", "at", "instant", "place")), id="json"),
    pytest.param(Kind(add_images), id="images"),
    pytest.param(Kind(add_delta), id="delta"),
    pytest.param(Kind(add_iceberg), id="iceberg", marks=pytest.mark.slow),
    pytest.param(Kind(add_sqlite, NOT_IN_SQLITE, appends=False), id="sqlite", marks=pytest.mark.slow),
    pytest.param(Kind(partial(add_sqlite, cursor="row"), NOT_IN_SQLITE), id="sqlite with a cursor"),
    pytest.param(postgres, id="postgres", marks=pytest.mark.slow),
    pytest.param(partial(postgres, cursor="row"), id="postgres with a cursor", marks=pytest.mark.slow),
    *(
        pytest.param(Kind(add, appends=False), id=name, marks=() if name == "pandas" else pytest.mark.slow)
        for name, add in ADD_FRAME.items()
    ),
]
