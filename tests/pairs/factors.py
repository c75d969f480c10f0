"""What is combined, and which combinations are refused. The first value of each factor is the plainest."""

from itertools import product

from tests.pairs.covering import covering
from tests.pairs.sources import KINDS

RULES = ("map", "function", "derive", "filter", "downsample")
TABLE_FEATURES = (
    "number",
    "category",
    "list",
    "one_hot",
    "label",
    "target",
    "target_mean",
    "bins",
    "hash",
    "cross",
    "date",
    "vector",
)
PACKS = ("best_fit", "concatenate")
SWITCHES = (*RULES, "quality", "decontaminate", "retain", *TABLE_FEATURES, "image", "stream", "limit", "report")
FACTORS = {
    "source": tuple(KINDS),
    "split": (None, "paths", "random", "groups", "stratified", "folds", "fractions", "last", "cutoffs", "column"),
    "tokens": (None, "text", "pieces", "prompt", "sentences", "tags", "summary", "chat", "preference"),
    "audio": (None, "samples", "log_mel"),
    "sources": (None, "several", "weighted"),
    "join": (None, "lookup", "filtering", "rejecting", "as-of"),
    "aggregate": (None, "window", "history", "own"),
    "dedup": (None, "exact", "latest", "near"),
    "grouping": (None, "bucket", "two lengths", *PACKS),
    "later": (None, "added", "changed", "removed", "compacted"),
    "export": (None, "parquet", "webdataset", "nemo", "megatron"),
} | dict.fromkeys(SWITCHES, (False, True))
PLAIN = {name: values[0] for name, values in FACTORS.items()}


def refusal(reason, **two):
    return {frozenset(zip(two, values, strict=True)): reason for values in product(*two.values())}


REFUSED = {
    **refusal("Build it by itself", source=["edges"], sources=["several", "weighted"]),
    **refusal("A graph has one source", source=["edges"], split=["paths"]),
    **refusal("cannot be deduplicated", source=["edges"], dedup=["exact", "latest", "near"]),
    **refusal("cannot be joined", source=["edges"], join=FACTORS["join"][1:]),
    **refusal("cannot be joined", source=["edges"], aggregate=FACTORS["aggregate"][1:]),
    **refusal("have no times", source=["edges"], split=["fractions", "last"]),
    **refusal("have no times", source=["edges"], retain=[True]),
    **refusal("no column `text`", source=["edges"], map=[True]),
    **refusal("a query takes no `path`", source=["sql"], split=["paths"]),
    **refusal("no feature `input_ids`", grouping=PACKS, tokens=[None]),
    **refusal("cannot be packed", grouping=PACKS, tokens=["sentences", "tags", "summary"]),
    **refusal("each reply in a row of its own", grouping=PACKS, tokens=["preference"]),
    **refusal("Use `best_fit`", grouping=["concatenate"], tokens=["prompt", "chat"]),
    **refusal("its length varies", grouping=PACKS, audio=["samples", "log_mel"]),
    **refusal("its length varies", grouping=PACKS, list=[True]),
    **refusal("its length varies", grouping=PACKS, aggregate=["history"]),
    **refusal("images and clips cannot go", grouping=PACKS, image=[True]),
    **refusal("one-hot vectors cannot go", grouping=PACKS, one_hot=[True]),
    **refusal("no `audio` feature", export=["nemo"], audio=[None]),
    **refusal("NeMo computes its own", export=["nemo"], audio=["log_mel"]),
    **refusal("no `audio` feature", export=["nemo"], grouping=PACKS),
    **refusal("whole transcripts", export=["nemo"], tokens=["pieces"]),
    **refusal("no `text` or `chat` feature", export=["megatron"], tokens=[None]),
    **refusal("preference pairs", export=["megatron"], tokens=["preference"]),
}
CASES = covering(FACTORS, REFUSED, seed=0)


def name_of(case):
    return " ".join(name if value is True else f"{name}={value}" for name, value in case.items() if value)
