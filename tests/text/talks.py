"""A small tokenizer that needs no download, conversations for it, and ways to look at what was built."""

import json
import random
from itertools import groupby
from pathlib import Path

import pyarrow as pa

import etl
from etl.features.ledger import Ledger
from etl.features.tokens.chat import Chat
from etl.features.tokens.preference import Preference

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MARKERS = ["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"]
WORDS = ["the", "a", "shard", "naïve", "東京", "🙂", "is", "x=1;", "assistant", "e", "\n", "  ", "42", "(ok)", "Why?"]


def write_tokenizer(folder, template=CHATML, **changes):
    """Byte-level BPE with a few merges, one of which joins a space to the next word."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(byte) for byte in kept] + [chr(256 + n) for n in range(256 - len(kept))]
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["Ġ", "a"], ["i", "s"]]
    tokens = [*MARKERS, *letters, *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": token, **flags} for n, token in enumerate(MARKERS)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges},
    }
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": template}
    Path(folder).mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def said(*texts, system=None):
    """A user and the assistant in turn."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def random_talks(count, seed=0, longest=12):
    chance = random.Random(seed)

    def text():
        return " ".join(chance.choices(WORDS, k=chance.randint(0, longest))) + chance.choice(["e", "ok.", "é"])

    return [
        said(*(text() for _ in range(2 * chance.randint(1, 3))), system=text() if chance.random() < 0.3 else None)
        for _ in range(count)
    ]


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def built(folder, records, features, **keys):
    source = write_lines(folder / "raw.jsonl", records)
    spec = {"source": str(source), "output": str(folder / "out"), "features": features, **keys}
    return etl.Dataset(etl.build(spec).uri)


def prepared(feature, records):
    """Each record as a dict of what is prepared, or as the reason for which it is turned away. And the encoder."""
    names = list(dict.fromkeys(name for record in records for name in record))
    schema = pa.schema([(name, pa.string()) for name in feature.inputs(names)])
    encoder = feature.encoder("input_ids", schema, feature.assets("."))
    columns = [encoder.from_python([record.get(name) for record in records], pa.string()) for name in schema.names]
    ledger = Ledger(len(records))
    rows = encoder.prepare(pa.RecordBatch.from_arrays(columns, schema=schema), ledger).to_pylist()
    found = [row if kept else "filtered" for row, kept in zip(rows, ledger.kept, strict=True)]
    for rejection in ledger.rejections:
        for row in rejection.rows:
            found[row] = rejection.reason
    encoder.counters = {name: count for name, count in ledger.counters().items() if count}
    return found, encoder


def encode_chat(records, **options):
    """Each record as (ids, mask), or as the reason for which it is turned away. And the encoder."""
    rows, encoder = prepared(Chat(type="chat", **options), records)
    return [row if isinstance(row, str) else (row["ids"], row["trained"]) for row in rows], encoder


def encode_preferences(records, **options):
    """The same, with a list of (ids, mask) for each record: one for each reply."""
    rows, encoder = prepared(Preference(type="preference", **options), records)
    names = ("input_ids", "input_ids_rejected")
    found = [
        row if isinstance(row, str) else [(row[n], row[f"{n}_trained"]) for n in names if n in row] for row in rows
    ]
    return found, encoder


def with_marks(row, encoder):
    """The text of (ids, mask), with its trained tokens between « and »."""
    runs = [
        (flag, [number for number, _ in own]) for flag, own in groupby(zip(*row, strict=True), lambda pair: pair[1])
    ]
    return "".join(("«{}»" if flag else "{}").format(encoder.tokenizer.decode(ids)) for flag, ids in runs)


def marked(record, **options):
    """A record's text with marks, or the reason for which it is turned away."""
    [row], encoder = encode_chat([record if isinstance(record, dict) else {"messages": record}], **options)
    return row if isinstance(row, str) else with_marks(row, encoder)


def short(text):
    return text.replace("<|start|>", "").replace("<|end|>", "$").replace("assistant\n", "a:").replace("user\n", "u:")
