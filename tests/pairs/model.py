"""What should become of each record, in plain Python, and the checks of accounts and splits against that."""

from collections import Counter
from functools import cache

from tests.pairs.records import HELD_OUT, QUESTION, SECOND
from tests.pairs.specs import CUTOFF, LAST, MAPPED, RETAINED, WINDOW

LEFT_OUT = "derived rows left out: "


class Model:
    """`records` are in the sources' order."""

    def __init__(self, case, records, tables):
        self.case, self.tables = case, tables
        self.records = {row["row_id"]: row for row in records}
        self.dropped, self.row = {}, cache(self._row)
        """By how its reason starts: the records that a step would drop, were it the only one."""
        self._drop("gopher", case["quality"], lambda row: len(row["text"].split()) < 50)
        self._drop("decontaminate", case["decontaminate"], lambda row: QUESTION in row["text"])
        curated = self._without(self.dropped)
        self._drop("not kind", case["filter"], lambda row: row["kind"] == "spam")
        newest = max(self.records[n]["at"] for n in self._without(["not kind"]))
        self._drop("older than", case["retain"], lambda row: row["at"] < newest - RETAINED)
        self.duplicates = self._duplicates([n for n in curated if n not in self.dropped["older than"]])
        self.dropped["duplicate"] = self.duplicates
        self._drop("no match", case["join"] in ("filtering", "rejecting"), lambda row: row["user"] == "u8")
        self._drop("`fold` is in no", case["split"] == "column", lambda row: row["fold"] == "d")
        self.divided = self._without(self.dropped)
        """The records that the split sees."""
        self._drop("missing label", case["label"], lambda row: row["outcome"] is None)
        self.kept = set(self._without(self.dropped))

    def _drop(self, reason, applies, test):
        self.dropped[reason] = {n for n, row in self.records.items() if applies and test(row)}

    def _without(self, reasons):
        return [n for n in self.records if not any(n in self.dropped[reason] for reason in reasons)]

    def dedup_key(self, n):
        row = self.records[n]
        if self.case["dedup"] == "near":
            return row["topic"], row["text"].split()[4] == "Buy"
        return row[{"exact": "topic", "latest": "address", None: "row_id"}[self.case["dedup"]]]

    def _duplicates(self, numbers):
        if self.case["dedup"] == "latest":
            numbers = sorted(numbers, key=lambda n: self.records[n]["at"], reverse=True)
        return set(numbers) - set({self.dedup_key(n): n for n in reversed(numbers)}.values())

    def _row(self, n):
        """A record after the rules and the joins."""
        row, case = self.records[n], self.case
        events = [own for own in self.tables["events"] if own["user"] == row["user"] and own["at"] <= row["at"]]
        earlier = [own for own in self.history() if own["user"] == row["user"] and own["at"] < row["at"]]
        recent = [own["amount"] for own in events if row["at"] - WINDOW <= own["at"] < row["at"]]
        amounts = [own["amount"] for own in events if own["at"] < row["at"]]
        age = next((own["age"] for own in self.tables["users"] if own["user"] == row["user"]), None)
        return row | {
            "text": MAPPED.get(row["text"], row["text"]) if case["map"] else row["text"],
            "function": 2 * row["price"],
            "derive": row["price"] + 1,
            "join": (events[-1]["amount"] if events else None) if case["join"] == "as-of" else age,
            "aggregate": {"window": sum(recent) or None, "history": amounts[-3:]}.get(case["aggregate"], len(earlier)),
            "source": "second" if SECOND <= n < HELD_OUT else "first",
        }

    def history(self):
        return [row for n, row in self.records.items() if n not in self.duplicates]


def check_accounts(model, accounts, splits):
    """Returns the records that `downsample` has dropped."""
    case, stored = model.case, set(splits)
    assert accounts.balanced
    counts = Counter(accounts.filtered) + Counter(accounts.rejected)
    if case["source"] == "edges":
        # Its records are the edges, which are all kept, and the walks that are dropped have counters.
        assert (accounts.kept, counts) == (len(model.records), {})
        counts = Counter({name.partition(LEFT_OUT)[2]: n for name, n in accounts.counters.items() if LEFT_OUT in name})
    thinned = model.kept - stored
    assert stored <= model.kept
    assert len(thinned) <= (downsampled := counts.pop("downsampled", 0)) <= len(thinned) + case["label"]
    assert all(model.records[n]["clicked"] == 0 for n in thinned)
    assert bool(thinned) <= case["downsample"]
    assert accounts.read - counts.total() - downsampled == len(stored)
    assert accounts.read == len(model.records) or (case["retain"] and accounts.read < len(model.records))
    for reason, numbers in model.dropped.items():
        alone = numbers.difference(*(others for other, others in model.dropped.items() if other != reason))
        count = sum(counts.pop(name) for name in list(counts) if reason in name)
        unread = len(model.records) - accounts.read if reason == "older than" else 0
        assert len(alone) - unread - (reason == "missing label") * case["downsample"] <= count <= len(numbers), reason
    assert not counts
    assert any("no match" in reason for reason in accounts.rejected) <= (case["join"] == "rejecting")
    return thinned


def check_sample(model, accounts, splits, limit):
    """Which records a sample reads is its own choice, and so are its newest record and its duplicates."""
    assert accounts.balanced
    assert 0 < len(splits) <= limit
    if model.case["source"] != "edges":
        assert accounts.kept == len(splits)
        assert accounts.read == min(limit, len(model.records)) or model.case["retain"]
    for reason in model.dropped.keys() - {"duplicate", "older than"}:
        assert model.dropped[reason].isdisjoint(splits), reason
    assert len(set(map(model.dedup_key, splits))) == len(splits)


def check_splits(model, splits):
    """`splits` has the split of each record that was stored or downsampled."""
    kind, whole = model.case["split"], not model.case["limit"]
    held_out = {n for n, split in splits.items() if split != "train"}
    assert set(splits.values()) <= {"train", "validation" if kind == "folds" else "test"}
    sides = [[model.records[n] for n in numbers] for numbers in (splits.keys() - held_out, held_out)]
    newest = max(model.records[n]["at"] for n in model.divided)
    is_held_out = {
        None: lambda row: False,
        "paths": lambda row: row["row_id"] >= HELD_OUT,
        "column": lambda row: row["fold"] == "c",
        "cutoffs": lambda row: row["at"] >= CUTOFF,
        **({"last": lambda row: row["at"] > newest - LAST} if whole else {}),
    }
    if kind in is_held_out:
        assert held_out == {n for n in splits if is_held_out[kind](model.records[n])}
        return
    assert sides[0]
    assert sides[1] or not whole
    if kind in ("fractions", "last") and held_out:
        assert max(row["at"] for row in sides[0]) < min(row["at"] for row in sides[1])
    if kind == "groups":
        assert {row["user"] for row in sides[0]}.isdisjoint(row["user"] for row in sides[1])
    # A record without a label counts towards the shares, and rows that leave a stratum are not made up for.
    slack = 1 + len(model.divided) - len(model.kept)
    if kind == "fractions" and whole:
        assert abs(len(held_out) - 0.3 * len(splits)) <= slack
    if kind == "stratified" and whole and model.case["later"] != "removed":
        for value in (0, 1):
            trained, tested = (sum(row["clicked"] == value for row in side) for side in sides)
            assert abs(tested - 0.3 * (trained + tested)) <= slack
