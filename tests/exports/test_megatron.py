"""Megatron's .bin and .idx: whole documents, token for token, or a refusal."""

import json
import os
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.errors import InputError
from tests.environments import ROOT
from tests.exports import samples
from tests.oracles import python_of
from tests.pipeline.corpora import built, write_lines
from tests.text.talks import write_tokenizer

PACK = {"feature": "input_ids", "length": 64}


def given_ids(first, size, count):
    """Documents whose first token tells them apart."""
    chance = np.random.default_rng(first)
    return [[first + n, *chance.integers(size, size=chance.integers(40)).tolist(), size - 1] for n in range(count)]


def spec_of(folder, size=1000, feature=None, **keys):
    """A spec of two sources, and their documents."""
    documents = {"web": given_ids(0, size, 120), "books": given_ids(200, size, 40)}
    sources = {
        name: {"path": write_lines(folder / f"{name}.jsonl", [{"text": ids} for ids in own]), "weight": weight}
        for (name, own), weight in zip(documents.items(), (0.7, 0.3), strict=True)
    }
    features = {"input_ids": {"type": "text", "vocabulary_size": size, **(feature or {})}}
    spec = {"sources": sources, "output": str(folder / "out"), "features": features, "split": samples.SPLIT}
    return spec | {"block_size": "4KB", "shard_size": "16KB"} | keys, documents


def texts(folder, **feature):
    rows = [{"text": "the cat" * (1 + n)} for n in range(5)]
    features = {"input_ids": {"type": "text", "tokenizer": write_tokenizer(folder / "tokenizer"), **feature}}
    return built(
        {"source": write_lines(folder / "raw.jsonl", rows), "output": str(folder / "out"), "features": features}
    )


def read(prefix):
    index, tokens = Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    lengths, offsets = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count)
    dtype = {8: "<u2", 4: "<i4", 5: "<i8"}[code]
    return [np.frombuffer(tokens, dtype, *place).tolist() for place in zip(lengths, offsets, strict=True)]


def test_packs_become_the_documents_of_each_source_and_split(tmp_path, client):
    spec, documents = spec_of(tmp_path, pack=PACK)
    uri, folder = built(spec).uri, tmp_path / "my export"
    done = CliRunner().invoke(
        app, ["export", uri, str(folder), "--to", "megatron", "--scheduler", client.scheduler.address]
    )
    train, valid = (
        [f"{folder}/{split}/{name}_text_document" for name in documents] for split in samples.SPLIT["fractions"]
    )
    saved = (folder / "megatron.args").read_text()
    assert shlex.split(saved) == ["--train-data-path", "0.7", train[0], "0.3", train[1], "--valid-data-path", *valid]
    assert saved in done.stdout
    assert [sorted(read(first) + read(second)) for first, second in zip(train, valid, strict=True)] == [
        *documents.values()
    ]
    spec["sources"]["books"]["weight"] = 0
    with pytest.raises(InputError, match="other data or with other options"):
        etl.export(built(spec), folder, "megatron")


@pytest.mark.parametrize(
    ("feature", "keys", "cause"),
    [
        ({}, {"pack": PACK | {"strategy": "concatenate"}}, "strategy: concatenate"),
        ({"max_length": 20, "too_long": "split"}, {}, "too_long: split"),
        ({"max_length": 20, "too_long": "truncate"}, {}, "too_long: truncate"),
    ],
)
def test_cut_documents_are_refused_unless_allowed(tmp_path, feature, keys, cause):
    data = built(spec_of(tmp_path, feature=feature, **keys)[0])
    with pytest.raises(InputError, match=f"`{cause}` has cut documents.*without `pack`"):
        etl.export(data, tmp_path / "export", "megatron")
    assert not (tmp_path / "export").exists()
    assert etl.export(data, tmp_path / "export", "megatron", allow_cut=True).splits["train"].rows >= 100


def test_a_loss_mask_is_not_dropped_unasked(tmp_path):
    data = samples.chat(tmp_path)
    with pytest.raises(InputError, match=r"no loss mask.*--drop-mask"):
        etl.export(data, tmp_path / "export", "megatron")
    result = etl.export(data, tmp_path / "export", "megatron", drop_mask=True)
    assert result.splits["train"].rows == data.rows()


def test_documents_end_with_one_end_token_unless_the_spec_says_otherwise(tmp_path):
    def exported(data, **options):
        folder = tmp_path / f"export-{len(list(tmp_path.iterdir()))}"
        etl.export(data, folder, "megatron", **options)
        return sorted(read(folder / "train/data_text_document"))

    plain, ended, bare = (texts(tmp_path / str(eos), eos=eos) for eos in (None, True, False))
    assert exported(plain) == exported(ended) == exported(bare, append_eod=True)
    assert exported(bare) == sorted(tokens[:-1] for tokens in exported(ended))


@pytest.mark.slow
def test_megatron_core_reads_the_export_token_for_token(tmp_path):
    # Only the package is installed there, and it runs beside this environment's torch.
    home = python_of("megatron").parent.parent
    cases = {"narrow": (250, {}), "packed": (65_536, {"pack": PACK}), "wide": (150_000, {}), "widest": (1 << 32, {})}
    expected = []
    for name, (size, keys) in cases.items():
        spec, documents = spec_of(tmp_path / name, size, **keys)
        etl.export(built(spec), tmp_path / name / "export", "megatron")
        expected.append([*documents.values()])
    command = [sys.executable, ROOT / "tests/exports/megatron_job.py", *(tmp_path / name / "export" for name in cases)]
    variables = os.environ | {"PYTHONPATH": str(next(home.glob("lib/*/site-packages")))}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr[-4000:]
    for found, documents in zip(json.loads(done.stdout.splitlines()[-1]), expected, strict=True):
        assert (found["train"]["weights"], found["valid"]["weights"]) == ([0.7, 0.3], None)
        pairs = zip(found["train"]["documents"], found["valid"]["documents"], strict=True)
        assert [sorted(train + valid) for train, valid in pairs] == documents
