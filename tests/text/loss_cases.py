"""The table of test_losses.py: for each task, its rows, its spec, and the reference pipeline that loss_job.py runs."""

from typing import NamedTuple

from tests.text.peers import MODEL as SMOL
from tests.text.talks import said

GPT2, T5, BART = "openai-community/gpt2", "google-t5/t5-small", "facebook/bart-large-cnn"
BERT, DISTILBERT = "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
ROBERTA, WHISPER, WAV2VEC2 = "FacebookAI/roberta-base", "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


class Case(NamedTuple):
    reference: str
    """A function of loss_job.py."""
    model: str
    records: list
    features: dict
    """Those of text get the `model` as their tokenizer."""
    options: dict = {}  # noqa: RUF012
    """For the reference."""
    pack: str | None = None

    @property
    def attentions(self):
        return ["eager", "sdpa", "flash_attention_2"] if self.pack else ["eager"]


def rows(keys, *values):
    return [dict(zip(keys.split(), row, strict=True)) for row in values]


def text(**options):
    return {"type": "text", **options}


QA = [
    ("What is the capital of Iceland?", " Reykjavík."),
    ("2 + 2 = ", "4"),
    ("Say it in Japanese: ", "Tokyo is 東京, of course"),
    ("Name a bird that cannot fly, and say where it lives.\n", "The kiwi, in New Zealand, which sleeps by day."),
]
WRONG = [" Oslo, I think.", "22", "No", "A sparrow."]
SENTENCES = [
    "It's a fine day.",
    "No",
    "Où est la gare, s'il vous plaît?",
    "We load 12 shards a second, or so they say.",
]

DOCUMENTS = rows("text", *((sentence,) for sentence in SENTENCES))
TALKS = [said(*QA[0]), said(*QA[1], *QA[2]), said(*QA[3], system="Be brief.")]
CHATS = [{"messages": talk} for talk in TALKS]
COMPLETIONS = rows("prompt completion", *QA)
PLAIN_PAIRS = rows("prompt chosen rejected", *((*pair, wrong) for pair, wrong in zip(QA, WRONG, strict=True)))
CHAT_PAIRS = rows(
    "prompt chosen rejected", *((talk[:-1], talk[-1:], said("", WRONG[n])[1:]) for n, talk in enumerate(TALKS))
)
WHOLE_PAIRS = [{key: pair["prompt"] + pair[key] for key in ("chosen", "rejected")} for pair in CHAT_PAIRS]
VERDICTS = rows(
    "prompt completion label",
    *((pair["prompt"], pair[key], key == "chosen") for pair in CHAT_PAIRS for key in ("chosen", "rejected")),
)
CLASSES = rows("a b label", *((*pair, n % 3) for n, pair in enumerate(QA)))
TAGS = rows(
    "words tags",
    (["Angela", "Merkel", "visited", "Reykjavík", "."], [1, 2, 0, 2, 0]),
    (["Unbelievably", ",", "O'Neill"], [0, 0, 1]),
    (["Hi"], [0]),
)
NAMED_TAGS = [row | {"tags": ["ABC"[tag] for tag in row["tags"]]} for row in TAGS]
ALIGNED = rows("input_ids labels", ([101, 7, 8, 9, 102], [-100, 1, -100, 2, -100]), ([101, 7, 102], [-100, 2, -100]))
SCORES = [row | {"label": n / 2} for n, row in enumerate(CLASSES)]
SEVERAL = [row | {"label": [n % 2, 1.0, n // 2]} for n, row in enumerate(CLASSES)]
SUMMARIES = rows("document summary", *QA)
SPEECH = rows(
    "audio text locale",
    ("0.wav", "Guten Morgen, Köln!", "de"),
    ("1.wav", "Hi", "en"),
    ("2.wav", " C'est tout à fait ça.", "french"),
)
SPELLED = [row | {"text": words} for row, words in zip(SPEECH, ["GOOD MORNING", "HI", "IT'S 5 TO"], strict=True)]

CHAT, PREFERENCE = {"input_ids": {"type": "chat"}}, {"pair": {"type": "preference"}}
COMPLETION = {"input_ids": text(prompt="prompt", column="completion")}
LABEL, CUT = {"labels": {"type": "label", "column": "label"}}, {"max_length": 11, "too_long": "truncate"}
PAIR, TAGGED = {"input_ids": text(columns=["a", "b"])} | LABEL, {"input_ids": text(words="words", tags="tags")}
TARGET = text(column="document", target="summary")
MEL = {"input_features": {"type": "audio", "column": "audio", "log_mel": "whisper"}}
SAMPLES = {"input_values": {"type": "audio", "column": "audio", "normalize": True}}
REPLIES = {"assistant_only_loss": True}

CASES = {
    "padded text": Case("causal", GPT2, DOCUMENTS, {"input_ids": text()}),
    "padded text with EOS": Case("sft", GPT2, DOCUMENTS, {"input_ids": text(eos=True)}),
    "packed text": Case("sft", GPT2, DOCUMENTS, {"input_ids": text()}, pack="best_fit"),
    "concatenated text": Case("sft", SMOL, DOCUMENTS, {"input_ids": text()}, pack="concatenate"),
    "padded chat": Case("sft", SMOL, CHATS, CHAT, REPLIES),
    "packed chat": Case("sft", SMOL, CHATS, CHAT, REPLIES, pack="best_fit"),
    "last turn": Case("last_turn", SMOL, CHATS, {"input_ids": {"type": "chat", "train_on": "last_turn"}}),
    "padded completion": Case("sft", GPT2, COMPLETIONS, COMPLETION),
    "packed completion": Case("sft", SMOL, COMPLETIONS, COMPLETION, pack="best_fit"),
    "completion of a chat": Case("sft", SMOL, rows("prompt completion", *((t[:-1], t[-1:]) for t in TALKS)), CHAT),
    "DPO": Case("dpo", SMOL, CHAT_PAIRS, PREFERENCE),
    "DPO on plain text": Case("dpo", GPT2, PLAIN_PAIRS, PREFERENCE),
    "KTO": Case("kto", SMOL, VERDICTS, PREFERENCE),
    "reward": Case("reward", SMOL, WHOLE_PAIRS, PREFERENCE),
    "BERT classes": Case("classes", BERT, CLASSES, {"input_ids": text(column="a")} | LABEL, {"texts": "a"}),
    "BERT pairs": Case("classes", BERT, CLASSES, PAIR),
    "BERT pairs, cut": Case("classes", BERT, CLASSES, PAIR | {"input_ids": PAIR["input_ids"] | CUT}, {"limit": 11}),
    "BERT scores": Case(
        "classes", BERT, SCORES, PAIR | {"labels": {"type": "target", "column": "label", "scale": "none"}}, {"count": 1}
    ),
    "BERT, several classes": Case(
        "classes", BERT, SEVERAL, PAIR | {"labels": {"type": "vector", "column": "label", "size": 3}}
    ),
    "DistilBERT pairs": Case("classes", DISTILBERT, CLASSES, PAIR),
    "RoBERTa pairs": Case("classes", ROBERTA, CLASSES, PAIR),
    "BERT tags": Case("tags", BERT, TAGS, TAGGED),
    "RoBERTa tags by name": Case("tags", ROBERTA, NAMED_TAGS, TAGGED),
    "BERT tags by copy": Case(
        "aligned",
        BERT,
        ALIGNED,
        {"input_ids": text(column="input_ids"), "labels": {"type": "copy", "column": "labels"}},
    ),
    "T5": Case("seq2seq", T5, SUMMARIES, {"input_ids": TARGET}),
    "T5, cut": Case("seq2seq", T5, SUMMARIES, {"input_ids": TARGET | CUT}, {"limit": 11}),
    "BART": Case("seq2seq", BART, SUMMARIES, {"input_ids": text(column="document"), "labels": text(column="summary")}),
    "Whisper": Case("whisper", WHISPER, SPEECH, MEL | {"labels": text(language="de")}, {"language": "de"}),
    "Whisper, translating": Case(
        "whisper",
        WHISPER,
        SPEECH,
        MEL | {"labels": text(language_column="locale", task="translate")},
        {"task": "translate"},
    ),
    "wav2vec2": Case("wav2vec2", WAV2VEC2, SPELLED, SAMPLES | {"labels": text()}),
}

TRANSLATION = {"source": "a cab", "target": "b"}
# The classes of transformers that mark a text with its language, each with the codes of `TRANSLATION`.
TRANSLATORS = {"MBart": ("de_DE", "ro_RO"), "MBart50": ("de_DE", "af_ZA"), "Nllb": ("deu_Latn", "zho_Hant")}
