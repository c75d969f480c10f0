"""Write made-up data for a page of the manual into the working folder: `python sample_data.py sales`."""

import csv
import json
import random
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def sales():
    """sales.csv: 20,000 visits to a shop, of which 20 have no label."""
    with Path("sales.csv").open("w") as file:
        print("visit,city,price,pages,bought", file=file)
        for visit in range(20_000):
            city = random.choice(["Oslo", "Oslo", "Lima", "Kyoto", ""])
            price, pages = round(random.uniform(1, 80), 2), random.randint(1, 12)
            bought = "yes" if random.gauss(pages, 2) > 7 + price / 20 else "no"
            print(visit, city, price, pages, bought if visit % 1000 else "", sep=",", file=file)


def shop():
    """Four tiny tables to join: impressions.csv, users.csv, prices.csv and events.csv."""
    tables = {
        "impressions": [
            "at,user,item,clicked",
            "2026-01-10 12:00,ann,tea,1",
            "2026-01-12 12:00,ann,jam,0",
            "2026-01-12 12:00,bob,tea,0",
        ],
        "users": ["user,age", "ann,34", "cy,51"],
        "prices": ["item,valid_from,price", "tea,2026-01-01,3.0", "tea,2026-01-11,3.5", "jam,2026-01-01,2.0"],
        "events": [
            "at,user,item,kind,amount",
            "2026-01-04 09:00,ann,tea,buy,6",
            "2026-01-10 11:55,ann,jam,buy,2",
            "2026-01-11 08:00,bob,jam,view,",
        ],
    }
    for name, lines in tables.items():
        Path(f"{name}.csv").write_text("\n".join(lines) + "\n")


def days(count):
    """days/: one file of clicks for each of the first `count` days of 2025. The items on offer keep changing."""
    Path("days").mkdir(exist_ok=True)
    minute = np.arange(1440)
    for day in range(int(count)):
        if not (path := Path(f"days/{day:03}.parquet")).exists():
            at = np.datetime64("2025-01-01", "s") + day * 86_400 + minute * 60
            pq.write_table(pa.table({"at": at, "item": 10 * day + minute % 40, "clicked": minute % 9 == 0}), path)


def chats():
    """chats.jsonl: 2,000 short conversations."""
    conversations = [
        [
            {"role": "user", "content": f"Count to {last}."},
            {"role": "assistant", "content": ", ".join(map(str, range(1, last + 1)))},
        ]
        for last in [*range(1, 21)] * 100
    ]
    write_lines("chats.jsonl", ({"messages": messages} for messages in conversations))


def corpora():
    """crawl.jsonl, with copies and junk in it; books.csv; and tests.jsonl, whose question is in the crawl."""
    things = ["river", "miller", "harbour", "winter", "garden", "captain", "letter", "village", "bridge", "orchard"]
    verbs = ["follows", "remembers", "crosses", "watches", "shelters", "describes", "outlasts", "supplies"]

    def prose(sentences):
        form, slots = "The {} {} the {} and {} a {} with its {}.", [things, verbs, things, verbs, things, things]
        return "\n".join(form.format(*map(random.choice, slots)) for _ in range(sentences))

    pages = [prose(8) for _ in range(400)]
    pages += [f"{page}\nShare this page." for page in pages[:60]] + ["Home | Shop | Contact"] * 40
    write_lines("crawl.jsonl", ({"url": f"/page/{n}", "text": text} for n, text in enumerate(pages)))
    write_lines("tests.jsonl", [{"question": " ".join(pages[200].split()[:20])}])
    with Path("books.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["title", "body"], *([f"Book {n}", prose(12)] for n in range(50))])


def speech():
    """speech/: 200 tones, and a manifest that also names a clip that does not exist."""
    import soundfile

    Path("speech").mkdir(exist_ok=True)
    pitches = [200 + 3 * n for n in range(201)]
    for n, hertz in enumerate(pitches[:-1]):
        times = np.arange(0, 0.3 + n**2 / 15_000, 1 / 22_050)
        soundfile.write(f"speech/{hertz}.flac", 0.3 * np.sin(2 * np.pi * hertz * times), 22_050)
    rows = ({"audio_filepath": f"{hertz}.flac", "text": f"a tone of {hertz} hertz"} for hertz in pitches)
    write_lines("speech/manifest.jsonl", rows)


def photos():
    """photos/red/ and photos/green/, with 20 images each."""
    from PIL import Image

    for colour in ("red", "green"):
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        for number in range(20):
            Image.new("RGB", (300 + number, 200), colour).save(f"photos/{colour}/{number}.jpg")


def graphs():
    """edges.tsv: ten clubs of twenty people, who mostly know their own club. triples.tsv: a knowledge graph."""
    with Path("edges.tsv").open("w") as file:
        for _ in range(1500):
            club = random.randrange(10)
            other = club if random.random() < 0.95 else random.randrange(10)
            print(f"club{club}-{random.randrange(20)}\tclub{other}-{random.randrange(20)}", file=file)
    Path("triples.tsv").write_text("".join(f"e{n}\tplus{step}\te{n + step}\n" for n in range(100) for step in (1, 2)))


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (sales, shop, days, chats, corpora, speech, photos, graphs)}
    if len(sys.argv) < 2 or sys.argv[1] not in writers:
        sys.exit(f"Name one of: {', '.join(writers)}.")
    random.seed(0)
    writers[sys.argv[1]](*sys.argv[2:])
