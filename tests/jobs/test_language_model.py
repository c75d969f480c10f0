"""docs/examples/language_model: curation, a mixture that changes on resuming, chat tuning and DPO."""

import gzip
import json
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import etl

pytestmark = pytest.mark.slow

ORACLE = Path(__file__).with_name("language_oracle.py")


def found(job, *arguments):
    return json.loads(job.beside_transformers(ORACLE, *arguments).splitlines()[-1])


@pytest.fixture(scope="module")
def job(example, forks):
    job = example("language_model", forks)
    job.beside_transformers("generate.py")
    for spec in ("corpus", "chats", "preferences"):
        job.etl("build", f"{spec}.yaml")
    return job


@pytest.fixture(scope="module")
def corpus(job):
    return etl.Dataset(job.folder / "datasets" / "corpus")


@pytest.fixture(scope="module")
def trained_rows(job):
    """The rows before the interruption, and those after it."""
    before = found(job, "watch", "pretrain.py", "--stop", 20)
    return before, found(job, "watch", "pretrain.py", "--weights", "web=0.2", "books=0.8")


def packs(corpus, split, source):
    [batch] = corpus.batches(split, batch_size=10_000, source=source, weights=False)
    return batch["input_ids"].tolist()


def test_the_corpus_has_the_words_of_each_good_document_once(job, corpus):
    with gzip.open(job.folder / "raw" / "crawl.jsonl.gz", "rt") as lines:
        pages = [json.loads(line)["text"] for line in lines][:600]
    questions = [json.loads(line)["question"] for line in (job.folder / "raw/benchmark.jsonl").read_text().splitlines()]
    books = pq.read_table(job.folder / "raw" / "books.parquet")["body"].to_pylist()
    for source, texts in {"web": pages, "books": [book for book in books if book not in pages]}.items():
        good = [text for text in texts if not any(question in text for question in questions)]
        stored = [corpus.decode("input_ids", row) for split in corpus.splits for row in packs(corpus, split, source)]
        # A pack may end within a word.
        assert Counter("".join(stored).replace("<|im_end|>", "")) == Counter("".join(good))


def test_the_trainer_gets_each_source_s_share_of_tokens_and_no_row_twice(corpus, trained_rows):
    web, books = (set(map(tuple, packs(corpus, "train", source))) for source in ("web", "books"))
    before, after = (list(map(tuple, rows)) for rows in trained_rows)
    assert len({*before, *after} & (web | books)) == len(before + after) == pytest.approx(60 * 8, abs=3)
    shares = [sum(row in web for row in rows) / len(rows) for rows in (before, after)]
    assert shares == pytest.approx([0.7, 0.2], abs=0.01)


def test_pretraining_that_resumes_equals_unbroken_pretraining(job):
    for folder, *stop in [("unbroken",), ("broken", "--stop", 3), ("broken",)]:
        job.beside_transformers("pretrain.py", "--steps", 6, "--folder", folder, *stop)
    resumed, unbroken = ((job.folder / name / "model.safetensors").read_bytes() for name in ("broken", "unbroken"))
    assert resumed == unbroken


@pytest.mark.usefixtures("trained_rows")
def test_tuning_has_the_losses_of_transformers_and_trl_and_changes_the_answer(job):
    job.beside_transformers("tune.py")
    ours = {
        name: json.loads((job.folder / "models" / name / "eval_results.json").read_text()) for name in ("chat", "final")
    }
    assert {name: own["eval_loss"] for name, own in ours.items()} == pytest.approx(found(job, "losses"), abs=1e-4)
    assert job.beside_transformers("ask.py", "What colour is the river?") == "The river is blue.\n"
