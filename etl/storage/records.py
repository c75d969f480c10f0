"""What every JSON record of the format shares: validation, safe paths, and references to other files."""

import base64
import json
from typing import Annotated, Any, TypeVar

import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeInt, TypeAdapter, ValidationError

from etl.errors import DatasetError
from etl.storage.store import Store, checksum

T = TypeVar("T")


def _inside(path: str) -> str:
    if "\\" in path or "\0" in path or "::" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError(f"the path {path!r} leads outside the dataset")
    return path


InsidePath = Annotated[str, AfterValidator(_inside)]


class Record(BaseModel):
    """A JSON record. Unknown keys are ignored: a key that changes a meaning needs a new format number."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class FileRef(Record):
    """An immutable file of the dataset."""

    path: InsidePath
    size_bytes: NonNegativeInt
    checksum: str


def put(store: Store, stem: str, suffix: str, data: Any, *, durable: bool = True) -> FileRef:
    """Store bytes under a name that includes their checksum, so that a name never changes its content."""
    digest = checksum(data)
    ref = FileRef(path=f"{stem}-{digest}{suffix}", size_bytes=len(data), checksum=digest)
    store.write(ref.path, data, durable=durable)
    return ref


def put_record(store: Store, stem: str, record: Record, *, durable: bool = True) -> FileRef:
    return put(store, stem, ".json", record.model_dump_json().encode(), durable=durable)


def get(store: Store, ref: FileRef) -> bytes:
    """A file's verified content."""
    try:
        data = store.read(ref.path)
    except FileNotFoundError:
        raise DatasetError(f"{store.place(ref.path)}: the file is missing.") from None
    if checksum(data) != ref.checksum:
        raise DatasetError(f"{store.place(ref.path)}: the file is damaged (its checksum differs from the manifest's).")
    return data


def load_json(data: bytes, place: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{place}: not valid JSON ({error}).") from None


def validated(kind: type[T], content: Any, place: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise DatasetError(f"{place}: {first_problem(error)}") from None


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"`{'.'.join(map(str, first['loc']))}`: {first['msg']}."


def get_record(store: Store, ref: FileRef, kind: type[T]) -> T:
    place = store.place(ref.path)
    return validated(kind, load_json(get(store, ref), place), place)


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def table_to_bytes(table: pa.Table | pa.RecordBatch, compression: str | None = None) -> pa.Buffer:
    """The table as an Arrow IPC file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write(table)
    return sink.getvalue()


def table_from_bytes(data: Any) -> pa.Table:
    return pa.ipc.open_file(pa.py_buffer(data)).read_all()
