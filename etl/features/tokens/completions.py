"""`text` with a `prompt`: a completion that is trained, after a prompt that is not."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.features.ledger import Ledger
from etl.features.tokens.documents import TextEncoder
from etl.storage.arrays import validity
from etl.text.control_tokens import ESCAPE
from etl.text.sequences import Sequences
from etl.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from etl.features.tokens.text import Text


class CompletionEncoder(TextEncoder):
    """As in TRL, the two texts are tokenized as one, and the completion starts where the prompt's own tokens differ."""

    tokenizer: Tokenizer
    masked = True

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer) -> None:
        options = options.model_copy(update={"eos": "auto"}) if options.eos is None else options
        super().__init__(name, inputs, options, tokenizer)
        self.untrained_detail = f"`{options.prompt}` fills all {options.max_length} tokens"

    def whole_rows(self, rows: pa.RecordBatch, ledger: Ledger) -> np.ndarray:
        # Only `transform` skips filters. There, a row without a completion is a prompt to generate from.
        return validity(rows.column(0)) | ledger.filters

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        prompts, completions = self.texts(rows, 1, ledger), self.strings(rows.column(0), ledger)
        if ledger.filters:
            self.reject_missing(rows, 0, ledger)
        joined = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = self.escaped(joined, ledger)
        documents = self.encode(texts, ledger)
        starts = self.tokenizer.encode(list(map(_prompt_in, texts, joined, prompts)))
        untrained = _common_prefixes(documents, starts)
        detail = f"`{self.options.column}` has no tokens"
        ledger.reject(self.whole_rows(rows, ledger) & (untrained == documents.lengths), "empty text", detail)
        trained = documents.positions >= np.repeat(untrained, documents.lengths)
        return Sequences(documents.ids, documents.lengths, trained)


def _prompt_in(text: str, original: str, prompt: str) -> str:
    """The prompt's part of `text`, which is `original` with the marks of escaped tokens, or with an end stripped."""
    if text is original:
        return prompt
    end = len(prompt if text[:1] == original[:1] else prompt.lstrip()) - prompt.count(ESCAPE)
    mark = text.find(ESCAPE)
    while 0 <= mark < end:
        end, mark = end + 1, text.find(ESCAPE, mark + 1)
    return text[:end]


def _common_prefixes(first: Sequences, second: Sequences) -> np.ndarray:
    """For each place, how many tokens the two sequences there have in common at their start."""
    lengths = np.minimum(first.lengths, second.lengths)
    first, second = first.cut(first.starts, lengths), second.cut(second.starts, lengths)
    differing = np.append(np.flatnonzero(first.ids != second.ids), len(first.ids))
    return np.minimum(differing[differing.searchsorted(first.starts)] - first.starts, lengths)
