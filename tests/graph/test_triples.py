"""Knowledge graphs, from `init` to batches with filtered negatives."""

import gzip
import pickle
from collections import Counter
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

import etl
from etl.graph.triples import NegativeTriples

NAMES = ("head", "relation", "tail")
FILES = {"train": "train", "validation": "valid", "test": "test"}


def triples_of(entities, relations, count=300):
    every = list(product(entities, relations, entities))
    chosen = [every[number] for number in np.random.default_rng(0).permutation(len(every))[:count]]
    return {"train": chosen[40:], "validation": chosen[:20], "test": chosen[20:40]}


def lines(rows, mark="\t"):
    return "".join(mark.join(row) + "\n" for row in rows)


def built(folder, path):
    result = etl.init(path, folder / "kg.yaml")
    assert list(result.features) == list(NAMES)
    return etl.Dataset(etl.build(result.spec).uri)


def stored(data, split):
    [batch] = data.batches(split, batch_size=10_000)
    return sorted(zip(*(map(str, data.decode(name, batch[name])) for name in NAMES), strict=True))


WORDNET = triples_of([f"{n * 7919:08}" for n in range(20)], ["_hypernym", "_has_part"])
WORDS = triples_of(["NA", "null", "Köln", 'The "Duke"', "New York", *"abcdefghij"], ["isIn", "/film/film/genre"])
NUMBERED = triples_of(list(map(str, range(20))), ["0", "1", "2"])
LAYOUTS = {
    "wordnet": (WORDNET, "{}.txt", lines),
    "words": (WORDS, "{}.tsv.gz", lines),
    "ids": (NUMBERED, "{}.del", lines),
    "relation last": (WORDNET, "{}.txt", lambda rows: lines([(h, t, r) for h, r, t in rows], " ")),
    "openke": (NUMBERED, "{}2id.txt", lambda rows: f"{len(rows)}\n" + lines([(h, t, r) for h, r, t in rows], " ")),
    "header": (
        WORDS,
        "kg_{}.tsv",
        lambda rows: lines([("Subject", "Predicate", "Object", "score"), *((*r, "1") for r in rows)]),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_init_finds_the_triples_and_their_splits(tmp_path, layout):
    (splits, pattern, text), folder = LAYOUTS[layout], tmp_path / "raw"
    folder.mkdir()
    for split, rows in splits.items():
        data = text(rows).encode()
        (folder / pattern.format(FILES[split])).write_bytes(gzip.compress(data) if pattern.endswith("gz") else data)
    (folder / "entities.dict").write_text(lines((str(n), row[0]) for n, row in enumerate(splits["train"][:9])))
    (folder / "relation2id.txt").write_text("a\t0\nb\t1\n")
    data = built(tmp_path, folder)
    assert {split: stored(data, split) for split in data.splits} == {
        split: sorted(rows) for split, rows in splits.items()
    }
    assert data.vocabulary("head") == data.vocabulary("tail")


@pytest.mark.slow
def test_one_table_of_triples_is_split_and_loses_those_that_lack_a_part(tmp_path):
    rows = [*WORDS["train"], ("a", "isIn", None)]
    pq.write_table(
        pa.table(list(zip(*rows, strict=True)), ["head_id", "edge_type", "tail_id"]), tmp_path / "kg.parquet"
    )
    data = built(tmp_path, tmp_path / "kg.parquet")
    assert sorted(stored(data, "train") + stored(data, "validation")) == sorted(WORDS["train"])
    assert sum(data.filtered.values()) == 1


@pytest.mark.parametrize(
    ("header", "third", "kind"),
    [("", "{}", "edges"), ("", "{n}", "edges"), ("origin,destination,carrier\n", "airline{n}", "csv")],
)
def test_other_lists_of_three_are_no_triples(tmp_path, header, third, kind):
    node, mark = ("town{}", ",") if header else ("{}", " ")
    rows = [(node.format(h), node.format(t), third.replace("{n}", r)) for h, r, t in NUMBERED["train"]]
    (tmp_path / "train.txt").write_text(header + lines(rows, mark))
    result = etl.init(tmp_path / "train.txt", tmp_path / "spec.yaml")
    assert (result.format, "head" in result.features) == (kind, False)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """`hub` is related to all but one entity, and `star` to all."""
    folder, names = tmp_path_factory.mktemp("dense"), ["hub", "star", *(f"e{n}" for n in range(40))]
    splits = triples_of(names[2:], ["likes", "knows"], 1500)
    splits["train"] += [("hub", "likes", name) for name in names[:-1]] + [("star", "knows", name) for name in names]
    splits["test"].append(("unseen", "likes", "e1"))
    (folder / "raw").mkdir()
    for split, rows in splits.items():
        (folder / "raw" / f"{FILES[split]}.txt").write_text(lines(rows))
    return built(folder, folder / "raw"), splits, names


def negatives_of(data, split, **options):
    """Each triple by name, with its negatives."""
    for batch in data.batches(split, batch_size=256, transform=NegativeTriples(data, **options)):
        positives = zip(*(data.decode(name, batch[name]) for name in NAMES), strict=True)
        ends = (data.decode("head", batch[key]) for key in ("negative_head", "negative_tail"))
        for triple, heads, tails in zip(positives, *ends, strict=True):
            yield triple, [(head, triple[1], tail) for head, tail in zip(heads, tails, strict=True)]


@pytest.mark.parametrize(("split", "known"), [("train", ["train"]), ("validation", ["train"]), ("validation", FILES)])
def test_no_negative_is_a_known_triple(dense, split, known):
    data, splits, names = dense
    true, sides = {triple for name in known for triple in splits[name]}, Counter()
    for triple, negatives in negatives_of(data, split, negatives=40, known=list(known)):
        assert len(negatives) == 40
        assert true.isdisjoint(negatives)
        assert all(
            (head == triple[0]) != (tail == triple[2]) and {head, tail} <= {*names} for head, _, tail in negatives
        )
        sides.update(head == triple[0] for head, _, _ in negatives if triple[0] != "star")
    assert stats.binomtest(sides[True], sides.total()).pvalue > 1e-4


def test_negatives_are_even_over_the_entities_that_remain(dense):
    data, splits, names = dense
    first = splits["train"][0]
    batch = data.transform([dict(zip(NAMES, first, strict=True))])
    drawn = NegativeTriples(data, negatives=5000, corrupt="tail")(batch)
    counts = Counter(data.decode("tail", drawn["negative_tail"][0]))
    assert counts.keys() == {name for name in names if (*first[:2], name) not in splits["train"]}
    assert stats.chisquare(list(counts.values())).pvalue > 1e-4
    with pytest.raises(etl.InputError, match="has no negative"):
        list(negatives_of(data, "train", corrupt="tail"))


@pytest.mark.slow
def test_a_loader_resumes_with_the_same_negatives(dense):
    torch = pytest.importorskip("torch")
    from etl.torch import Loader

    def loader(seed=0):
        transform = pickle.loads(pickle.dumps(NegativeTriples(dense[0], negatives=3, seed=seed)))
        return Loader(dense[0], batch_size=400, transform=transform)

    whole, stopped, resumed = [batch["negative_tail"] for batch in loader()], loader(), loader()
    next(batches := iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    batches.close()
    assert torch.equal(torch.cat([batch["negative_tail"] for batch in resumed]), torch.cat(whole[1:]))
    assert not torch.equal(next(iter(loader(seed=1)))["negative_tail"], whole[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ("head", "tail", "relation")}, "need one vocabulary"),
        ({"features": ("haed", "relation", "tail")}, "Did you mean `head`"),
        ({"known": ["test"]}, "includes `train`"),
        ({"negatives": 0}, "at least 1"),
        ({"corrupt": "relation"}, "must be one of"),
    ],
)
def test_faults_in_the_options(dense, options, message):
    with pytest.raises(etl.InputError, match=message):
        NegativeTriples(dense[0], **options)
