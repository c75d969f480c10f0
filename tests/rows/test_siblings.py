"""A `file.py` function imports the files beside it."""

import shutil
import subprocess
import sys

import cloudpickle
import fsspec
import pyarrow as pa
import pytest

import etl
from etl.rows.function import load_function
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

ADD = "    return {{'row': [row + {} for row in rows['row'].to_pylist()] or rows['row']}}\n"
CACHED = "import functools\n@functools.cache\ndef step():\n    return 1\n"
DATACLASS = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass S:\n    n: int = 1\n"
# In each, the 1 that is added comes from the last file.
LAYOUTS = {
    "module": ("import helpers", "", "helpers.N", {"helpers.py": "N = 1"}),
    "star": ("from helpers import *", "", "N", {"helpers.py": "from deep import N", "deep.py": "N = 1"}),
    "late": ("", "import helpers as h", "h.N", {"helpers.py": "N = 1"}),
    "relative": ("from . import helpers", "", "helpers.N", {"helpers.py": "N = 1"}),
    "package": (
        "import shop.tax",
        "",
        "shop.tax.n()",
        {"shop/__init__.py": "", "shop/tax.py": "def n():\n    from .n import N\n    return N", "shop/n.py": "N = 1"},
    ),
    "no __init__": ("from shop import tax", "", "tax.N", {"shop/tax.py": "N = 1"}),
    "circle": ("import a", "", "a.b.N", {"a.py": "import b", "b.py": "import a\nN = 1"}),
    "cached": ("from helpers import step", "", "step()", {"helpers.py": CACHED}),
    "dataclass": ("from helpers import S", "", "S().n", {"helpers.py": DATACLASS}),
    "byte order mark": ("import helpers", "", "helpers.N", {"helpers.py": "\ufeff# é\r\nN = 1\r\n"}),
    "data": (
        "import helpers",
        "",
        "helpers.N",
        {"helpers.py": "import pathlib\nN = int((pathlib.Path(__file__).parent / 'n.txt').read_text())", "n.txt": "1"},
    ),
}


def lay_out(folder, layout):
    top, late, value, files = LAYOUTS[layout]
    for name, text in {"main.py": f"{top}\ndef add(rows):\n    {late}\n{ADD.format(value)}", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_runs_where_its_files_are_absent_and_a_change_in_one_counts(tmp_path, layout):
    last = lay_out(tmp_path / "code", layout)
    first = load_function("main.py:add", str(tmp_path / "code"))
    (tmp_path / "code" / "unused.py").write_text("N = 3")
    assert load_function("main.py:add", str(tmp_path / "code")).inputs == first.inputs
    last.write_bytes(last.read_bytes().replace(b"1", b"2"))
    second = load_function("main.py:add", str(tmp_path / "code"))
    assert second.inputs != first.inputs

    sent = [cloudpickle.dumps(loaded.call) for loaded in (first, second)]
    shutil.rmtree(tmp_path / "code")
    assert [cloudpickle.loads(data)(pa.record_batch({"row": [10]}))["row"] for data in sent] == [[11], [12]]
    assert [name for name in sys.modules if name.startswith(("spec_function", "helpers"))] == []


def test_a_build_follows_a_change_and_transform_takes_the_name(tmp_path):
    last = lay_out(tmp_path / "code", "package")
    write(tmp_path / "raw" / "a", {"row": [10]})
    spec = spec_for(tmp_path, ROW, function=(name := f"{tmp_path}/code/main.py:add"))
    assert [build_inline(spec).built for _ in range(2)] == [True, False]
    last.write_text("N = 2")
    data = etl.Dataset(build_inline(spec).uri)
    assert stored(data)["row"].to_pylist() == data.transform({"row": 10}, function=name)["row"].tolist() == [12]
    with pytest.raises(etl.InputError, match="cannot be loaded"):
        data.transform({"row": 10}, function=f"{tmp_path}/absent.py:add")


def test_the_files_may_be_in_a_store(tmp_path):
    lay_out(tmp_path, "package")
    fsspec.filesystem("memory").put(f"{tmp_path}/", "/siblings", recursive=True)
    try:
        loaded = load_function("main.py:add", "memory://siblings")
    finally:
        fsspec.filesystem("memory").rm("/siblings", recursive=True)
    assert loaded.call(pa.record_batch({"row": [10]}))["row"] == [11]


def test_a_library_is_not_hidden_by_a_folder_of_data_or_by_the_file_itself(tmp_path):
    (tmp_path / "numpy").mkdir()
    (tmp_path / "json.py").write_text("raise ImportError")
    (tmp_path / "pyarrow.py").write_text(
        "import json, numpy, pyarrow\ndef f(rows):\n    return pyarrow.array, numpy.pi"
    )
    assert load_function("pyarrow.py:f", str(tmp_path)).call(None)[0] is pa.array


@pytest.mark.parametrize(("text", "message"), [("N = (", "helpers.py, line 1"), ("import absent", "named 'absent'")])
def test_a_fault_in_a_sibling_is_named(tmp_path, text, message):
    lay_out(tmp_path, "module").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_function("main.py:add", str(tmp_path))


@pytest.mark.slow
def test_each_layout_gives_what_python_gives_and_runs_on_dask_workers(tmp_path, client):
    script = "import main, pyarrow as pa; print(main.add(pa.record_batch({'row': [10]}))['row'])"
    for layout in ("package", "circle", "cached", "data"):
        lay_out(folder := tmp_path / "code", layout)
        expected = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
        call = load_function("main.py:add", str(folder)).call
        shutil.rmtree(folder)
        assert str(client.submit(call, pa.record_batch({"row": [10]}), pure=False).result()["row"]) == expected.strip()
