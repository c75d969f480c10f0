"""The spec of a case."""

from tests.pairs.factors import PACKS
from tests.pairs.records import HOUR, START, doubled, record, widened, widened_and_doubled

SHARES = {"train": 0.7, "test": 0.3}
RETAINED, LAST, CUTOFF, WINDOW = 40 * HOUR, 10 * HOUR, START + 30 * HOUR, 20 * HOUR
MAPPED = {record(2)["text"]: record(2)["text"] + " too"}
SPLITS = {
    "random": {"fractions": SHARES},
    "groups": {"fractions": SHARES, "by": "user"},
    "stratified": {"fractions": SHARES, "stratify": "clicked"},
    "folds": {"folds": 3, "fold": 1},
    "fractions": {"time": "at", "fractions": SHARES},
    "last": {"time": "at", "last": {"test": "10h"}},
    "cutoffs": {"time": "at", "cutoffs": {"test": str(CUTOFF)}},
    "column": {"column": "fold", "values": {"train": ["a", "b"], "test": "c"}},
}
USERS, EVENTS = {"table": "users", "key": "user"}, {"table": "events", "key": "user"}
JOINS = {
    "lookup": USERS,
    "filtering": USERS | {"unmatched": "filter"},
    "rejecting": USERS | {"unmatched": "reject"},
    "as-of": EVENTS,
}
AGGREGATES = {
    "window": EVENTS | {"window": "20h", "columns": {"past": "sum(amount)"}},
    "history": EVENTS | {"last": 3, "columns": {"past": "list(amount)"}},
    "own": {"table": "source", "key": "user", "columns": {"past": "count(*)"}},
}
DEDUP = {
    "exact": {"column": "topic"},
    "latest": {"column": "address", "keep": "last", "order": "at"},
    "near": {"column": "text", "near": 0.55},
}
TOKENS = {
    "text": {"type": "text", "eos": True},
    "pieces": {"type": "text", "eos": True, "max_length": 256, "too_long": "split"},
    "prompt": {"type": "text", "prompt": "question", "column": "answer"},
    "sentences": {"type": "text", "columns": ["question", "answer"]},
    "tags": {"type": "text", "words": "words", "tags": "tags"},
    "summary": {"type": "text", "column": "question", "target": "answer"},
    "chat": {"type": "chat", "column": "messages"},
    "preference": {
        "type": "preference",
        "prompt": "question",
        "chosen": "answer",
        "rejected": "worse",
        "use_template": False,
    },
}
FEATURES = {
    "number": {"column": "x"},
    "category": {"column": "city"},
    "one_hot": {"type": "bins", "column": "price", "edges": [3], "encoding": "one_hot"},
    "label": {"column": "outcome"},
    "target": {"column": "price"},
    "target_mean": {"column": "user", "target": "clicked", "smooth": 2},
    "bins": {"column": "price", "count": 3},
    "hash": {"column": "city", "buckets": 1000},
    "cross": {"columns": ["user", "clicked"]},
    "date": {"column": "at", "parts": ["hour"], "encoding": "id"},
    "vector": {"column": "place", "size": 2},
}


def copy(column):
    return {"type": "copy", "column": column}


def features_of(case, form, shared):
    features = {"row": copy("row_id")} | {name: {"type": name, **own} for name, own in FEATURES.items() if case[name]}
    if case["tokens"]:
        features["input_ids"] = TOKENS[case["tokens"]] | {"tokenizer": str(shared / "tokenizer")}
    if case["audio"]:
        features["audio"] = {"type": "audio", "column": "audio" if "audio" in form.only else "clip"}
        features["audio"] |= {"log_mel": {"n_mels": 4}} if case["audio"] == "log_mel" else {}
    if case["image"]:
        features["image"] = {"type": "image", "column": "image" if "image" in form.only else "picture", "size": 2}
    if case["list"]:
        features["list"] = {"type": "category", "column": "items"} | ({} if form.lists else {"separator": ","})
    made = {"function": "doubled", "derive": "more", "join": "amount" if case["join"] == "as-of" else "age"}
    features |= {name: copy(column) for name, column in (made | {"aggregate": "past"}).items() if case[name]}
    features |= {"said": copy("text")} if case["map"] or case["export"] == "nemo" else {}
    features |= {"source": copy("source")} if case["sources"] else {}
    return features | ({"walk": {"type": "walk"}} if case["source"] == "edges" else {})


def grouping_of(case, features):
    """Adds features whose length varies, if a case has too few to bucket by."""
    if (grouping := case["grouping"]) in PACKS:
        return {
            "pack": {"feature": "input_ids", "length": 1024 if grouping == "best_fit" else 300, "strategy": grouping}
        }
    if not grouping:
        return {}
    names = [*(name for name in ("audio", "input_ids", "list") if name in features), "answer", "worse"]
    names = names[: 1 + (grouping == "two lengths")]
    for name in set(names) - features.keys():
        features[name] = {"type": "hash", "column": name, "separator": " ", "buckets": 1000}
    return {"bucket": {"features": names, "count": [2] * len(names)}}


def functions_of(case, form):
    """By the name that `transform` knows each under."""
    if form.only and not case["sources"]:
        return {"source": widened_and_doubled if case["function"] else widened}
    return ({"source": doubled} if case["function"] else {}) | ({"first": widened} if form.only else {})


def spec_of(case, form, block, folder, shared):
    features = features_of(case, form, shared)
    spec = {"output": str(folder / "out"), "max_rejected": "50%", "features": features, **grouping_of(case, features)}
    rules = {
        "map": {"text": MAPPED},
        "derive": {"more": "price + 1"},
        "filter": "kind != 'spam'",
        "downsample": {"where": "clicked = 0", "keep": 0.75},
        "quality": {"rules": ["gopher"]},
        "decontaminate": {"against": str(shared / "quiz.jsonl")},
        "retain": "40h",
    }
    spec |= {name: rule for name, rule in rules.items() if case[name]}
    chosen = {"split": SPLITS, "join": JOINS, "aggregate": AGGREGATES, "dedup": DEDUP}
    spec |= {name: options[case[name]] for name, options in chosen.items() if case[name] in options}
    read = {spec[name]["table"] for name in ("join", "aggregate") if name in spec}
    for name in sorted(read - {"source"}):
        table = {"path": str(folder / f"{name}.parquet")} | ({"time": "at"} if name == "events" else {})
        spec.setdefault("tables", {})[name] = table
    time = {"time": "at"} if read - {"users"} or case["retain"] else {}
    functions = {
        name: {"function": {"call": call, "columns": ["price"] if call is doubled else [form.only[0]]}}
        for name, call in functions_of(case, form).items()
    }
    spec |= functions.get("source", {})
    if not case["sources"]:
        return spec | {"source": block | time}
    sources = {"first": block | functions.get("first", {}), "second": {"path": str(folder / "second.parquet")}}
    weights = {"first": {"weight": 1}, "second": {"weight": 3}} if case["sources"] == "weighted" else {}
    return spec | {"sources": {name: own | time | weights.get(name, {}) for name, own in sources.items()}}
