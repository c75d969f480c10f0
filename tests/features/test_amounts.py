"""Money and percentages are numbers where a feature or a rule wants numbers, in every format and in `transform`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored

COLUMNS = {
    "dollars": {"$3.17": 3.17, "-$5": -5, "$-5": -5, "($1,200)": -1200, " $ -   ": 0, "$ (2.50)": -2.5, "7": 7},
    "whole_dollars": {"$1,200": 1200, "$950": 950, "USD 3": 3, "4 USD": 4, "\u2212$1": -1, "$5-": -5, "N/A": None},
    "percent": {"12%": 0.12, "12.3%": 0.123, "-5 %": -0.05, "(7%)": -0.07, "0": 0, "1,200%": 12, "-": None},
    "ledger": {"(1,200)": -1200, "1,200": 1200, "3": 3, "(4)": -4, "+5": 5, "1e3": 1000, "#DIV/0!": None},
    "euros": {
        "1.234,50 €": 1234.5,
        "1.200\u00a0€": 1200,
        "1,200 €": 1.2,
        "1\u202f000 EUR": 1000,
        "- €": 0,
        "€3": 3,
        "": None,
    },
    "others": {"₹1,23,456": 123456, "₹12,34,567.5": 1234567.5, "INR 1": 1, "₹.5": 0.5, "₹5.": 5, "(₹1)": -1, "₹0": 0},
}
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "arrow": lambda frame, path: frame.to_feather(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
ABSENT = -999


def number(column):
    return {"type": "number", "column": column, "scale": "none", "missing": ABSENT}


def built(folder, columns, features=None, suffix="parquet", name="a", source=None, **keys):
    (folder / "raw").mkdir(exist_ok=True)
    frame = pd.DataFrame(columns)
    WRITERS[suffix](frame.assign(row=range(len(frame))), folder / "raw" / f"{name}.{suffix}")
    spec = spec_for(folder, ROW | ({"v": number("v")} if features is None else features), **keys)
    spec["source"] |= source or {}
    return etl.Dataset(build_inline(spec).uri)


def values(data, name="v"):
    return stored(data, by="row")[name].to_pylist()


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_and_transform_give_the_same_numbers(tmp_path, suffix):
    texts = {name: list(cases) for name, cases in COLUMNS.items()}
    features = {name: number(name) for name in COLUMNS} | {
        "target": {"type": "target", "column": "dollars", "scale": "none"},
        "bins": {"type": "bins", "column": "percent", "edges": [0.123]},
        "category": {"type": "category", "column": "dollars"},
        "copy": {"type": "copy", "column": "euros"},
    }
    data = built(tmp_path, texts, features, suffix)
    from_text = data.transform(pa.table(texts))
    numbers = {name: list(cases.values()) for name, cases in COLUMNS.items()}
    from_numbers = data.transform(pa.table(numbers), features=list(COLUMNS))
    for name, own in numbers.items():
        expected = np.float32([ABSENT if value is None else value for value in own]).tolist()
        assert values(data, name) == from_text[name].tolist() == from_numbers[name].tolist() == expected, name
    assert values(data, "target") == values(data, "dollars")
    assert values(data, "bins") == [2, 3, 2, 2, 2, 3, 1]
    assert {"$3.17", "-$5", "$-5"} <= set(data.vocabulary("category"))
    assert values(data, "copy")[0] == "1.234,50 €"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["$1", "€2"], r"mixes units: it holds `\$1` in .*a.parquet and `€2`"),
        (["$5 CAD", "$5 USD"], "mixes units"),
        (["12%", "12"], "mixes units"),
        (["1,5 €", "1.5 €"], "both decimal marks"),
        (["1,200 €", "3 €"], "`1,200 €` in .* could be either of two numbers. .*`derive`"),
        (["$1.200", "$3"], "could be either"),
        (["$1", "free"], "holds text such as `free`"),
        (["$1", "$1.2M"], "holds text such as"),
        (["$1", "-($1)"], "holds text such as"),
    ],
)
def test_a_column_without_one_meaning_stops_the_build(tmp_path, texts, message):
    with pytest.raises(etl.SpecError, match=message):
        built(tmp_path, {"v": texts})


def test_the_remedies_work(tmp_path_factory):
    for texts, keys, expected in [
        (["1,200 €"], {"suffix": "csv", "source": {"decimal": "."}}, [1200]),
        (["1,200 €"], {"derive": {"v": "replace(v, ',', '')"}}, [1200]),
        (["$1", "€2"], {"filter": "v like '€%'"}, [2]),
        (["$1", "free"], {"map": {"v": {"free": "$0"}}}, [1, 0]),
    ]:
        assert values(built(tmp_path_factory.mktemp("case"), {"v": texts}, **keys)) == expected


def test_later_builds_and_transform_keep_the_format(tmp_path):
    built(tmp_path, {"v": ["2,5 €"]})
    data = built(tmp_path, {"v": ["1.200 €"]}, name="b")
    assert sorted(values(data)) == [2.5, 1200]
    assert data.transform([{"v": "1.200 €"}, {"v": 1.25}])["v"].tolist() == [1200, 1.25]
    with pytest.raises(etl.InputError, match=r"held amounts in € with a decimal comma, and `\$3`"):
        data.transform({"v": "$3"})
    with pytest.raises(etl.SpecError, match=r"mixes units.*in the last version"):
        built(tmp_path, {"v": ["£3"]}, name="c")


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("price > 3", [1, 2]),
        ("3 >= price", [0, 3]),
        ("price > cost", [1, 2]),
        ("price + cost = 19", [1]),
        ("price between 1 and 20", [0, 1]),
        ("price in (10, 1200)", [1, 2]),
        ("abs(price) = 5", [3]),
        ("coalesce(price, 0) = 0", [4]),
        ("price like '$%' and price < 100", [0, 1]),
        ("price = '$10'", [1]),
        ("day > due", [0]),
    ],
)
def test_rules_compare_numbers(tmp_path, condition, rows):
    columns = {
        "price": ["$2.50", "$10", "$1,200", "($5)", None],
        "cost": ["$10", "$9", "$900", "$1", "$1"],
        "day": ["2024-02-01"] + ["2024-01-01"] * 4,
        "due": ["2024-01-15"] * 5,
    }
    assert values(built(tmp_path, columns, {}, filter=condition), "row") == rows


def test_a_rule_never_orders_amounts_as_text(tmp_path):
    for cost in (["$9", "$9"], ["$9", "€9"]):
        with pytest.raises(etl.SpecError, match=r"olumn `price`(, which)? mixes units"):
            built(tmp_path, {"price": ["$10", "€9"], "cost": cost}, {}, filter="price > cost")


def test_derive_takes_text_or_numbers_in_transform(tmp_path):
    columns = {"price": ["1.000,50 €", "free"], "rate": ["50%", "1%"]}
    data = built(tmp_path, columns, map={"price": {"free": "0"}}, derive={"v": "price * rate"})
    assert values(data) == [500.25, 0]
    rows = [{"price": "1.000,50 €", "rate": "50%"}, {"price": 1.125, "rate": 0.5}]
    assert data.transform(rows)["v"].tolist() == [500.25, 0.5625]


@pytest.mark.parametrize("cells", [["[50%, 25%]", "0 100%"], [["50%", "25%"], ["0", "100%"]]])
def test_vectors(tmp_path, cells):
    data = built(tmp_path, {"v": cells}, {"v": {"type": "vector", "column": "v", "size": 2}})
    assert values(data) == data.transform([{"v": cell} for cell in cells])["v"].tolist() == [[0.5, 0.25], [0, 1]]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_init_takes_amounts_for_numbers(tmp_path, suffix):
    columns = {
        "price": [f"${n * 3.17:.2f}" for n in range(60)],
        "rate": [f"{n % 20}%" for n in range(60)],
        "mixed": [f"{'$€'[n % 2]}{n % 5}" for n in range(60)],
        "tier": ["$" * (1 + n % 3) for n in range(60)],
        "zip": [f"0213{n % 3}" for n in range(60)],
        "profit": [f"({n + 1},200)" for n in range(60)],
    }
    WRITERS[suffix](pd.DataFrame(columns), tmp_path / f"a.{suffix}")
    result = etl.init(tmp_path / f"a.{suffix}", tmp_path / "a.yaml", target="profit")
    assert result.features["numbers"]["columns"] == ["price", "rate"]
    assert result.features["categories"]["columns"] == ["tier", "zip"]
    assert "target" in result.features
    assert "mixes units" in result.left_out["mixed"]
    assert etl.Dataset(build_inline(tmp_path / "a.yaml").uri).rows("train") == 60


def test_ids_of_codes_stay_as_later_files_change_their_spelling(tmp_path):
    features, ids = {"c": {"type": "category", "column": "v"}}, {}
    nights = [["1", "20000000000"], ["1.0", "250.1"], ["250.10", "250.1", "20000000000"], ["1.0", "250.10", "V57"]]
    for night, codes in enumerate(nights):
        data = built(tmp_path, {"v": codes}, features, "csv", str(night))
        for code, found in zip(codes, data.transform([{"v": code} for code in codes])["c"].tolist(), strict=True):
            assert ids.setdefault(code.removesuffix(".0"), found) == found
    assert sorted(ids.values()) == [3, 4, 5, 6, 7]
    assert sorted(values(data, "c")) == sorted(ids[code.removesuffix(".0")] for codes in nights for code in codes)


def test_codes_are_still_numbers_to_a_number_feature_and_a_rule(tmp_path):
    features = {"v": number("v"), "c": {"type": "category", "column": "v"}}
    data = built(tmp_path, {"v": ["2.50", "10.25", "1.00"]}, features, "csv", filter="v > 2")
    assert values(data) == [2.5, 10.25]
