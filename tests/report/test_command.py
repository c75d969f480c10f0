"""`etl report`, where it writes, and what it does without an extra."""

import json
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from tests.frozen.reading import RELEASES
from tests.tables import build

TABLE = RELEASES[0] / "table" / "dataset"
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["tokenizers", "sentencepiece", "soundfile", "soxr", "av", "torch"]))
import etl.cli.main
assert not {"jinja2", "etl.report.page", "etl.report.summary"} & set(sys.modules)
for folder in sys.argv[1:]:
    print(etl.write_report(f"{folder}/dataset", f"{folder.rpartition('/')[2]}.html").lacks)
"""


def command(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_it_ends_by_naming_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(TABLE).stdout.endswith(f"version 2 in a browser: {tmp_path}/dataset-report.html\n")
    found = json.loads(command(TABLE, "-o", "new/first.html", "--version", 1, "--samples", 0, "--json").stdout)
    assert (found["version"], found["examples"], found["drift"]) == (1, [], None)
    assert "<title>dataset, version 1</title>" in Path(found["file"]).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TABLE, "-o", "spec.yaml"], "spec.yaml: a report is one HTML file"),
        ([TABLE, "--samples", -1], "`samples` must be a whole number, 0 or more"),
        ([TABLE, "--samples", 101], "up to 100 samples"),
        ([TABLE, "--version", 9], "there is no version 9"),
        (["."], "no dataset here"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    done = command(*arguments)
    assert (done.exit_code, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_value_cannot_drive_the_terminal(tmp_path):
    name = "\x1b[2Jc"
    data = build(tmp_path, {"c": {"type": "category", "column": name}}, {name: ["[red]\x1b]0;title\x07"] * 2})
    said = command(data.uri, "-o", tmp_path / "report.html").stdout
    assert r"`\x1b[2Jc` ([red]\x1b]0;title\x07)" in said


@pytest.mark.slow
def test_the_plain_install_makes_a_report_and_says_what_it_lacks(tmp_path):
    folders = [RELEASES[0] / kind for kind in ("table", "chat", "audio")]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, *folders], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    table, chat, audio = done.stdout.splitlines()
    assert (table, audio) == ("()", "()")
    assert "`input_ids` is shown as it is stored" in chat
    assert "shard-etl[text]" in chat
    assert all(f"data:audio/{kind};base64" in (tmp_path / "audio.html").read_text() for kind in ("wav", "flac"))


@pytest.mark.slow
def test_from_a_bucket_to_a_bucket(store_root, tmp_path):
    filesystem, root = fsspec.url_to_fs(store_root.uri, **store_root.options)
    for path in (path for path in TABLE.rglob("*") if path.is_file()):
        name = f"{root}/dataset/{path.relative_to(TABLE)}"
        if store_root.uri.startswith("/"):
            filesystem.makedirs(name.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(name, path.read_bytes())
    uri = store_root.uri
    remote = etl.write_report(f"{uri}/dataset", f"{uri}/report.html", storage_options=store_root.options)
    local = etl.write_report(TABLE, tmp_path / "local.html")
    assert remote.model_dump(exclude={"uri", "file"}) == local.model_dump(exclude={"uri", "file"})
    assert filesystem.cat_file(f"{root}/report.html").startswith(b"<!doctype html>")
