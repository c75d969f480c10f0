"""Check each feature's values against the model's rows."""

import json
from bisect import bisect_right
from functools import cache
from itertools import groupby

import mmh3
import numpy as np
import pytest

from tests.pairs.records import colour, samples


def hashed(text):
    return 1 if text is None else 2 + mmh3.hash(text, signed=False) % 1000


class Values:
    """`training` are the model's rows that the split `train` holds. If `fitted_now`, the statistics are theirs."""

    def __init__(self, model, data, training, tokenizer, *, fitted_now):
        self.model, self.data, self.training, self.tokenizer = model, data, training, tokenizer
        self.vocabulary, self.fitted_now = cache(data.vocabulary), fitted_now

    def check(self, pieces, *, trained):
        first, row, case = pieces[0], self.model.row(pieces[0]["row"]), self.model.case
        tokens = {"input_ids", "labels", "token_type_ids", "completion_mask", "summary", "rejected"}
        assert all(piece[key] == first[key] for piece in pieces for key in first.keys() - tokens)
        assert len(pieces) == 1 or case["tokens"] == "pieces" or case["grouping"] == "concatenate"
        assert first.keys() >= self.data.features.keys() - {"weight", "labels"}
        for key in first.keys() - tokens:
            expected = self.expected(key, row, first[key], trained)
            assert first[key] == expected, (key, row["row_id"], first[key], expected)
        if case["tokens"]:
            self._check_tokens(case["tokens"], pieces, row)

    def expected(self, key, row, found, trained):
        n, case = row["row_id"], self.model.case
        statistics = self.data.features[key].statistics
        match key:
            case "number" | "target":
                name = "x" if key == "number" else "price"
                known = [own[name] for own in self.training if own[name] is not None]
                [mean], [deviation] = statistics["mean"], statistics["std"]
                assert not self.fitted_now or (mean, deviation) == pytest.approx((np.mean(known), np.std(known)))
                return pytest.approx(0 if row[name] is None else (row[name] - mean) / deviation, abs=1e-5)
            case "category":
                return self._id(key, row["city"], {own["city"] for own in self.training}, found)
            case "cross":
                [value, *known] = (f'["{own["user"]}","{own["clicked"]}"]' for own in (row, *self.training))
                return self._id(key, value, known, found)
            case "list":
                known = {item for own in self.training for item in own["items"]}
                return [self._id(key, item, known, own) for item, own in zip(row["items"], found, strict=True)]
            case "label":
                return self.vocabulary(key).index(row["outcome"])
            case "target_mean":
                targets = [own["clicked"] for own in self.training if own["user"] == row["user"]]
                mean = (sum(targets) + 2 * np.mean([own["clicked"] for own in self.training])) / (len(targets) + 2)
                return pytest.approx(0.5, abs=0.5) if trained else pytest.approx(mean)
            case "one_hot":
                return [0, row["price"] < 3, row["price"] >= 3]
            case "bins":
                return 2 + bisect_right(statistics["edges"][0], row["price"])
            case "audio" if case["audio"] == "log_mel":
                return found if np.shape(found) == (1 + len(samples(n)) // 160, 4) else "a frame every 10 ms"
            case "audio":
                return (samples(n) / 32768).tolist()
            case "image":
                scaled = (np.array(colour(n)) / 255 - statistics["mean"]) / statistics["std"]
                return pytest.approx(np.broadcast_to(scaled[:, None, None], (3, 2, 2)), abs=1e-4)
            case "weight":
                return pytest.approx(1 / 0.75 if trained and not row["clicked"] else 1)
            case "answer" | "worse":
                return [hashed(word) for word in row[key].split()]
            case "aggregate" if case["aggregate"] == "own" and case["limit"] and case["dedup"]:
                return pytest.approx(row[key] + 2, abs=2)
        walk = [n, int(row["text"].split()[3][0])]
        made = {"row": n, "hash": hashed(row["city"]), "date": [2 + row["at"].hour], "vector": row["place"]}
        return (row | made | {"said": row["text"], "walk": walk})[key]

    def _id(self, key, value, known, found):
        """A value that has left the training rows may keep its id."""
        if value is None:
            return 1
        return self.vocabulary(key).index(value) if value in known or (found > 2 and not self.fitted_now) else 2

    def text(self, ids, trained=None):
        """With the trained tokens between « and »."""
        names = _tokens(self.tokenizer)
        runs = groupby(zip(ids, trained or [False] * len(ids), strict=True), lambda pair: bool(pair[1]))
        return "".join(("«{}»" if flag else "{}").format("".join(names[n] for n, _ in own)) for flag, own in runs)

    def _check_tokens(self, kind, pieces, row):
        first, question, answer = pieces[0], row["question"], row["answer"]
        ids, trained = first["input_ids"], [label != -100 for label in first.get("labels", ())]
        match kind:
            case "text" | "pieces":
                rest, texts = row["text"] + "</s>", [self.text(piece["input_ids"]) for piece in pieces]
                while fitting := [text for text in texts if rest.startswith(text)]:
                    texts.remove(longest := max(fitting, key=len))
                    rest = rest.removeprefix(longest)
                assert (rest, texts) == ("", [])
                assert all(piece["labels"][1:] == piece["input_ids"][1:] for piece in pieces)
            case "prompt":
                assert self.text(ids, trained) == f"{question}«{answer}</s>»"
            case "sentences":
                assert self.text(ids) == question + answer
            case "tags":
                assert self.text(ids).split() == row["words"]
                assert [self.vocabulary("labels")[tag] for tag in first["labels"] if tag != -100] == row["tags"]
            case "summary":
                assert (self.text(ids), self.text(first["summary"])) == (f"{question}</s>", f"{answer}</s>")
            case "chat":
                assert (
                    self.text(ids, trained)
                    == f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n«{answer}<|end|>\n»"
                )
            case "preference":
                assert self.text(ids, first["completion_mask"]) == f"{question}«{answer}</s>»"
                assert self.text(*first["rejected"]) == f"{question}«{row['worse']}</s>»"


@cache
def _tokens(folder):
    """The text of each id, which holds for ASCII."""
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return {n: token.replace("Ġ", " ").replace("Ċ", "\n") for token, n in ids.items()}
