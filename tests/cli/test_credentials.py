"""Every command reaches a store that needs a password, through a spec or flags, and never shows or stores it."""

import json

import fsspec
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from etl.cli.main import app
from etl.errors import InputError
from etl.spec.output import parse_options
from tests.inline import Bucket, build_inline
from tests.tables import ROW, write

SECRET = "0123456789"
FLAG = ["--storage-option", "login.secret=${VAULT_SECRET}"]


class Vault(Bucket):
    protocol = "vault"

    def __init__(self, login=None, **options):
        super().__init__()
        if login != {"secret": SECRET}:
            raise PermissionError(f"denied for {login}")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("vault://"))


fsspec.register_implementation("vault", Vault, clobber=True)


@pytest.fixture
def uri(tmp_path, monkeypatch):
    """A dataset, whose spec has a variable that only the build had."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VAULT_SECRET", SECRET)
    write(tmp_path / "raw" / "a.parquet", {"row": [row % 7 for row in range(50)]})
    spec = {"source": "${RAW}", "output": f"vault://{tmp_path}/out", "features": ROW}
    (tmp_path / "spec.yaml").write_text(
        json.dumps(spec | {"storage_options": {"login": {"secret": "${VAULT_SECRET}"}}})
    )
    monkeypatch.setenv("RAW", "raw")
    build_inline("spec.yaml")
    monkeypatch.delenv("RAW")
    return spec["output"]


def run(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert SECRET[:8] not in result.output
    return result


def files_with_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_an_export_has_the_credentials_of_the_dataset_in_its_bucket_alone(uri, tmp_path):
    export = ["export", "spec.yaml", "--to", "parquet"]
    assert run(*export, f"vault://{tmp_path}/copy").exit_code == 0
    assert sum(pq.read_metadata(path).num_rows for path in (tmp_path / "copy").rglob("*.parquet")) == 50
    assert "denied for None" in run(*export, "vault://another/copy").output
    assert "denied" in run(*export, f"vault://{tmp_path}/again", "--destination-option", "login=nobody").output


@pytest.mark.parametrize("through", ["spec", "flag"])
def test_each_command_reaches_the_dataset(uri, tmp_path, monkeypatch, through):
    dataset = ["spec.yaml"] if through == "spec" else [uri, *FLAG]
    export = [f"vault://{tmp_path}/copy", "--to", "parquet", "--destination-option", FLAG[1]]
    for command in ("inspect", "verify", "report", "pin", "unpin", "clean", "export", "compact"):
        rest = export if command == "export" else []
        if command == "compact":
            monkeypatch.setenv("RAW", "raw")
        done = run(command, *dataset, *rest, "--json")
        assert (done.exit_code, json.loads(done.stdout).get("uri")) == (0, uri), (command, done.output)
        wrong = run(command, dataset[0], *rest, "--storage-option", f"login.secret={SECRET}-old")
        assert (wrong.exit_code != 0, "denied" in wrong.output) == (True, True), command
    assert files_with_the_secret(tmp_path) == []


def test_init_writes_the_variable_and_refuses_its_value(uri, tmp_path):
    raw = f"vault://{tmp_path}/raw"
    assert run("init", raw, "-o", "a.yaml").exit_code != 0
    assert "Name a variable" in run("init", raw, "--storage-option", f"login.secret={SECRET}").output
    assert run("init", raw, "-o", "a.yaml", *FLAG).exit_code == 0
    assert run("init", raw, "-o", "b.yaml").exit_code != 0
    assert build_inline("a.yaml").accounts.stored == 50
    assert files_with_the_secret(tmp_path) == []


def test_a_variable_that_is_not_set_is_named(uri, monkeypatch):
    monkeypatch.delenv("VAULT_SECRET")
    for arguments in (["spec.yaml"], [uri, *FLAG]):
        done = run("inspect", *arguments)
        assert (done.exit_code, "`VAULT_SECRET` is not set" in done.output) == (2, True)


def test_options_as_they_are_typed():
    pairs = ["anon=False", "port = 22", "key=007", "secret=a=b/c", 'kwargs={"a": 1}', "kwargs.b=x"]
    expected = {"anon": False, "port": 22, "key": "007", "secret": "a=b/c", "kwargs": {"a": 1, "b": "x"}}
    assert parse_options("--flag", pairs) == expected
    for wrong in (f"secret:{SECRET}", SECRET, f"secret={{{SECRET}"):
        with pytest.raises(InputError) as raised:
            parse_options("--flag", [wrong])
        assert SECRET not in str(raised.value)
