"""Rows as Python values, from batches and from exports. A record has several rows where its tokens were cut."""

import io
import json
import tarfile
from collections import defaultdict
from functools import partial

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from tests.exports import test_megatron
from tests.exports.samples import samples_of, tar_rows

TOKEN_KEYS = ("input_ids", "labels", "token_type_ids", "completion_mask")


def rows_of(batch, case):
    """Without padding, and with a row for each document of a pack."""
    plain = {key: entry.tolist() if isinstance(entry, np.ndarray) else entry for key, entry in batch.items()}
    count = len(plain["row"])
    for number in range(count):
        row = {key: entry[number] for key, entry in plain.items() if not key.endswith("_length")}
        row |= {key: row[key][: plain[f"{key}_length"][number]] for key in row if f"{key}_length" in plain}
        if "position_ids" in row:
            yield from _unpacked(row)
            continue
        if case["tokens"] == "summary":
            row["summary"] = [token for token in row.pop("labels") if token != -100]
        length = sum(row.pop("attention_mask", ()))
        row |= {key: row[key][:length] for key in TOKEN_KEYS if key in row}
        if case["tokens"] == "preference":
            length = sum(plain["attention_mask"][count + number])
            row["rejected"] = [plain[key][count + number][:length] for key in ("input_ids", "completion_mask")]
        yield row


def _unpacked(pack):
    starts = [place for place, position in enumerate(pack.pop("position_ids")) if position == 0]
    ends = [*starts[1:], len(pack["input_ids"])]
    for number in range(len(pack["row"])):
        span = slice(starts[number], ends[number])
        yield {key: entry[span if key in TOKEN_KEYS else number] for key, entry in pack.items()}


def by_record(rows):
    found = defaultdict(list)
    for row in rows:
        # A missing float is NaN in a batch, and a pack does not train a document's first token.
        plain = {key: value if value == value else None for key, value in row.items()}
        if "labels" in row and row["labels"][0] == row["input_ids"][0]:
            plain["labels"] = [-100, *row["labels"][1:]]
        found[row["row"]].append(plain)
    return {n: sorted(own, key=lambda row: row.get("input_ids", [])) for n, own in found.items()}


def stored_rows(data, split, case):
    options = {"weights": False} if case["sources"] and split == "train" else {}
    batches = data.batches(split, batch_size=64, **options) if data.rows(split) else ()
    return by_record(row for batch in batches for row in rows_of(batch, case))


def exported_rows(folder, case, readers):
    """The rows of a split's Parquet files or tars, under the names that `rows_of` gives."""
    if case["export"] == "parquet":
        rows = [row for path in sorted(folder.glob("*.parquet")) for row in pq.read_table(path).to_pylist()]
    else:
        rows = readers("webdataset", folder) if readers else tar_rows(folder)
    return by_record(_as_in_a_batch(row, case) for row in rows)


def _as_in_a_batch(row, case):
    row.pop("attention_mask", None)
    files = {key: own["bytes"] if isinstance(own, dict) else own for key, own in row.items()}
    if case["audio"] == "samples":
        row["audio"] = (samples_of(files["audio"]) / 32768).tolist()
    if case["image"]:
        row["image"] = np.asarray(Image.open(io.BytesIO(files["image"]))).tolist()
    if case["tokens"] == "summary":
        row["summary"] = row.pop("labels")
    if case["tokens"] == "preference":
        prompt, *replies = (row.pop(f"{name}_ids") for name in ("prompt", "chosen", "rejected"))
        chosen, row["rejected"] = ([prompt + own, [0] * len(prompt) + [1] * len(own)] for own in replies)
        row["input_ids"], row["completion_mask"] = chosen
    return row


def nemo_clips(folder):
    """Each entry of a split's manifests, with its samples."""
    for manifest in sorted(folder.rglob("tarred_audio_manifest.json")):
        for entry in map(json.loads, manifest.read_text().splitlines()):
            with tarfile.open(manifest.with_name(f"audio_{entry['shard_id']}.tar")) as archive:
                yield entry, samples_of(archive.extractfile(entry["audio_filepath"]).read())


def megatron_documents(folder, readers):
    read = partial(readers, "megatron") if readers else test_megatron.read
    return [document for index in sorted(folder.glob("*.idx")) for document in read(index.with_suffix(""))]
