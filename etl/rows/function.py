"""Load and call a user's function on Arrow batches. A build loads it, and a dataset stores only its name."""

import inspect
import os
import pkgutil
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from etl.errors import InputError
from etl.masking import has_password_or_signature, without_secrets
from etl.rows.dependencies import Dependencies, file_digest
from etl.rows.file_function import FileFunction
from etl.rows.siblings import MAIN, read_sources
from etl.sources.listing import list_files
from etl.sources.schema import plain_type
from etl.storage.credentials import masked_call
from etl.storage.filesystems import Options, absolute, protocol_of
from etl.storage.store import checksum

RowFunction = Callable[[pa.RecordBatch], Any]
# A folder that holds no file, for a listing that leaves none out.
_NO_OUTPUT = os.devnull


class LoadedFunction(NamedTuple):
    call: RowFunction
    digest: str
    """A hash of the function's code, so that a change rebuilds the rows."""
    inputs: str | None = None
    """A hash of the files, modules and values that it depends on, if any. A change rebuilds the rows, and keeps ids."""


def name_of(call: str | RowFunction) -> str:
    if isinstance(call, str):
        return masked_call(call)
    return f"{getattr(call, '__module__', '')}:{getattr(call, '__qualname__', type(call).__name__)}"


def load_function(
    call: str | RowFunction, folder: str, files: Sequence[str] = (), options: Options | None = None
) -> LoadedFunction:
    """Load `module:name`, or `file.py:name`. That path and `files` are relative to `folder`. Raises ValueError."""
    dependencies = Dependencies(folder)
    if isinstance(call, str):
        call, code, module = _imported(call, folder)
        if isinstance(call, FileFunction):
            siblings = {name: file for name, file in call.sources.modules.items() if name != MAIN}
            dependencies.add_siblings(siblings, call.modules)
        with suppress(SyntaxError, ValueError):  # a compiled module has no source
            dependencies.add_code(code, module)
    else:
        code = _code_of(call)
        dependencies.add_callable(call)
    inputs = [*dependencies.digests(), *(_files_digest(absolute(path, folder), options or {}) for path in files)]
    return LoadedFunction(call, checksum(code), checksum(repr(inputs).encode()) if inputs else None)


def named_function(call: str) -> RowFunction:
    """The function that a caller of `transform` names, with a path that starts at the working folder."""
    try:
        return _imported(call, absolute("."))[0]
    except ValueError as error:
        raise InputError(f"`function`: {error}.") from None


def _files_digest(uri: str, options: Options) -> str:
    """A digest of a file, a folder or a pattern. A local file counts by its content, and a remote one by its stamp."""
    try:
        files = list_files({"": [uri]}, options, _NO_OUTPUT)
    except InputError as error:
        raise ValueError(f"in `files`, {str(error).rstrip('.')}") from None
    local = protocol_of(uri) == "file"
    return repr([(file.name, file_digest(file.uri) if local else file.stamp) for file in files])


def _imported(call: str, folder: str) -> tuple[RowFunction, bytes, types.ModuleType]:
    place, _, name = call.rpartition(":")
    try:
        if without_secrets(place).endswith(".py"):
            found = FileFunction(read_sources(absolute(place, folder)), name)
            code, module = found.sources.modules[MAIN].code, found.modules[MAIN]
        else:
            found = pkgutil.resolve_name(call)
            module = pkgutil.resolve_name(place)
            code = Path(inspect.getfile(module)).read_bytes()
    except Exception as error:  # importing runs the user's code
        cause = without_secrets(str(error), place)
        raise ValueError(f"`{name_of(call)}` cannot be loaded: {type(error).__name__}: {cause}") from None
    if not callable(found.call if isinstance(found, FileFunction) else found):
        raise ValueError(f"`{name_of(call)}` is not a function")
    return found, code, module


def call_function(
    call: RowFunction, name: str, rows: pa.RecordBatch, expected: pa.Schema | None
) -> dict[str, pa.Array]:
    """Call the function on `rows` and return its columns, which must match `expected` if that is given."""
    try:
        given = call(rows)
        table = given if isinstance(given, pa.Table) else pa.table(given)
    except Exception as error:
        tried = " It is first given no rows, to learn its columns." if expected is None else ""
        raise InputError(f"The function `{name}` failed: {type(error).__name__}: {error}.{tried}") from None
    if len(table) != len(rows):
        raise InputError(f"The function `{name}` made {len(table)} rows of {len(rows)}. Leave rows out with `filter`.")
    schema = expected or pa.schema((field.name, plain_type(field.type)) for field in table.schema)
    found = {field.name: plain_type(field.type) for field in table.schema}
    if list(found) != schema.names or any(found[field.name] not in (field.type, pa.null()) for field in schema):
        raise InputError(
            f"The function `{name}` gave {_listed(table.schema)} where it gave {_listed(schema)} before. It must give "
            "the same columns and types for any rows, or none: make arrays with a type, as `pa.array(values, type)`."
        )
    return {field.name: table[field.name].combine_chunks().cast(field.type) for field in schema}


def _code_of(call: Any) -> bytes:
    """The function's source, with the plain values that it closes over or gets from `functools.partial`."""
    bound = [*getattr(call, "args", ()), *getattr(call, "keywords", {}).values()]
    call = getattr(call, "func", call)
    bound += [*(getattr(call, "__defaults__", None) or ())]
    code = getattr(call, "__code__", None)
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(call)
        bound += [*names.nonlocals.values(), *names.globals.values()]
    try:
        text = inspect.getsource(call if code else type(call))
    except (OSError, TypeError):
        text, bound = code.co_code.hex() if code else name_of(call), [*bound, *(code.co_consts if code else ())]
    bound = [without_secrets(v) if isinstance(v, str) and has_password_or_signature(v) else v for v in bound]
    return repr([text, [value for value in bound if isinstance(value, int | float | str | bytes)]]).encode()


def _listed(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name}: {field.type}" for field in schema)[:300]
