"""Recognise the task that columns of text are for, from their names and a sample of their values."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.features.lists import is_list, items_of
from etl.scaffold.columns import Guess, guess_column
from etl.scaffold.model import Model
from etl.text.preferences import detect_layout

_CONVERSATIONS = ("messages", "conversations", "conversation")
_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "labels", "ner", "label", "upos", "pos_tags", "chunk_tags")
_LABELS = ("label", "labels", "gold_label", "is_duplicate", "score", "similarity_score")
_TEXTS = ("text", "sentence")
_CONTEXTS = ("context", "input", "passage")
_PAIRS = (
    "premise hypothesis, sentence1 sentence2, sentence_1 sentence_2, sentence_a sentence_b, question1 question2, "
    "text1 text2, text_a text_b, question sentence, question passage, query passage, query document"
)
_ANSWERS = (
    "prompt completion, prompt response, prompt answer, instruction output, instruction response, question answer, "
    "question response, query response, problem solution, input output, inputs targets, input target, "
    "input_text target_text, source target, src tgt, source_text target_text, document summary, article summary, "
    "article highlights, article abstract, dialogue summary, text summary"
)


class Layout(NamedTuple):
    kind: Literal["preference", "unpaired", "chat", "tags", "answer", "pair", "classes", "documents"]
    columns: tuple[str, ...] = ()
    """Words and tags; a question, any context, and its answer; or the texts. None where the feature finds its own."""
    label: str | None = None
    """The column of each row's class or score."""


def find_layout(
    columns: dict[str, pa.Array], guesses: dict[str, Guess], target: str | None, model: Model | None
) -> Layout | None:
    """None for a table. `guesses` has every column but the target."""
    kind = model.kind if model else None
    # A table, too, may say which of a few things was chosen and which rejected.
    categories = {name for name, guess in guesses.items() if guess.kind == "category" and model is None} | {target}
    if (found := detect_layout(columns)) and ("prompt" in found or not categories.issuperset(found.values())):
        label = None if target in found.values() else target
        return Layout("preference" if "chosen" in found else "unpaired", tuple(found.values()), label)
    if _are_conversations(columns, model):
        return Layout("chat", (), None if target in ("output", "completion") else target)
    if tagged := _tagged_words(columns, target):
        return Layout("tags", tagged)
    texts = [name for name, guess in guesses.items() if guess.kind == "text"]
    strings = {name.lower(): name for name in guesses if columns[name].type == pa.string()}
    if target and guess_column(target, columns[target]).kind == "text":
        return _answer_to(target, strings, texts)
    label = target or next((name for name in guesses if name.lower() in _LABELS and _are_labels(columns[name])), None)
    if (pair := _named_pair(_PAIRS, strings)) and label:
        return Layout("pair", pair, label)
    if (answer := _named_pair(_ANSWERS, strings) or _translation(strings)) and _is_prose(answer, columns):
        if label and (target or kind == "encoder"):
            return Layout("pair", answer, label)
        return _with_context(answer, strings)
    if target and kind == "seq2seq" and columns[target].type == pa.string():
        return _answer_to(target, strings, texts)
    texts = texts or [strings[name] for name in _TEXTS if name in strings and (model or len(columns) == 1)][:1]
    others = [name for name, guess in guesses.items() if name not in (*texts, label) and guess.kind != "out"]
    if label and len(texts) in (1, 2) and (kind == "encoder" or (target and not others)):
        return Layout("classes" if len(texts) == 1 else "pair", tuple(texts), label)
    if target is None and (texts == ["text"] or (texts and len(columns) == 1)):
        return Layout("documents", tuple(texts))
    return None


def _are_conversations(columns: dict[str, pa.Array], model: Model | None) -> bool:
    turns = {name for name, values in columns.items() if name in (*_CONVERSATIONS, "prompt") and _holds_turns(values)}
    if turns - {"prompt"} or (turns and "completion" in columns):
        return True
    # Without a chat template, Alpaca's columns are a text and its answer.
    return {"instruction", "output"} <= columns.keys() and (not model or model.has_template or model.kind == "encoder")


def _holds_turns(values: pa.Array) -> bool:
    if values.type == pa.string():
        return bool(pc.all(pc.match_substring_regex(values, r"^\s*\[\s*[{\]]")).as_py())
    return pa.types.is_list(values.type) and pa.types.is_struct(values.type.value_type)


def _tagged_words(columns: dict[str, pa.Array], target: str | None) -> tuple[str, str] | None:
    """A list of words, and a list that is as long in most rows. Text may be a printed list, or have spaces between."""
    names = {name.lower(): name for name in columns}
    for words in (names[name] for name in (*_WORDS, *_TEXTS) if name in names):
        kind = columns[words].type
        if (kind.value_type if is_list(kind) else kind) != pa.string():
            continue
        lists = [name for name, values in columns.items() if name != words and is_list(values.type)]
        counts = _item_counts(columns[words])
        for tags in [target] if target else [*(names[name] for name in _TAGS if name in names), *lists]:
            if counts.max() > 1 and np.mean((_item_counts(columns[tags]) == counts)[counts > 1]) > 0.5:
                return words, tags
    return None


def _item_counts(values: pa.Array) -> np.ndarray:
    if is_list(values.type) and not pa.types.is_nested(values.type.value_type):
        return items_of(values)[1]
    if values.type != pa.string():
        return np.zeros(len(values), np.int64)
    return pc.count_substring_regex(values, r"\S+").fill_null(0).to_numpy()


def _are_labels(values: pa.Array) -> bool:
    kind = values.type.value_type if is_list(values.type) else values.type
    return not pa.types.is_nested(kind) and values.null_count < len(values)


def _named_pair(pairs: str, strings: dict[str, str]) -> tuple[str, str] | None:
    named = (pair.split() for pair in pairs.split(","))
    return next(((strings[a], strings[b]) for a, b in named if a in strings and b in strings), None)


def _translation(strings: dict[str, str]) -> tuple[str, str] | None:
    """The two languages of a struct `translation`, English first."""
    found = sorted((name for name in strings if name.startswith("translation.")), key=lambda name: name[12:] != "en")
    return (strings[found[0]], strings[found[1]]) if len(found) == 2 else None


def _is_prose(pair: tuple[str, str], columns: dict[str, pa.Array]) -> bool:
    """Whether a column such as `source` or `input` holds sentences, and not names, codes or a few set phrases."""
    values = columns[pair[0]].drop_null()
    if pair[0].lower() == "prompt" or pair[0].startswith("translation."):
        return True
    words = pc.mean(pc.count_substring_regex(values, r"\p{Han}|\p{Hiragana}|\p{Katakana}|\p{Thai}|[^\s\p{Han}]+"))
    return len(values) > 0 and words.as_py() >= 3 and 10 * pc.count_distinct(values).as_py() > len(values)


def _with_context(pair: tuple[str, str], strings: dict[str, str]) -> Layout:
    contexts = [strings[name] for name in _CONTEXTS if name in strings and strings[name] not in pair]
    return Layout("answer", (pair[0], *contexts[:1], pair[1]))


def _answer_to(target: str, strings: dict[str, str], texts: list[str]) -> Layout | None:
    known = _named_pair(_ANSWERS, strings | {target.lower(): target})
    if known and target in known:
        return _with_context((known[1 - known.index(target)], target), strings)
    if len(texts) > 1:
        raise InputError(
            f"--target: `{target}` is text to write, and it could follow from `{texts[0]}` or `{texts[1]}`. "
            f"Write the feature by hand: `{{type: text, tokenizer: NAME, column: {texts[0]}, target: {target}}}`."
        )
    return _with_context((texts[0], target), strings) if texts else None
