"""datatrove's verdicts, in its own environment. It reads a JSON list of [rules, options, texts], and writes one."""

import json
import sys
from functools import cache

from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.utils.word_tokenizers import load_word_tokenizer

FILTERS = {
    "gopher": filters.GopherQualityFilter,
    "gopher_repetition": filters.GopherRepetitionFilter,
    "c4": filters.C4QualityFilter,
    "fineweb": filters.FineWebQualityFilter,
}


def verdicts(name, options, texts):
    """For each text, the reason to drop it or None, and the text after any edit."""
    rules, documents = FILTERS[name](**options), [Document(text, "0") for text in texts]
    return [(None if (found := rules.filter(one)) is True else found[1], one.text) for one in documents]


# Three of the filters cut the same texts into words, which is most of their work.
english = load_word_tokenizer("eng")
english.word_tokenize = cache(english.word_tokenize)
json.dump([verdicts(*job) for job in json.load(sys.stdin)], sys.stdout)
