"""A tiny source and spec of each kind of dataset. Each kind writes one day's file, so a later day can be added."""

import random
from datetime import datetime, timedelta

from tests.audio import sounds
from tests.tables import write
from tests.text import talks


def table_part(first, count):
    chance, rows = random.Random(first), range(first, first + count)
    return {
        "row": list(rows),
        "user": [f"user-{chance.randrange(30)}" for _ in rows],
        "price": [None if n % 11 == 3 else round(chance.lognormvariate(2, 1), 2) for n in rows],
        "visits": [chance.randrange(-1, 20) for _ in rows],
        "city": [chance.choice(["Oslo", "Oslo", "Lima", "東京", None, f"town-{first}", f"hamlet-{n}"]) for n in rows],
        "code": [chance.randrange(4 + first // 20) for _ in rows],
        "tags": [chance.sample(["red", "new", "big", "old"], chance.randrange(4)) for _ in rows],
        "at": [datetime(2024, 1, 1) + timedelta(hours=chance.randrange(9000)) for _ in rows],
        "point": [[chance.randrange(9) / 4, chance.randrange(9) / 2] for _ in rows],
        "bought": [None if n % 25 == 7 else chance.choice(["no", "no", "yes"]) for n in rows],
    }


def table(folder, day):
    """Like every kind, it returns the spec's keys, a column to stratify by, and new rows for `transform`."""
    first, count = {1: (0, 60), 2: (60, 30), 3: (90, 40)}[day]
    write(folder / f"raw/day-{day}.parquet", table_part(first, count), row_group_size=25)
    features = {
        "row": {"type": "copy", "column": "row"},
        "dense": {"type": "number", "columns": ["price", "visits"], "transform": "log1p", "indicator": True},
        "rank": {"type": "number", "column": "price", "scale": "robust", "missing": "median"},
        "sparse": {"type": "category", "columns": ["city", "code"], "min_count": 2},
        "hot": {"type": "category", "column": "code", "encoding": "one_hot"},
        "tags": {"type": "category", "column": "tags"},
        "hashed": {"type": "hash", "column": "user", "buckets": 16},
        "pair": {"type": "cross", "columns": ["city", "code"], "min_count": 2},
        "band": {"type": "bins", "column": "price", "count": 4},
        "when": {"type": "date", "column": "at", "parts": ["month", "hour"], "encoding": "id"},
        "point": {"type": "vector", "column": "point", "size": 2, "scale": "standard"},
        "spend": {"type": "target", "column": "twice"},
        "label": {"type": "label", "column": "bought"},
    }
    rules = {"derive": {"twice": "visits * 2"}, "filter": "visits >= 0"}
    columns = table_part(500, 4)
    rows = [{name: values[n] for name, values in columns.items()} | {"visits": n} for n in range(4)]
    return {"features": features, **rules}, "bought", [row | {"at": str(row["at"])} for row in rows]


def csv(folder, day):
    columns = table_part(100 * day, 24)
    lines = ["row;user;price;city;bought"]
    for row, user, price, city, bought in zip(*map(columns.get, lines[0].split(";")), strict=True):
        lines.append(f"{row};{user};{str(price or 'N/A').replace('.', ',')};{city or ''};{bought or 'no'}")
    (folder / "raw").mkdir(exist_ok=True)
    (folder / f"raw/day-{day}.csv").write_text("\n".join([*lines, "40;cut short", ""]), "utf-8")
    features = {
        "row": {"type": "copy", "column": "row"},
        "price": {"type": "number", "column": "price", "scale": "minmax"},
        "city": {"type": "category", "column": "city"},
        "label": {"type": "label", "column": "bought"},
    }
    return {"features": features}, "bought", [{"price": "N/A", "city": " Oslo "}, {"PRICE": 3.5, "city": "Rome"}]


def chat(folder, day):
    talks.write_tokenizer(folder / "tokenizer")
    records = [{"messages": turns, "topic": n % 2} for n, turns in enumerate(talks.random_talks(12, day, longest=3))]
    unanswered = {"messages": talks.said("No reply?"), "topic": 0}
    talks.write_lines(folder / f"raw/day-{day}.jsonl", [*records, unanswered])
    spec = {
        "features": {"input_ids": {"type": "chat", "tokenizer": "tokenizer"}},
        "pack": {"feature": "input_ids", "length": 160},
    }
    return spec, "topic", [{"messages": talks.said("Why is the sky blue?", "It is a shard.")}]


def text(folder, day):
    talks.write_tokenizer(folder / "tokenizer")
    chance = random.Random(day)
    records = [
        {"row": 100 * day + n, "text": " ".join(chance.choices(talks.WORDS[:9], k=1 + n % 7)), "topic": n % 2}
        for n in range(16)
    ]
    talks.write_lines(folder / f"raw/day-{day}.jsonl", records)
    features = {
        "row": {"type": "copy", "column": "row"},
        "input_ids": {"type": "text", "tokenizer": "tokenizer", "eos": True},
        "letters": {"type": "text", "tokenizer": "characters"},
    }
    return {"features": features, "bucket": {"feature": "input_ids", "count": 3}}, "topic", [{"text": "the Z"}]


def audio(folder, day):
    """The first row of each day names a clip that is not there."""
    numbers = range(100 * day, 100 * day + 9)
    for n in numbers[1:]:
        sounds.save(folder / f"raw/clips/{n}.wav", sounds.noise(0.005 + n % 100 / 1000, n, 8000), 8000)
    rows = [{"row": n, "audio_filepath": f"clips/{n}.wav", "text": f"clip {n}", "topic": n % 2} for n in numbers]
    sounds.write_lines(folder / f"raw/day-{day}.jsonl", rows)
    clip = {"type": "audio", "column": "audio_filepath", "sample_rate": 8000}
    features = {
        "row": {"type": "copy", "column": "row"},
        "audio": clip,
        "flac": clip | {"storage": "flac"},
        "mel": clip | {"log_mel": {"n_mels": 4, "win_length": 32, "hop_length": 32}},
        "transcript": {"type": "text", "column": "text", "tokenizer": "characters"},
    }
    spec = {"source": "raw/*.jsonl", "features": features, "bucket": {"feature": "audio", "count": 2}}
    samples = {"array": (sounds.noise(0.008, 99, 8000) / 32768).tolist(), "sampling_rate": 8000}
    return spec, "topic", [{"audio_filepath": samples, "text": "clip x"}]


def graph(folder, day):
    """Walks have no column to stratify by, and a graph is always one segment."""
    chance = random.Random(day)
    edges = [f"n{chance.randrange(12)} n{chance.randrange(13)} {chance.randint(1, 4)}" for _ in range(20)]
    (folder / "raw").mkdir(exist_ok=True)
    (folder / f"raw/day-{day}.edges").write_text("\n".join(["source target weight", *edges, "n1 n2 -1", ""]))
    walks = {"length": 6, "per_node": 3, "p": 0.5, "q": 2, "directed": True}
    return {"source": {"path": "raw", "walks": walks}, "features": {"walk": {"type": "walk"}}}, None, None


KINDS = {kind.__name__: kind for kind in (table, csv, chat, text, audio, graph)}
