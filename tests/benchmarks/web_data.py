"""The web workload: documents in JSON Lines, with copies, near copies and junk among them."""

import json
import re
from pydoc_data.topics import topics

import numpy as np

from tests.benchmarks.measure import WORK

FILES, SENTENCE_WORDS, LINE_SENTENCES = 10, 14, 5
KINDS = {"original": 0.7, "copy": 0.08, "near": 0.14, "short": 0.04, "symbols": 0.04}


def spec_of(source, output):
    return {
        "source": str(source),
        "output": str(output),
        "quality": {"column": "text", "rules": ["gopher"]},
        "dedup": {"column": "text", "near": 0.75},
        "features": {name: {"type": "copy", "column": name} for name in ("text", "id")},
    }


def families(rows):
    """Each document's kind, and its family: the id of the original that it copies, or else its own."""
    chance, ids = np.random.default_rng(0), np.arange(rows)
    kinds = np.append("original", chance.choice(list(KINDS), rows - 1, p=list(KINDS.values())))
    is_original = kinds == "original"
    earlier = ids[is_original][chance.integers(np.cumsum(is_original))]
    return kinds, np.where(np.isin(kinds, ("copy", "near")), earlier, ids)


def web_folder(rows):
    """About 2.3 kB a document, of short words drawn from the English of Python's own reference."""
    folder = WORK / f"web-{rows}"
    if (done := folder / "_SUCCESS").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    words = np.array(re.findall(r"(?<!\S)[a-z]{1,8}(?!\S)", " ".join(topics.values())), object)
    kinds, family = (own.tolist() for own in families(rows))
    for number, ids in enumerate(np.array_split(np.arange(rows), FILES)):
        with (folder / f"{number}.jsonl").open("w") as file:
            for own in ids.tolist():
                text = _text(_chosen(words, own, family[own], kinds[own]))
                print(json.dumps({"id": str(own), "family": family[own], "kind": kinds[own], "text": text}), file=file)
    done.touch()
    return folder


def copies_folder(rows):
    """One page of 150 words, in every second copy of which a word is the copy's own."""
    folder = WORK / f"web-copies-{rows}"
    if not (done := folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        page = _text([*re.findall(r"(?<!\S)[a-z]+(?!\S)", topics["assignment"])[:149], "{}"])
        for number, ids in enumerate(np.array_split(np.arange(rows), FILES)):
            lines = (json.dumps({"id": str(own), "text": page.format(own % 2 * own)}) + "\n" for own in ids.tolist())
            (folder / f"{number}.jsonl").write_text("".join(lines))
        done.touch()
    return folder


def _chosen(words, own, family, kind):
    chance = np.random.default_rng([1, family])
    chosen = words[chance.integers(len(words), size=min(4000, max(150, int(380 * chance.lognormal(0, 0.6)))))]
    if kind == "near":
        # One word in 150 changes, which leaves 5-grams a Jaccard similarity of about 0.94.
        chosen[np.random.default_rng([2, own]).integers(len(chosen), size=len(chosen) // 150)] = "altered"
    return (chosen[:20] if kind == "short" else "#" + chosen if kind == "symbols" else chosen).tolist()


def _text(words):
    sentences = [f"{' '.join(part).capitalize()}." for part in _cut(words, SENTENCE_WORDS)]
    return "\n".join(map(" ".join, _cut(sentences, LINE_SENTENCES)))


def _cut(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]
