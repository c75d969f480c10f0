"""Every kind of source, as a function that writes one part of it. The cases of a kind take its forms in turn."""

import io
import json
import shutil
import sqlite3
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from tests.audio.sounds import RATE, encoded
from tests.images.pictures import put
from tests.pairs.records import LISTS, PART_ROWS, clip, picture, samples
from tests.postgres import connect
from tests.sources import kinds, lakes
from tests.sources.copied_kinds import FRAMES, add_postgres, add_sqlite


class Form(NamedTuple):
    write: Callable
    """`write(place, first, rows)` replaces the part that starts at record `first`, and returns the spec's block."""
    lists: bool = True
    """Whether it holds lists and times. If not, they are text."""
    only: tuple[str, ...] = ()
    """If it holds no table: the columns that it gives."""


class Place(NamedTuple):
    folder: Path
    request: object
    """pytest's, for the fixtures of servers."""
    state: dict


def as_written(record, form, media):
    """A record with the paths of its clip and its picture."""
    n = record["row_id"]
    row = record | {"clip": str(media / f"{n}.wav"), "picture": str(media / f"{n}.png")}
    texts = {name: json.dumps(row[name]) for name in LISTS} | {"at": str(row["at"])}
    return row if form.lists else row | texts


def in_folders(write, **options):
    """Each part is a folder, which `write(folder, rows)` fills."""

    def write_part(place, first, rows):
        shutil.rmtree(folder := place.folder / f"part-{first:03}", ignore_errors=True)
        if rows:
            folder.mkdir(parents=True)
            write(folder, rows)
        return {"path": str(place.folder), **options}

    return write_part


def as_table(add):
    return in_folders(lambda folder, rows: add(folder, pa.Table.from_pylist(rows)))


def lines(name, line):
    return lambda folder, rows: put(folder / name, "".join(f"{line(row)}\n" for row in rows))


def all_files(place, first, rows):
    """Parquet files by name, for sources that are written whole."""
    files = place.state.setdefault("files", {})
    files[f"{first:03}.parquet"] = rows and kinds.parquet_bytes(pa.Table.from_pylist(rows))
    return {name: content for name, content in sorted(files.items()) if content}


def to_zip(place, first, rows):
    place.folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(place.folder / "rows.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in all_files(place, first, rows).items():
            archive.writestr(name, content)
    return {"path": str(place.folder / "rows.zip")}


def to_http(place, first, rows):
    server = place.request.getfixturevalue("web")
    files = {f"/{place.folder.name}/{name}": content for name, content in all_files(place, first, rows).items()}
    server.files |= files
    return {"path": [server.address + path for path in files]}


def to_hub(place, first, rows):
    hub = place.request.getfixturevalue("hub")
    content = kinds.parquet_bytes(pa.Table.from_pylist(rows)) if rows else None
    hub.repository().push({f"{place.folder.name}/{first:03}.parquet": content})
    return hub.block(f"hf://datasets/me/rows/{place.folder.name}")


def to_frame(convert, place, first, rows):
    tables = (pq.read_table(io.BytesIO(content)) for content in all_files(place, first, rows).values())
    return {"path": convert(pa.concat_tables(tables))}


def replacing(delete, add):
    """For a table that deletes the rows which meet a condition, and appends."""

    def write_part(place, first, rows):
        if first in place.state:
            delete(place, f"row_id >= {first} and row_id < {first + PART_ROWS}")
        if rows:
            place.state[first] = place.state["block"] = add(place, pa.Table.from_pylist(rows))
        return place.state["block"]

    return write_part


def delete_in_delta(place, condition):
    from deltalake import DeltaTable

    DeltaTable(str(place.folder)).delete(condition)


def add_iceberg(place, rows):
    place.state["table"] = table = place.state.get("table") or lakes.iceberg_table(place.folder, rows.schema)
    table.append(rows)
    return {"path": table.location().removeprefix("file://")}


def delete_in_sqlite(place, condition):
    with closing(sqlite3.connect(place.folder / "shop.db")) as connection, connection:
        connection.execute(f"delete from items where {condition}")


def delete_in_postgres(place, condition):
    with connect(place.request.getfixturevalue("postgres")) as connection, connection.cursor() as cursor:
        cursor.execute(f"delete from items where {condition}")


def sqlite(**options):
    return Form(replacing(delete_in_sqlite, lambda place, rows: add_sqlite(place.folder, rows, **options)), False)


def to_postgres(place, rows):
    return add_postgres(place.request.getfixturevalue("postgres"), None, rows, cursor="row_id")


def tar(folder, rows):
    with tarfile.open(folder / "rows.tar", "w") as archive:
        for row in rows:
            n = row["row_id"]
            for ending, content in {"txt": row["text"].encode(), "wav": clip(n), "png": picture(n)}.items():
                (member := tarfile.TarInfo(f"{n:03}.{ending}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))


def media(name, content, *listings, beside=None, **options):
    """A file `name` for each record, with its number for `{}`. Its text is in `listings`, or in a file `beside` it."""

    def write(folder, rows):
        for row in rows:
            put(path := folder / name.format(row["row_id"]), content(row["row_id"]))
            if beside:
                put(path.with_suffix(beside[0]), beside[1].format(**row, ms=len(samples(row["row_id"])) * 1000 // RATE))
        for listing in listings:
            listing(folder, rows)

    column = "image" if content is picture else "audio"
    return Form(in_folders(write, **options), only=("text", column))


def listed(name, pattern, header=""):
    return lambda folder, rows: put(folder / name, header + "".join(pattern.format(**row) + "\n" for row in rows))


def cut(row):
    n, seconds = row["row_id"], len(samples(row["row_id"])) / RATE
    recording = {"id": f"r{n}", "sources": [{"type": "file", "channels": [0], "source": f"{n:03}.wav"}]}
    span = {"start": 0, "duration": seconds, "channel": 0}
    said = {"id": f"s{n}", "recording_id": f"r{n}", "text": row["text"], **span}
    return json.dumps({"id": f"c{n}", **span, "supervisions": [said], "recording": recording, "type": "MonoCut"})


def flac(n):
    return encoded(samples(n), format="FLAC")


def edge(row):
    """Each node leads to its edition, so that its one walk tells its record."""
    return f"{row['row_id']} {row['text'].split()[3].rstrip('.')}"


WAV, TXT = "{:03}.wav", (".txt", "{text}")
WALKS = {"length": 2, "per_node": 1, "directed": True}
KINDS = {
    "parquet": [Form(as_table(kinds.add_parquet))],
    "arrow": [Form(as_table(kinds.add_arrow))],
    "csv": [Form(as_table(kinds.add_csv), False)],
    "json": [Form(in_folders(lines("rows.jsonl", partial(json.dumps, default=str))))],
    "excel": [Form(as_table(kinds.add_excel), False)],
    "zip": [Form(to_zip)],
    "web": [Form(to_http), Form(to_hub)],
    "delta": [Form(replacing(delete_in_delta, lambda place, rows: lakes.add_delta(place.folder, rows)))],
    "iceberg": [Form(replacing(lambda place, condition: place.state["table"].delete(condition), add_iceberg))],
    "sql": [sqlite(), sqlite(cursor="row_id"), Form(replacing(delete_in_postgres, to_postgres), False)],
    "frame": [Form(partial(to_frame, convert)) for convert in FRAMES.values()],
    "text": [Form(in_folders(listed("rows.txt", "{text}"), format="text"), only=("text",))],
    "webdataset": [Form(in_folders(tar), only=("text", "audio", "image"))],
    "images": [
        media("{:03}.png", picture, beside=TXT),
        media("{:03}.png", picture, listed("metadata.csv", "{row_id:03}.png,{text}", "file_name,text\n")),
    ],
    "speech": [
        media(WAV, clip, beside=TXT),
        media(WAV, clip, beside=(".vtt", "WEBVTT\n\n00:00.000 --> 00:00.{ms:03}\n{text}\n")),
        media("1-2-{:03}.flac", flac, listed("1-2.trans.txt", "1-2-{row_id:03} {text}")),
        media("wavs/{:03}.wav", clip, listed("metadata.csv", "{row_id:03}|{text}|{text}")),
        media(
            "clips/{:03}.wav",
            clip,
            listed("validated.tsv", "c\t{row_id:03}.wav\t{text}", "client_id\tpath\tsentence\n"),
        ),
        media(WAV, clip, listed("wav.scp", "u{row_id:03} {row_id:03}.wav"), listed("text", "u{row_id:03} {text}")),
        media(WAV, clip, lines("cuts.jsonl", cut)),
    ],
    "edges": [Form(in_folders(lines("rows.edges", edge), format="edges", walks=WALKS), only=("walk",))],
}
