"""The kinds of dataset that came with release 0.3.0. They are written as those of `kinds.py` are."""

import random
from datetime import datetime, timedelta

import pyarrow as pa

from tests.curation.dedup import document, edited
from tests.images.pictures import file_of, picture, put
from tests.sources.copied_kinds import add_sqlite
from tests.sources.lakes import add_delta
from tests.tables import ROW, write
from tests.text import talks

START = datetime(2026, 1, 1)
ORDER = ROW | {"price": {"type": "number", "column": "price"}, "shop": {"type": "category", "column": "shop"}}
NEW_ORDERS = [{"row": 0, "user": 3, "shop": "shop-1", "price": 2.5, "at": "2026-01-02 12:00:00"}]
TOKENS = {"type": "text", "tokenizer": "tokenizer"}


def orders(day):
    """One for each hour. Each day has a shop more."""
    chance, rows = random.Random(day), range(24 * day - 24, 24 * day)
    return {
        "row": list(rows),
        "user": [chance.randrange(8) for _ in rows],
        "shop": [f"shop-{n % (2 + day)}" for n in rows],
        "price": [chance.randrange(40) / 4 for _ in rows],
        "at": [START + timedelta(hours=n) for n in rows],
    }


def joins(folder, day):
    write(folder / f"raw/orders/day-{day}.parquet", orders(day))
    rates = {"shop": ["shop-0", "shop-1"], "rate": [day, 10 * day], "since": [START + timedelta(day - 1)] * 2}
    write(folder / f"raw/rates/day-{day}.parquet", rates)
    if day == 1:
        write(folder / "raw/users.parquet", {"user": range(7), "age": range(20, 27)})
    spec = {
        "source": {"path": "raw/orders", "time": "at"},
        "tables": {
            "users": {"path": "raw/users.parquet"},
            "rates": {"path": "raw/rates", "time": "since", "delay": "1h"},
            "earlier": {"path": "raw/orders", "time": "at"},
        },
        "join": [{"table": "users", "key": "user", "unmatched": "filter"}, {"table": "rates", "key": "shop"}],
        "aggregate": [
            {"table": "earlier", "key": "user", "window": "1d", "columns": {"n": "count(*)", "spend": "sum(price)"}},
            {"table": "earlier", "key": "user", "last": 3, "columns": {"shops": "list(shop)"}},
        ],
        "filter": "price > 0.5",
        "features": ROW
        | {"dense": {"type": "number", "columns": ["age", "rate", "n", "spend"]}}
        | {"shops": {"type": "category", "column": "shops"}},
    }
    return spec, None, NEW_ORDERS


def window(folder, day):
    write(folder / f"raw/day-{day}.parquet", orders(day))
    split = {"time": "at", "last": {"test": "6h"}, "gap": "1h"}
    return (
        {"source": {"path": "raw", "time": "at"}, "retain": "40h", "split": split, "features": ORDER},
        None,
        NEW_ORDERS,
    )


def means(folder, day):
    write(folder / f"raw/day-{day}.parquet", orders(day))
    mean = {"type": "target_mean", "columns": ["shop", "user"], "target": "price", "folds": 3, "smooth": 2}
    return {"features": ROW | {"mean": mean, "price": {"type": "target", "column": "price"}}}, None, NEW_ORDERS


def compacted(folder, day):
    write(folder / f"raw/day-{day}.parquet", orders(day))
    return {"features": ORDER}, None, NEW_ORDERS


def delta(folder, day):
    add_delta(folder / "raw", pa.table(orders(day)))
    return {"features": ORDER}, None, NEW_ORDERS


def sql(folder, day):
    add_sqlite(folder / "raw", pa.table(orders(day)).drop_columns("at"))
    source = {"sql": "select * from items", "connection": "raw/shop.db", "cursor": "row"}
    return {"source": source, "features": ORDER}, None, NEW_ORDERS


def curated(folder, day):
    """Of a day's pages, one is short, one quotes the exam, and two are a copy and a near copy of the first day's."""
    pages = [document(20 * day + n, 50) for n in range(8)]
    pages += [
        document(day, 9),
        [*document(day, 40), *document(99, 15)],
        document(20, 50),
        edited(document(21, 50), day),
    ]
    records = [{"row": 100 * day + n, "text": " ".join(["the", "and", *page])} for n, page in enumerate(pages)]
    talks.write_lines(folder / f"raw/pages/day-{day}.jsonl", records)
    spec = {
        "source": "raw/pages",
        "quality": {"column": "text", "rules": ["gopher"]},
        "dedup": [{"column": "text"}, {"column": "text", "near": 0.7}],
        "features": ROW | {"start": TOKENS | {"tokenizer": "characters", "max_length": 12, "too_long": "truncate"}},
    }
    return spec, None, [{"row": 0, "text": "too short to be kept"}]


def decontaminated(folder, day):
    spec, _, rows = curated(folder, day)
    if day == 1:
        talks.write_lines(folder / "raw/exam.jsonl", [{"question": " ".join(document(99, 15))}])
    against = {"path": "raw/exam.jsonl", "columns": ["question"]}
    spec = {"source": spec["source"], "decontaminate": {"column": "text", "against": against}, "features": ROW}
    return spec, None, rows


def mixed(folder, day):
    talks.write_tokenizer(folder / "tokenizer")
    texts = [{"row": 100 * day + n, "text": f"the {n} is a {'b' * (n % 5)}{day}"} for n in range(16)]
    talks.write_lines(folder / f"raw/web/day-{day}.jsonl", texts[:10])
    write(
        folder / f"raw/books/day-{day}.parquet",
        {"row": [own["row"] for own in texts[9:]], "body": [own["text"] for own in texts[9:]]},
    )
    sources = {
        "web": {"path": "raw/web", "weight": 1},
        "books": {"path": "raw/books", "weight": 3, "derive": {"text": "body"}},
    }
    spec = {"sources": sources, "dedup": {"column": "text"}, "features": ROW | {"input_ids": TOKENS}}
    return spec, None, [{"row": 0, "text": "the a"}]


def task(features, record):
    """A kind of text dataset. `record` makes one from two short texts."""

    def kind(folder, day):
        talks.write_tokenizer(folder / "tokenizer")
        records = [record(f"the {day} is {n}", f"a {'b' * (n % 3)}c") | {"row": 100 * day + n} for n in range(8)]
        talks.write_lines(folder / f"raw/day-{day}.jsonl", records)
        return {"features": ROW | features}, None, [record("Why?", "a shard") | {"row": 0}]

    return kind


def both(first, second):
    return {"first": first, "second": second}


def tagged(first, second):
    return {"words": first.split(), "tags": ["B-N" if word.isdigit() else "O" for word in first.split()]}


TASKS = {
    "completions": task({"input_ids": TOKENS | {"prompt": "first", "column": "second"}}, both),
    "pairs": task({"input_ids": TOKENS | {"columns": ["first", "second"]}}, both),
    "summaries": task({"input_ids": TOKENS | {"column": "first", "target": "second"}}, both),
    "tags": task({"input_ids": TOKENS | {"words": "words", "tags": "tags"}}, tagged),
    "preferences": task(
        {"pair": TOKENS | {"type": "preference"}},
        lambda first, second: {"prompt": first, "chosen": f" {second}", "rejected": " no"},
    ),
}


def images(folder, day):
    rows = [{"row": n, "path": f"{n}.png", "pet": ("cat", "dog")[n % 2]} for n in range(6 * day, 6 * day + 6)]
    for row in rows:
        put(folder / "raw" / row["path"], file_of(picture(row["row"]).resize((8, 6))))
    talks.write_lines(folder / f"raw/day-{day}.jsonl", rows)
    features = {"pixels": {"type": "image", "column": "path", "size": 4}, "pet": {"type": "label", "column": "pet"}}
    return {"source": "raw/*.jsonl", "features": ROW | features}, None, [{"row": 0, "path": "raw/6.png"}]


def links(folder, day):
    chance = random.Random(day)
    (folder / "raw").mkdir(exist_ok=True)
    edges = (f"n{chance.randrange(14)} n{chance.randrange(14)}\n" for _ in range(16))
    (folder / f"raw/day-{day}.edges").write_text("".join(edges))
    source = {"path": "raw", "walks": {"length": 4, "per_node": 1}, "holdout": {"validation": 0.2, "test": 0.2}}
    return {"source": source, "split": None, "features": {"walk": {"type": "walk"}}}, None, None


def triples(folder, day):
    rows = [{"head": f"e{n}", "relation": f"plus{day}", "tail": f"e{n + day}"} for n in range(12)]
    talks.write_lines(folder / f"raw/day-{day}.jsonl", rows)
    entity = {"type": "category", "shared": "entities"}
    features = {name: entity | {"column": name} for name in ("head", "tail")}
    return {"features": features | {"relation": {"type": "category", "column": "relation"}}}, None, rows[:2]


LATER_KINDS = TASKS | {
    kind.__name__: kind
    for kind in (joins, window, means, compacted, delta, sql, curated, decontaminated, mixed, images, links, triples)
}
