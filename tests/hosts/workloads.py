"""Four small workloads. Each writes its files under `folder/raw`, and returns its spec for raw files at `raw`."""

import random
from datetime import datetime, timedelta

from tests.audio import sounds
from tests.tables import ROW, write
from tests.text import talks

ROWS = 6000


def table(folder):
    chance, start = random.Random(0), datetime(2024, 1, 1)
    ages = [chance.randrange(18, 80) for _ in range(300)]
    write(folder / "raw/users.parquet", {"user": range(len(ages)), "age": ages})
    for first in range(0, ROWS, 1000):
        for name in ("orders", "events"):
            users = [chance.randrange(len(ages)) for _ in range(1000)]
            times = [start + timedelta(minutes=chance.randrange(40_000)) for _ in users]
            columns = {"row": range(first, first + 1000), "user": users, "at": times}
            write(folder / f"raw/{name}/{first}.parquet", columns | {"spend": [ages[user] / 50 for user in users]})
    return lambda raw: {
        "source": {"path": f"{raw}/orders", "time": "at"},
        "tables": {"users": {"path": f"{raw}/users.parquet"}, "events": {"path": f"{raw}/events", "time": "at"}},
        "join": [{"table": "users", "key": "user"}],
        "aggregate": [
            {"table": "events", "key": "user", "window": "7d", "columns": {"n": "count(*)", "last": "max(row)"}}
        ],
        "split": {"fractions": {"train": 0.9, "validation": 0.1}},
        "features": {
            **ROW,
            "dense": {"type": "number", "columns": ["age", "n", "last"]},
            "user": {"type": "category", "column": "user"},
            "spend": {"type": "target", "column": "spend"},
        },
    }


def text(folder):
    """Only the driver has the tokenizer. A third of the documents are copies, half of them with a word more."""
    chance = random.Random(1)
    talks.write_tokenizer(folder / "tokenizer")
    documents = [" ".join(chance.choices(talks.WORDS, k=60)) for _ in range(400)]
    documents += documents[:100] + [f"{document} the" for document in documents[100:200]]
    chance.shuffle(documents)
    for first in range(0, 600, 100):
        talks.write_lines(folder / f"raw/text/{first}.jsonl", [{"text": own} for own in documents[first : first + 100]])
    return lambda raw: {
        "source": {"path": f"{raw}/text"},
        "dedup": [{"column": "text"}, {"column": "text", "near": 0.75}],
        "features": {"input_ids": {"type": "text", "tokenizer": "tokenizer"}},
        "pack": {"feature": "input_ids", "length": 512},
    }


def audio(folder):
    for n in range(20):
        sounds.save(folder / f"raw/speech/clips/{n}.wav", sounds.noise(0.05 + n / 200, n, 8000), 8000)
    rows = [{"row": n, "audio_filepath": f"clips/{n % 20}.wav"} for n in range(120)]
    for first in range(0, len(rows), 20):
        sounds.write_lines(folder / f"raw/speech/{first}.jsonl", rows[first : first + 20])
    return lambda raw: {
        "source": {"path": f"{raw}/speech/*.jsonl"},
        "features": ROW | {"audio": {"type": "audio", "column": "audio_filepath", "sample_rate": 16_000}},
        "bucket": {"feature": "audio", "count": 3},
    }


def graph(folder):
    chance = random.Random(2)
    (folder / "raw/graph").mkdir(parents=True)
    for part in range(3):
        edges = (f"n{chance.randrange(500)} n{chance.randrange(500)}\n" for _ in range(1000))
        (folder / f"raw/graph/{part}.edges").write_text("".join(edges))
    return lambda raw: {
        "source": {"path": f"{raw}/graph", "walks": {"length": 20, "per_node": 4, "p": 0.5, "q": 2}},
        "features": {"walk": {"type": "walk"}},
    }


WORKLOADS = {kind.__name__: kind for kind in (table, text, audio, graph)}
