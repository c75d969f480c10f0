"""`text` with the tokenizer of mBART or NLLB, which mark each text with the code of its language."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from etl.errors import suggest
from etl.features.tokens.base import LABELS
from etl.features.tokens.documents import TextEncoder
from etl.options import OptionError
from etl.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from etl.features.tokens.text import Text

_CODE = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")
_MBART_ENGLISH, _NLLB_ENGLISH = "en_XX", "eng_Latn"
# mBART-50 knows this language, and the first mBART does not.
_MBART_50_ONLY = "af_ZA"


def marks_languages(tokenizer: Tokenizer) -> bool:
    return any(tokenizer.token_id(code) is not None for code in (_MBART_ENGLISH, _NLLB_ENGLISH))


class TranslationEncoder(TextEncoder):
    """A tokenizer.json has the code with which it was last saved, so transformers replaces it, as this does."""

    tokenizer: Tokenizer

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer) -> None:
        self._codes = {
            token: number for number, token in enumerate(tokenizer.tokens) if token and _CODE.fullmatch(token)
        }
        if not options.language:
            whose = "the target's `language`, or `target_language` beside `target`" if name == LABELS else "`language`"
            english = _MBART_ENGLISH if _MBART_ENGLISH in self._codes else _NLLB_ENGLISH
            raise OptionError(
                "language", f"this model is told each text's language. Give {whose}, such as `{english}`."
            )
        self._code = self._code_of(options.language)
        super().__init__(name, inputs, options, tokenizer)

    def default_affixes(self) -> tuple[Sequence[int], Sequence[int]]:
        end = self.special_id("eos")
        if _MBART_ENGLISH in self._codes and _MBART_50_ONLY not in self._codes:
            return (), (end, self._code)
        return (self._code,), (end,)

    def _code_of(self, language: str) -> int:
        """A code may be given without its country or script, if only one has that language."""
        wanted = language.lower().replace("-", "_")
        found = [code for code in self._codes if wanted in (code.lower(), code.partition("_")[0])]
        if len(found) != 1:
            hint = suggest(language, found or self._codes)
            raise OptionError("language", f"this model has no language code `{language}`. {hint}")
        return self._codes[found[0]]
