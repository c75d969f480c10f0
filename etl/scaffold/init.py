"""Write the drafted spec, and the JSON Schema with which an editor completes it."""

import json
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from etl.errors import InputError
from etl.masking import has_secrets
from etl.scaffold.copied import sample_of_frames, sample_of_query
from etl.scaffold.credentials import as_defaults, as_written
from etl.scaffold.draft import Draft, InitResult, Verbatim, comment
from etl.scaffold.features import draft_features
from etl.scaffold.lake import read_path
from etl.scaffold.model import Wanted, find_model
from etl.sources.sql.databases import sqlite_path
from etl.spec.given import frames_in
from etl.spec.schema import json_schema
from etl.spec.split import TRAIN
from etl.storage.filesystems import Options, absolute, protocol_of, without_secrets

# Hidden, so that a source in the same folder skips it.
SCHEMA_FILE = ".shard-etl.schema.json"


def write_spec(
    path: Any,
    spec: str | os.PathLike[str] | None,
    target: str | None,
    tokenizer: str | None,
    language: str | None = None,
    sql: str | None = None,
    storage_options: Options | None = None,
) -> InitResult:
    written = as_written(storage_options or {})
    is_path = sql is None and not frames_in(path)
    if written and not is_path:
        raise InputError("--storage-option is for files. A query's `connection` holds its credentials.")
    with ExitStack() as stack:
        options = stack.enter_context(as_defaults(absolute(path), written)) if written else {}
        return _write_spec(path, spec, target, tokenizer, language, sql, written, options)


def _write_spec(
    path: Any,
    spec: str | os.PathLike[str] | None,
    target: str | None,
    tokenizer: str | None,
    language: str | None,
    sql: str | None,
    written: Options,
    storage_options: Options,
) -> InitResult:
    frames = frames_in(path)
    source = "frame" if frames else absolute(path) if sql is None else _first_table(sql)
    if has_secrets(source):
        raise InputError(
            f"{without_secrets(source)}: a spec is no place for a password or a signature. Use --storage-option."
        )
    named = next(part for part in [*reversed(source.split("/")), "data"] if re.match(r"\w[^*?\[]*$", part))
    stem = re.sub(r"[^\w-]+", "_", named.partition(".")[0])
    if spec is not None and protocol_of(os.fspath(spec)) != "file":
        raise InputError(f"{without_secrets(os.fspath(spec))}: the spec is written to a local file, to be edited.")
    file = Path(f"{stem}.yaml" if spec is None else spec)
    if os.path.lexists(file):
        raise _exists(file)
    folder = absolute(file.parent)
    output = f"datasets/{stem if spec is None else file.stem}"
    draft, joins = Draft(), None
    if frames:
        sample = sample_of_frames(frames)
    elif sql is not None:
        sample = sample_of_query(connection := os.fspath(path), sql)
        # A file's path starts at the spec's folder.
        connection = _relative_to(folder, local) if (local := sqlite_path(connection)) else Verbatim(connection)
        draft.source |= {"sql": (Verbatim(sql), ""), "connection": (connection, "")}
    else:
        sample, joins = read_path(source, absolute(output, folder), target, storage_options)
        paths = {split: [_relative_to(folder, uri) for uri in listed] for split, listed in sample.paths.items()}
        short = {split: uris[0] if len(uris) == 1 else uris for split, uris in paths.items()}
        draft.source["path"] = short[TRAIN] if len(short) == 1 else short, ""
    draft.source["format"] = sample.format, "Build with etl.build(spec, source=frame)." * bool(frames)
    draft.source |= {key: (value, "") for key, value in sample.options.items()}
    draft.source |= {"storage_options": (written, "")} if written else {}
    draft.keys["output"] = output, ""
    if tokenizer is not None and Path(tokenizer).exists():
        tokenizer = _relative_to(folder, absolute(tokenizer))
    model = None if tokenizer is None else find_model(tokenizer, folder)
    draft_features(draft, sample, Wanted(target, model, language, folder), joins)
    for options, _ in draft.tables.values():
        uris = [_relative_to(folder, uri) for uri in options["path"]]
        options["path"] = uris[0] if len(uris) == 1 else uris
        options.update({"storage_options": written} if written else {})

    files = "1 file" if len(sample.files) == 1 else f"{len(sample.files):,} files"
    files = {"sql": "the query", "frame": "the frame"}.get(sample.format, files)
    sampled = f"{len(sample.rows):,} rows of {files}" if len(sample.rows) else files
    head = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        f"# Written by `etl init` from {sampled}. Check each guess.",
    ]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as sink:
            sink.write(draft.text([*head, *(line for remark in sample.remarks for line in comment(remark))]))
    except FileExistsError as error:
        raise _exists(Path(error.filename)) from None
    except OSError as error:
        raise InputError(f"{file}: the spec cannot be written there: {error.strerror}.") from None
    with suppress(OSError), (file.parent / SCHEMA_FILE).open("x", encoding="utf-8") as sink:
        json.dump(json_schema(), sink)
    return InitResult(
        spec=str(file),
        format=sample.format,
        files=len(sample.files),
        sampled_rows=len(sample.rows),
        features={name: options for name, (options, _) in draft.features.items()},
        time=draft.source.get("time", (None,))[0],
        tables={name: options for name, (options, _) in draft.tables.items()},
        join=tuple(options for options, _ in draft.join),
        aggregate=tuple(options for options, _ in draft.aggregate),
        left_out=draft.left_out,
        tables_left_out=draft.tables_left_out,
        remarks=tuple(sample.remarks),
        columns={name: draft.columns.get(name) or _columns(options) for name, (options, _) in draft.features.items()},
        task=draft.task,
        tokenizer=next(
            (options["tokenizer"] for options, _ in draft.features.values() if "tokenizer" in options), None
        ),
        tried_rows=draft.tried_rows,
        counts=dict(+draft.counts),
    )


def _first_table(sql: str) -> str:
    """A name for the spec."""
    match = re.search(r"\bfrom\s+(?:\w+\.)?(\w+)", sql, re.I)
    return match[1] if match else "query"


def _columns(options: dict[str, Any]) -> list[str]:
    return options.get("columns") or ([options["column"]] if "column" in options else [])


def _exists(file: Path) -> InputError:
    return InputError(f"{file}: the file exists, and is never overwritten. Name another with -o.")


def _relative_to(folder: str, path: str) -> str:
    """Make a path relative to `folder` if the two are close enough to be moved together."""
    if protocol_of(path) != "file" or (relative := os.path.relpath(path, folder)).startswith("../../"):
        return path
    return f"./{relative}" if relative.startswith("~") else relative
