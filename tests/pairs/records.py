"""The records of every case. Each follows from its number and its edition, and starts its text with both."""

import random
import re
from datetime import datetime, timedelta
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from tests.audio.sounds import encoded, noise
from tests.images.pictures import file_of

START, HOUR = datetime(2024, 3, 1), timedelta(hours=1)
PART_ROWS = 16
# The first record of the second source, and of the files that are held out.
SECOND, HELD_OUT = 96, 192
QUESTION = "Which river carries the most sand into its delta?"
WORDS = ["the", "and", "with", "have", "river", "miller", "winter", "stone", "field", "light", "north", "bread", "sand"]
LISTS = ("items", "place", "words", "tags", "messages")


def samples(n):
    return noise(0.03 + 0.01 * (n % 5), n)


def colour(n):
    return (n, 250 - n, 40 * (n % 5))


@cache
def clip(n):
    return encoded(samples(n))


@cache
def picture(n):
    return file_of(Image.new("RGB", (6, 4), colour(n)))


@cache
def record(n, edition=0):
    # A topic recurs within a file and in the second source. An address also does in the next file, and in `test`.
    topic = n - 5 if n % 8 == 5 else 3 if n == SECOND + 3 else n
    address = n - 15 if n % 16 == 9 and 16 < n < SECOND else 2 if n == HELD_OUT + 1 else topic
    prose = " ".join(["the and", *random.Random(topic).choices(WORDS, k=70 + 4 * (topic % 7))])
    body = f"Buy {prose[8:40]}" if n % 12 == 7 else f"{prose}. {QUESTION}" if n % 24 == 10 else prose
    question, answer = f"Why is {n} here?", "It is" + " so" * (1 + n % 4)
    words = ["the", "river", "Ann", "Oslo"][: 1 + n % 4]
    return {
        "row_id": n,
        "at": START + HOUR * (n if n < SECOND else 3 * (n % PART_ROWS) + 0.25 * (n // SECOND)),
        "user": f"u{n % 9}",
        "city": None if n % 13 == 8 else "Quito" if 48 <= n < 52 else ["Oslo", "Lima", "Zürich"][n % 3],
        "kind": "spam" if n % 10 == 6 else "ham",
        "x": None if n % 11 == 4 else n % 17 + 0.5 + edition,
        "price": n % 7 + 0.25,
        "outcome": None if n == 27 else ["lost", "lost", "won"][n // 2 % 3],
        "clicked": int(n % 3 == 0),
        "fold": "abacabd"[n % 7],
        "topic": f"t{topic}",
        "address": f"page{address}",
        "text": f"Row {n} edition {edition}. {body}",
        "question": question,
        "answer": answer,
        "worse": "No" + " no" * (n % 3),
        "items": [f"i{n % 5 + more}" for more in range(1 + n % 3)],
        "place": [n + 0.5, 1.5],
        "words": words,
        "tags": ["name" if word.istitle() else "other" for word in words],
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
    }


def part(first, edition=0):
    """The records of one file. A new edition corrects every other one."""
    return [record(n, edition * (n % 2)) for n in range(first, first + PART_ROWS)]


SCHEMA = pa.Table.from_pylist(part(0)).schema


def tables(edition=0):
    """No user `u8` is known, and an edition corrects an age and an amount."""
    return {
        "users": [{"user": f"u{n}", "age": 20.0 + n + edition * (n == 2)} for n in range(8)],
        "events": [
            {"user": f"u{n % 7}", "at": START + HOUR * (n - 9.5), "amount": n + edition * (n == 30) + 0.5}
            for n in range(70)
        ],
    }


def widened(batch):
    """The `function` that gives a source of texts or walks the other columns."""
    given = batch.column(0).to_pylist()
    numbers = given if "walk" in batch.schema.names else [map(int, re.findall(r"\d+", text)[:2]) for text in given]
    table = pa.Table.from_pylist([record(*own) for own in numbers], SCHEMA)
    columns = {name: table[name].combine_chunks() for name in SCHEMA.names if name not in batch.schema.names}
    rows = table["row_id"].to_pylist()
    return columns | {make.__name__: pa.array(map(make, rows), pa.binary()) for make in (clip, picture)}


def doubled(batch):
    return {"doubled": pc.multiply(batch["price"], 2)}


def widened_and_doubled(batch):
    return (columns := widened(batch)) | doubled(columns)
