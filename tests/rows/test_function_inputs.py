"""A change in anything that a function uses rebuilds the rows, and nothing else does."""

import os
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pytest

import etl
from etl.rows.function import load_function
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write


def tagged(rows, wanted):
    return {"tag": pa.array([wanted[0]] * len(rows), pa.string())}


def tags(folder, function):
    if not (folder / "raw").exists():
        write(folder / "raw" / "a", {"row": [0]})
    result = build_inline(spec_for(folder, ROW | {"tag": {"type": "category", "column": "tag"}}, function=function))
    data = etl.Dataset(result.uri)
    return result.built, data.vocabulary("tag")[3:], data.decode("tag", stored(data)["tag"].to_pylist())


def test_a_list_in_a_partial_counts_and_ids_stay(tmp_path):
    assert tags(tmp_path, partial(tagged, wanted=["x"])) == (True, ["x"], ["x"])
    assert tags(tmp_path, partial(tagged, wanted=["y"])) == (True, ["x", "y"], ["y"])
    assert tags(tmp_path, partial(tagged, wanted=["y"])) == (False, ["x", "y"], ["y"])


@pytest.mark.parametrize("spelled", [True, False])
def test_a_file_that_the_code_or_the_spec_names_counts(tmp_path, spelled):
    (side := tmp_path / "side" / "tag.txt").parent.mkdir()
    path = repr(str(side)) if spelled else f"{str(side)[::-1]!r}[::-1]"
    code = f"import pathlib, pyarrow as pa\ndef f(rows):\n    tag = pathlib.Path({path}).read_text()\n"
    (tmp_path / "f.py").write_text(code + "    return {'tag': pa.array([tag] * len(rows), pa.string())}\n")
    function = {"call": f"{tmp_path}/f.py:f"} | ({} if spelled else {"files": str(side.parent)})
    for text, expected in [
        ("x", (True, ["x"], ["x"])),
        ("y", (True, ["x", "y"], ["y"])),
        ("y", (False, ["x", "y"], ["y"])),
    ]:
        side.write_text(text)
        assert tags(tmp_path, function) == expected
    with pytest.raises(etl.SpecError, match=r"`files`.*nowhere"):
        tags(tmp_path, function | {"files": [str(tmp_path / "nowhere")]})


def test_the_users_modules_count_and_libraries_do_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "shop_rules").mkdir()
    files = {"__init__.py": "", "prices.py": "from . import tax", "tax.py": "open('rates.json')", "rates.json": "1"}
    for name, text in (files | {"unused.py": ""}).items():
        (package / name).write_text(text)
    (tmp_path / "f.py").write_text("import json, numpy\ndef f(rows):\n    from shop_rules.prices import tax\n")
    (tmp_path / "g.py").write_text("import json, numpy, etl\ndef g(rows):\n    return {'raw': json.dumps('.')}\n")
    assert load_function("g.py:g", str(tmp_path)).inputs is None
    seen = {load_function("f.py:f", str(tmp_path)).inputs}
    for name in ["unused.py", *files]:
        (package / name).write_text(files.get(name, "") + "\n# edited")
        seen.add(load_function("f.py:f", str(tmp_path)).inputs)
    assert len(seen) == 1 + len(files)


SCRIPT = """
import sys, threading, numpy as np
from etl.rows.function import load_function
class Scorer:
    def __init__(self, weights): self.weights = weights
    def __call__(self, rows): return self.weights
    def score(self, rows): return self.weights
def closed(value):
    return lambda rows: [value for _ in rows]
def helped(helper):
    return lambda rows: helper(rows)
def one(rows): return one and 1
def two(rows): return 2
LOCK = threading.Lock()
calls = [Scorer(np.arange(3)), Scorer(np.arange(4)), Scorer({"a": 1}).score, Scorer({"a": 2}).score]
calls += [helped(one), helped(two)]
calls += [closed({"a", "b", "c"}), closed({"a", "b", "d"}), closed((1, 2)), closed((2, 1)), closed(LOCK)]
print(*("{1}{2}".format(*load_function(call, ".")) for call in calls))
"""


def test_bound_objects_count_alike_in_every_process(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    first, second = (
        subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert (first, len(set(first))) == (second, 11)
