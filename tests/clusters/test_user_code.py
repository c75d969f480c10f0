"""Workers whose copy of a function's module, or of a plug-in, is not the driver's."""

import importlib
import sys
import uuid

import pytest

import etl
from etl.pipeline.cluster.preflight import WorkerPreflight
from tests.tables import spec_for, stored, write

RULES = """
import pyarrow as pa
import {name}_base
def f(rows): return {{'v': pa.array([{value} * {name}_base.N] * len(rows), 'int64')}}
"""
PLUG_IN = "from etl.features.copy import Copy\nclass Own(Copy):\n    type: str\n    value: int = {value}\n"
FEATURES = {"v": {"type": "copy", "column": "v"}}


def add_to_path(folder):
    sys.path.insert(0, folder)
    importlib.invalidate_caches()


@pytest.fixture
def install(client, tmp_path, monkeypatch):
    """Installs a module, for the driver or for the workers."""
    name = f"own_{uuid.uuid4().hex}"
    write(tmp_path / "raw" / "a", {"v": [1]})

    def install(place, text=RULES, value=2, base=1):
        info = tmp_path / place / f"{name}-1.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[etl.features]\n{name} = {name}:Own\n" * (text == PLUG_IN))
        (info.parent / f"{name}.py").write_text(text.format(name=name, value=value))
        (info.parent / f"{name}_base.py").write_text(f"N = {base}\n")
        if place == "driver":
            monkeypatch.syspath_prepend(info.parent)
        else:
            client.run(add_to_path, str(info.parent))
        return name

    return install


@pytest.mark.parametrize("joins_late", [False, True])
@pytest.mark.parametrize(
    ("text", "theirs", "finding"),
    [
        (RULES, {"value": 1}, "has another copy of the module `{}`"),
        (RULES, {"base": 2}, "has another copy of the module `{}_base`"),
        (RULES, None, "cannot import the module `{}`"),
        (PLUG_IN, {"value": 1}, "has another copy of the module `{}`"),
        (PLUG_IN, None, "cannot import the module `{}`"),
    ],
)
def test_a_worker_with_other_code_is_refused_by_name(
    client, tmp_path, install, monkeypatch, text, theirs, finding, joins_late
):
    name = install("driver", text)
    if theirs:
        install("workers", text, **theirs)
    if joins_late:  # Dask gives it a task before the driver has heard of it
        monkeypatch.setattr(WorkerPreflight, "check_workers", lambda self: None)
    keys = {"function": f"{name}:f"} if text == RULES else {}
    spec = spec_for(tmp_path, FEATURES if keys else {"v": {"type": name, "column": "v"}}, **keys)
    with pytest.raises(etl.EtlError, match=f"The worker at tcp://[0-9.:]+ {finding.format(name)}"):
        etl.build(spec, client=client)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("loaded_by_a_build", [False, True])
def test_a_worker_that_still_holds_the_old_module_is_refused_until_it_reloads(
    client, tmp_path, install, loaded_by_a_build
):
    name = install("driver", value=1)
    install("workers", value=1)
    spec = spec_for(tmp_path, FEATURES, function=f"{name}:f")
    if loaded_by_a_build:
        etl.build(spec, client=client)
    else:
        client.run(lambda: bool(importlib.import_module(name)))
    for place in ("driver", "workers"):
        install(place, value=22)
    sys.modules.pop(name, None)
    with pytest.raises(etl.EtlError, match=f"has loaded an older copy of the module `{name}`"):
        etl.build(spec, client=client)
    client.run(lambda: bool(importlib.reload(sys.modules[name])))
    assert stored(etl.Dataset(etl.build(spec, client=client).uri))["v"].to_pylist() == [22]
