"""What the files beside `--tokenizer` say about the model: which inputs it takes, and how long they may be."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from etl.errors import InputError
from etl.options import OptionError
from etl.text.files import TEMPLATE, Fetch, model_files

Kind = Literal["causal", "encoder", "seq2seq", "whisper", "ctc"]

# For a folder with no config.json, the tokenizer's class tells.
_SEQ2SEQ = re.compile(r"(M?T5|ByT5|M?Bart|MBart50|Marian|Pegasus|M2M100|Nllb|LED)Tokenizer")
_ENCODER = re.compile(r"(?i).*(bert|electra|mpnet|longformer).*Tokenizer")
_MARKS_LANGUAGES = re.compile(r"(?i)mbart|nllb")
# transformers writes a huge number for a tokenizer without a limit.
_UNLIMITED = 10**8


@dataclass(frozen=True)
class Model:
    tokenizer: str
    kind: Kind = "causal"
    context: int | None = None
    """The most tokens that it takes."""
    extractor: dict[str, Any] = field(default_factory=dict)
    """The settings of a speech model's feature extractor."""
    characters: tuple[str, ...] = ()
    """A CTC model's tokens. One that was only pre-trained has none."""
    multilingual: bool = True
    marks_languages: bool = False
    """Whether each text has the code of its language, as for mBART and NLLB."""
    has_template: bool = False
    """Whether it has a chat template. Many a model that was only pre-trained has none."""
    takes_images: bool = False


class Wanted(NamedTuple):
    """What the user told `etl init`, and the spec's folder, from which a tokenizer's path starts."""

    target: str | None
    model: Model | None
    language: str | None
    folder: str


def find_model(tokenizer: str, folder: str) -> Model:
    if tokenizer == "characters":
        return Model(tokenizer)
    try:
        fetch = model_files(tokenizer, folder)
    except OptionError as error:
        raise InputError(f"--tokenizer: {error.message}") from None
    config, settings = (_settings(fetch, name) for name in ("config.json", "tokenizer_config.json"))
    speech = "conv_stride" in config or config.get("model_type") == "whisper" or not config
    extractor = _settings(fetch, "preprocessor_config.json") if speech else {}
    extractor = extractor or (_settings(fetch, "processor_config.json").get("feature_extractor", {}) if speech else {})
    kind = _kind(config, settings)
    limits = (settings.get("model_max_length"), config.get("max_position_embeddings"), config.get("n_positions"))
    return Model(
        tokenizer,
        kind,
        min((limit for limit in limits if isinstance(limit, int) and 0 < limit < _UNLIMITED), default=None),
        {"feature_size": config.get("num_mel_bins", 80)} | extractor,
        tuple(_settings(fetch, "vocab.json")) if kind == "ctc" else (),
        # Whisper for English alone has one token fewer.
        multilingual=config.get("vocab_size") != 51_864,
        marks_languages=bool(_MARKS_LANGUAGES.match(str(settings.get("tokenizer_class") or config.get("model_type")))),
        has_template=kind == "causal" and _has_template(fetch, settings),
        takes_images=not config.keys().isdisjoint(("num_channels", "image_size", "vision_config")),
    )


def needed(model: Model | None, what: str, example: str) -> Model:
    """No tokenizer can stand in for the model's own: the model would read its ids as other words."""
    if model is None:
        raise InputError(
            f"These look like {what}, which need the tokenizer of the model that you will train. "
            f"Name it with --tokenizer, as in `--tokenizer {example}`, or give its folder."
        )
    return model


def _kind(config: dict[str, Any], settings: dict[str, Any]) -> Kind:
    named = str(settings.get("tokenizer_class"))
    if config.get("model_type") == "whisper" or named.startswith("Whisper"):
        return "whisper"
    if "conv_stride" in config or named.startswith("Wav2Vec2"):
        return "ctc"
    if config.get("is_encoder_decoder") or (not config and _SEQ2SEQ.match(named)):
        return "seq2seq"
    architecture = " ".join(config.get("architectures") or ())
    if "CausalLM" in architecture or "LMHead" in architecture:
        return "causal"
    is_bert = "MaskedLM" in architecture or "bert" in str(config.get("model_type")) or _ENCODER.match(named)
    return "encoder" if is_bert or (settings.get("cls_token") and settings.get("mask_token")) else "causal"


def _has_template(fetch: Fetch, settings: dict[str, Any]) -> bool:
    with suppress(OptionError):
        return bool(settings.get("chat_template") or fetch(TEMPLATE))
    return False


def _settings(fetch: Fetch, name: str) -> dict[str, Any]:
    """Empty for a file that cannot be had. Loading the tokenizer then says what is wrong with its own."""
    with suppress(OptionError, ValueError):
        content = json.loads(fetch(name) or b"{}")
        return content if isinstance(content, dict) else {}
    return {}
