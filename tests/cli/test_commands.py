import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from tests.tables import ROW, spec_for, write


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def spec(tmp_path):
    write(tmp_path / "raw" / "[red]\x1b[2J.parquet", {"row": range(5000), "y": [None, *["a"] * 4999]})
    features = ROW | {"y": {"type": "label", "column": "y"}}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, features, block_size="8KB")))
    return tmp_path / "spec.yaml"


@pytest.fixture
def built(spec):
    return etl.Dataset(etl.build(spec).uri)


def test_build_prints_plain_progress_and_a_summary(spec, client):
    done = run("build", spec, "--scheduler", client.scheduler.address)
    assert done.exit_code == 0
    assert "prepare: 5,000 rows\n" in done.stderr
    assert "Rows in: 5,000   out: 4,999   rejected: 1" in done.stdout
    assert "[red]\\x1b[2J.parquet, row 0: column `y` has no value" in done.stdout
    assert all(f"{stage} " in done.stdout for stage in ("plan", "prepare", "fit", "finish", "commit"))
    assert f"etl inspect {spec.parent / 'out'}" in done.stdout
    assert "\x1b" not in done.output
    again = json.loads(run("build", spec, "--json").stdout)
    assert (again["built"], again["version"], again["accounts"]["rejected"]) == (False, 1, {"missing label": 1})


@pytest.mark.slow
def test_build_draws_bars_on_a_terminal(spec, client):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "etl", "build", spec, "--scheduler", client.scheduler.address]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while data := os.read(ours, 4096):
            screen += data
    assert process.wait() == 0
    assert all(text in screen.decode() for text in ("━", "4,999 of 4,999 rows", "Built version 1"))


def test_an_error_in_the_input_exits_with_2_and_no_traceback(spec):
    done = subprocess.run(
        [sys.executable, "-m", "etl", "build", spec, "--source", "gone", "--json"], capture_output=True, text=True
    )
    assert (done.returncode, json.loads(done.stdout)["exit_status"]) == (2, 2)
    assert done.stderr == f"{Path.cwd()}/gone: no such file or folder.\nNothing was published.\n"


def test_inspect(built, tmp_path):
    assert "y        label  int64 [B]" in run("inspect", built.uri).stdout
    found = json.loads(run("inspect", built.uri, "--json").stdout)
    assert (found["splits"]["train"]["rows"], found["features"]["y"]["cardinalities"]) == (4999, [1])
    for arguments, message in (([tmp_path], "no dataset here"), ([built.uri, "--version", 9], "no version 9")):
        done = run("inspect", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True)


def test_verify_notices_a_change_anywhere_in_any_file(built):
    assert run("verify", built.uri).exit_code == 0
    paths = [path for path in Path(built.uri).rglob("*.*") if path.parent.name != "manifests"]
    assert {path.parts[len(Path(built.uri).parts)] for path in paths} == {"shards", "fitted", "inputs", "rejected"}
    for path in paths:
        intact = path.read_bytes()
        flips = [
            intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :] for at in (9, len(intact) // 2, len(intact) - 2)
        ]
        for content in (*flips, intact[:-1], None):
            path.unlink() if content is None else path.write_bytes(content)
            done = run("verify", built.uri, "--json")
            [problem] = json.loads(done.stdout)["problems"]
            assert (done.exit_code, problem.startswith(str(path))) == (1, True)
        path.write_bytes(intact)


def test_plan_and_clean_say_what_they_would_do(spec, built):
    assert "is up to date. A build would write nothing." in run("plan", spec).stdout
    write(spec.parent / "raw" / "new", {"row": [1], "y": ["a"]})
    planned = json.loads(run("plan", spec, "--json").stdout)
    assert (planned["version"], [segment["action"] for segment in planned["segments"]]) == (2, ["keep", "add"])
    assert run("clean", built.uri, "--dry-run").stdout.startswith("Nothing to remove")
    assert run("clean", built.uri, "--grace", "soon").exit_code == 2
    assert "features" in json.loads(run("schema").stdout)["properties"]


def test_invalid_run_options_are_all_named_and_an_unknown_keyword_is_a_type_error(spec):
    done = run("build", spec, "--workers", 0, "--memory", "lots", "--limit", -1)
    flags = [line.partition(":")[0] for line in done.stderr.splitlines()[:3]]
    assert (done.exit_code, flags) == (2, ["--workers", "--memory", "--limit"])
    with pytest.raises(TypeError, match="Did you mean `workers`"):
        etl.build(spec, worker=2)
