"""`python -m tests.frozen.make` freezes what this release writes, in a folder named for it. Never change an older one.

Each kind gets its source, spec, dataset and saved fitted state, and `expected.json` with what reading them gave.
All is built in a filesystem in memory, so that no file names a folder of the machine.
"""

import json
import os
import random
import shutil
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

import etl
import tests.loopback  # noqa: F401
from tests.audio import sounds
from tests.frozen.reading import FOLDER, STAMP_NS, plain, read_all
from tests.frozen.surface import surface
from tests.inline import build_inline
from tests.tables import write
from tests.text import talks

SMALL = {"shard_size": "4KiB", "block_size": "1KiB"}
SPLIT = {"fractions": {"train": 0.75, "test": 0.25}}


class Stamped(MemoryFileSystem):
    """Its files have the stamp that a local file has once its time is set to STAMP_NS."""

    protocol = "frozen"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("frozen://"))

    def find(self, path, **options):
        found = super().find(path, **options)
        if not options.get("detail"):
            return found
        return {name: info | {"generation": STAMP_NS} for name, info in found.items()}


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


def table(folder):
    write(folder / "raw/day-1.parquet", table_part(0, 60), row_group_size=25)
    write(folder / "raw/day-2.parquet", table_part(60, 30))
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
    return {"features": features, "split": SPLIT, **rules}, [row | {"at": str(row["at"])} for row in rows]


def csv(folder):
    columns = table_part(0, 40)
    lines = ["row;user;price;city;bought"]
    for n in range(40):
        price = str(columns["price"][n] or "N/A").replace(".", ",")
        lines.append(f"{n};{columns['user'][n]};{price};{columns['city'][n] or ''};{columns['bought'][n] or 'no'}")
    (folder / "raw").mkdir()
    (folder / "raw/sales.csv").write_text("\n".join([*lines, "40;cut short", ""]), "utf-8")
    features = {
        "row": {"type": "copy", "column": "row"},
        "price": {"type": "number", "column": "price", "scale": "minmax"},
        "city": {"type": "category", "column": "city"},
        "label": {"type": "label", "column": "bought"},
    }
    rows = [{"price": "N/A", "city": " Oslo "}, {"PRICE": 3.5, "city": "Rome"}]
    return {"features": features, "split": SPLIT | {"by": "user"}}, rows


def chat(folder):
    talks.write_tokenizer(folder / "tokenizer")
    records = [{"messages": own} for own in talks.random_talks(14, longest=3)]
    talks.write_lines(folder / "raw/talks.jsonl", [*records, {"messages": talks.said("No reply?")}])
    spec = {
        "features": {"input_ids": {"type": "chat", "tokenizer": "tokenizer"}},
        "pack": {"feature": "input_ids", "length": 160},
        "split": SPLIT,
    }
    return spec, [{"messages": talks.said("Why is the sky blue?", "It is a shard.")}]


def text(folder):
    talks.write_tokenizer(folder / "tokenizer")
    chance = random.Random(0)
    records = [{"row": n, "text": " ".join(chance.choices(talks.WORDS[:9], k=1 + n % 7))} for n in range(24)]
    talks.write_lines(folder / "raw/lines.jsonl", records)
    features = {
        "row": {"type": "copy", "column": "row"},
        "input_ids": {"type": "text", "tokenizer": "tokenizer", "eos": True},
        "letters": {"type": "text", "tokenizer": "characters"},
    }
    return {"features": features, "bucket": {"feature": "input_ids", "count": 3}, "split": SPLIT}, [{"text": "the Z"}]


def audio(folder):
    rows = [{"row": n, "audio_filepath": f"clips/{n}.wav", "text": f"clip {n}"} for n in range(9)]
    for n in range(8):
        sounds.save(folder / f"raw/clips/{n}.wav", sounds.noise(0.01 + n / 500, n, 8000), 8000)
    sounds.write_lines(folder / "raw/manifest.jsonl", rows)
    clip = {"type": "audio", "column": "audio_filepath", "sample_rate": 8000}
    features = {
        "row": {"type": "copy", "column": "row"},
        "audio": clip,
        "flac": clip | {"storage": "flac"},
        "mel": clip | {"log_mel": {"n_mels": 4, "win_length": 32, "hop_length": 32}},
        "transcript": {"type": "text", "column": "text", "tokenizer": "characters"},
    }
    spec = {"source": "raw/manifest.jsonl", "features": features, "bucket": {"feature": "audio", "count": 2}}
    samples = {"array": (sounds.noise(0.008, 99, 8000) / 32768).tolist(), "sampling_rate": 8000}
    return spec | {"split": SPLIT}, [{"audio_filepath": samples, "text": "clip x"}]


def graph(folder):
    chance = random.Random(0)
    edges = [f"n{chance.randrange(12)} n{chance.randrange(13)} {chance.randint(1, 4)}" for _ in range(36)]
    (folder / "raw").mkdir()
    (folder / "raw/links.edges").write_text("\n".join(["source target weight", *edges, "n1 n2 -1", ""]))
    walks = {"length": 6, "per_node": 3, "p": 0.5, "q": 2, "directed": True}
    return {"source": {"path": "raw", "walks": walks}, "features": {"walk": {"type": "walk"}}, "split": SPLIT}, None


def freeze(make, target):
    """The table is built twice, a day's file each time, and so has two versions and two segments."""
    memory, place = Stamped(), f"frozen://{make.__name__}"
    target.mkdir(parents=True)
    keys, rows = make(target)
    spec = {"source": "raw", "output": "dataset", "seed": 7, **SMALL, **keys}
    (target / "spec.json").write_text(json.dumps(spec, indent=1) + "\n")
    source = spec["source"] if isinstance(spec["source"], dict) else {"path": spec["source"]}
    moved = spec | {"source": source | {"path": f"{place}/{source['path']}"}, "output": f"{place}/dataset"}
    files = sorted(path for path in (target / "raw").rglob("*") if path.is_file())
    os.chdir(target)
    for lot in [files[:1], files[1:]] if make is table else [files]:
        for path in lot:
            memory.pipe_file(f"{place}/{path.relative_to(target)}", path.read_bytes())
        build_inline(moved)
    memory.get(f"{place}/dataset", str(target / "dataset"), recursive=True)

    data = etl.Dataset(moved["output"])
    data.save_fitted(target / "fitted")
    loader = data.batches("train", batch_size=2, seed=3)
    loader.set_epoch(1)
    steps = iter(loader)
    next(steps)
    state = loader.state_dict()
    expected = read_all(data) | {
        "state": state,
        "resumed": [plain(batch) for batch in steps],
        "new_rows": rows,
        "transformed": rows and plain(data.transform(rows)),
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in expected.items()]
    (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    target = FOLDER / etl.__version__
    if target.exists():
        raise SystemExit(f"Release {etl.__version__} is frozen already.")
    fsspec.register_implementation("frozen", Stamped)
    with tempfile.TemporaryDirectory() as name:
        for make in (table, csv, chat, text, audio, graph):
            freeze(make, Path(name) / make.__name__)
        (Path(name) / "api.txt").write_text("".join(f"{line}\n" for line in sorted(surface())))
        shutil.copytree(name, target)


if __name__ == "__main__":
    main()
