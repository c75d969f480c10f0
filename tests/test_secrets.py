"""A secret in a spec is stored and shown nowhere. Each is a made-up canary, which a loopback server asks for."""

import base64
import json
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.features.copy import Copy
from etl.features.registry import FEATURES
from etl.masking import without_secrets
from etl.sources.registry import FORMATS
from etl.spec.model import Spec
from etl.storage.store import Store
from tests.inline import build_inline
from tests.text.talks import CHATML, said, write_lines, write_tokenizer

FORMS = {
    "password": "http://me:{secret}@{host}/{path}",
    "token": "http://{secret}@{host}/{path}",
    "signature": "http://{host}/{path}?expires=1&s=a/{secret}",
}


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if "CANARY" not in login + self.path or "forbidden" in self.path:
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *_):
        pass


class Lookup(Copy):
    """A plug-in with an address and a key among its options."""

    type: Literal["lookup"]
    tables: dict[str, list[str]]
    api_key: str


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_tokenizer(folder)
    (folder / "chat.jinja").write_text(CHATML)
    (folder / "letters.json").write_text(json.dumps({"a": 0, "b": 1}))
    (folder / "rules.py").write_text("def double(rows):\n    return {'y': rows['x']}\n")
    soundfile.write(folder / "clip.wav", np.sin(np.arange(1600) / 9), 16_000)
    rows = [{"x": n, "text": "ab" if n else "c", "messages": said("a", "b"), "clip": "clip.wav"} for n in range(200)]
    write_lines(folder / "raw.jsonl", rows)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def spec_with(form, host, secret, output):
    def at(path):
        return FORMS[form].format(secret=secret, host=host, path=path)

    return {
        "source": at("raw.jsonl"),
        "output": str(output),
        "storage_options": {"secret": secret},
        "function": at("rules.py") + ":double",
        "features": {
            "y": {"type": "lookup", "column": "y", "tables": {"a": [at("table")]}, "api_key": secret},
            "x": {"type": "category", "column": "x"},
            "words": {"type": "text", "tokenizer": at("tokenizer.json")},
            "letters": {"type": "text", "tokenizer": "characters", "vocabulary": at("letters.json")},
            "chat": {"type": "chat", "tokenizer": at("tokenizer.json"), "template": at("chat.jinja")},
        },
    }


@pytest.fixture(autouse=True)
def plug_in(monkeypatch):
    monkeypatch.setitem(FEATURES.built_in, "lookup", f"{__name__}:Lookup")


def files_with_canary(folder):
    def content(path):
        return str(pq.read_table(path).to_pydict()).encode() if path.suffix == ".parquet" else path.read_bytes()

    return [path for path in folder.rglob("*") if path.is_file() and b"CANARY" in content(path) + bytes(path)]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def failure_of(call, *arguments, **options):
    with pytest.raises(etl.EtlError) as caught:
        call(*arguments, **options)
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_stored_and_shown_nowhere(tmp_path, host, form):
    made = tmp_path / "made"
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_with(form, host, "CANARY1", made / "out")))
    shown = [run("plan", tmp_path / "spec.yaml", "--json"), build_inline(tmp_path / "spec.yaml").model_dump_json()]
    data = etl.Dataset(made / "out")
    assert (data.rows("train"), sum(data.rejected.values())) == (199, 1)
    data.save_fitted(made / "fitted")
    etl.write_report(made / "out", made / "report.html")
    run("export", made / "out", made / "exported", "--to", "parquet")
    shown += [run("plan", tmp_path / "spec.yaml"), run("inspect", made / "out"), run("inspect", made / "out", "--json")]
    assert "CANARY" not in "".join(shown)
    assert files_with_canary(made) == []
    assert not build_inline(spec_with(form, host, "CANARY2", made / "out")).built


def test_the_password_of_a_prefix_reaches_the_clips_and_no_file(tmp_path, host):
    source = write_lines(tmp_path / "raw.jsonl", [{"clip": "clip.wav"}] * 200 + [{"clip": "absent.wav"}])
    feature = {"type": "audio", "column": "clip", "prefix": f"http://me:CANARY1@{host}"}
    build_inline({"source": source, "output": tmp_path / "out", "features": {"audio": feature}})
    assert etl.Dataset(tmp_path / "out").rows("train") == 200
    rotated = {"audio": feature | {"prefix": f"http://me:CANARY2@{host}"}}
    assert not build_inline({"source": source, "output": tmp_path / "out", "features": rotated}).built
    assert files_with_canary(tmp_path) == []


def test_the_staging_of_a_failed_build_holds_no_secret(tmp_path, host, monkeypatch):
    def refuse(*_):
        raise etl.StoreError("the store is away")

    monkeypatch.setattr(Store, "adopt", refuse)
    for form in FORMS:
        with pytest.raises(etl.StoreError, match="away"):
            etl.build(spec_with(form, host, "CANARY1", tmp_path / form))
        assert Store(tmp_path / form).files("_staging")
    assert files_with_canary(tmp_path) == []


def build_as_release_0_2_0(spec, monkeypatch):
    """That release stored and digested the addresses of features and of the function as they were given."""
    with monkeypatch.context() as patch:
        patch.setattr("etl.storage.credentials.without_secrets", str)
        build_inline(spec)


def test_a_secret_that_an_earlier_release_stored_is_not_passed_on(tmp_path, host, monkeypatch):
    build_as_release_0_2_0(spec_with("password", host, "CANARY1", tmp_path / "out"), monkeypatch)
    assert files_with_canary(tmp_path / "out")
    etl.Dataset(tmp_path / "out").save_fitted(tmp_path / "made" / "fitted")
    etl.write_report(tmp_path / "out", tmp_path / "made" / "report.html")
    assert "CANARY" not in run("inspect", tmp_path / "out", "--json")
    assert files_with_canary(tmp_path / "made") == []
    assert not build_inline(spec_with("password", host, "CANARY2", tmp_path / "out")).built


def specs_with_text_in_each_key(text):
    """The keys come from the models, so that a new one is covered."""
    base = {"source": "raw.jsonl", "output": "out", "features": {"x": {"type": "copy", "column": "x"}}}
    for key in Spec.model_fields:
        yield base | {key: text}
    for name in FORMATS.names():
        for key in FORMATS.get(name).model_fields:
            yield base | {"source": {"path": "raw.jsonl", "format": name, key: text}}
    needed = {"text": {"tokenizer": "characters"}, "chat": {"tokenizer": "tokenizer"}}
    for name in FEATURES.names():
        fields = FEATURES.get(name).model_fields
        usual = needed.get(name, {"column": "x"} if "column" in fields else {})
        for key in fields:
            yield base | {"features": {"x": {"type": name, **usual, key: text}}}


def test_no_key_stores_or_shows_an_address_with_its_secrets(tmp_path, host, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path / "tokenizer")
    write_lines(tmp_path / "raw.jsonl", [{"x": 1, "text": "a", "messages": said("a", "b")}])
    for number, spec in enumerate(specs_with_text_in_each_key(f"http://{host}/absent?s=CANARY")):
        try:
            shown = build_inline(spec | ({"output": f"out{number}"} if spec["output"] == "out" else {}))
        except etl.EtlError as error:
            shown = traceback.format_exception(error.with_traceback(None))
        assert "CANARY" not in str(shown), spec
    assert files_with_canary(tmp_path) == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", ["absent.py", "forbidden.py"])
def test_a_failed_request_shows_no_secret(tmp_path, host, form, path):
    address = FORMS[form].format(secret="CANARY1", host=host, path=path)
    spec = spec_with(form, host, "CANARY1", tmp_path / "out")
    chat = {"c": spec["features"]["chat"] | {"template": address}}
    for change in ({"source": address}, {"function": f"{address}:f"}, {"function": address}, {"features": chat}):
        assert "CANARY" not in failure_of(etl.plan, spec | change)
    assert "CANARY" not in failure_of(etl.plan, address) + failure_of(etl.Dataset, address)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *((f"s3://key:{p}@bucket/a", "s3://bucket/a") for p in ("S/T", "/S", "1/S", "S@T/U", "S#T", "S?T=U", "S:T")),
        *((f"https://me:{p}@a.org/b", "https://a.org/b") for p in ("S/T", "S@T/U", "S#T", "S?T", "1:T", "S T", "")),
        ("https://TOKEN:x-oauth-basic@a.org/b@c.csv", "https://a.org/b@c.csv"),
        ("https://me@a.org:S@a.org/b", "https://a.org/b"),
        ("https://a.org/my file?S", "https://a.org/my file"),
        ("https://a.org/b?next=https://c.org/&sig=S", "https://a.org/b"),
        ("https://a.org/b#token=S", "https://a.org/b"),
        ("tls://me:S@scheduler:8786", "tls://scheduler:8786"),
        ("sftp://me:S@host/a@b.csv", "sftp://me@host/a@b.csv"),
        ("zip://a.csv::s3://key:S/T@bucket/a.zip", "zip://a.csv::s3://bucket/a.zip"),
        ("/work/s3:/key:S/T@bucket", "/work/s3:/bucket"),
        ("403, url='https://a.org/b?sig=S'. Ask me@a.org", "403, url='https://a.org/b'. Ask me@a.org"),
        *(
            (harmless, harmless)
            for harmless in (
                "s3://bucket/part-?.csv",
                "s3://bucket/time=12:00/me@a.org",
                "s3://bucket: denied to me@a.org",
                "http://a.org:8080/me@a.org",
                "http://[::1]:8080/me@a.org",
                "hf://datasets/a/b@main/c.csv",
                "abfs://container@account.dfs.core.windows.net/a",
                "/mirror/https:/a.org/page?id=1",
            )
        ),
    ],
)
def test_an_address_loses_its_secrets_and_nothing_else(given, shown):
    assert without_secrets(given) == shown


@pytest.mark.parametrize("login", ["me:12/CANARY", "first.last:1/a/CANARY", "me:12/a@CANARY"])
def test_an_error_hides_a_password_that_reads_as_a_port_and_a_path(login):
    assert str(etl.EtlError(f"http://{login}@a.org/b: no answer")) == "http://***@a.org/b: no answer"


def test_a_failed_request_hides_such_a_password_too(tmp_path, host):
    # The server's own host and port play the login, so that the request goes nowhere else.
    spec = spec_with("password", host, "CANARY1", tmp_path / "out") | {"source": f"http://{host}/CANARY@{host}/a.csv"}
    assert "CANARY" not in failure_of(etl.plan, spec)


def test_a_chained_address_is_refused_and_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    features = {"x": {"type": "copy", "column": "x"}}
    spec = {"source": "raw", "output": "simplecache::s3://key:CANARY/a@bucket/b", "features": features}
    assert "simplecache::s3://bucket/b: chained" in failure_of(etl.build, spec)


def test_a_rule_keeps_text_that_looks_like_an_address(tmp_path):
    first, second = "http://a/b?x=1", "http://a/b?x=2"
    spec = {
        "source": write_lines(tmp_path / "raw.jsonl", [{"url": first}, {"url": second}]),
        "output": tmp_path / "out",
        "map": {"url": {second: "http://me@a/c?x=3"}},
        "derive": {"is_first": f"url = '{first}'"},
        "features": {name: {"type": "copy", "column": name} for name in ("url", "is_first")},
    }
    build_inline(spec)
    batch = etl.Dataset(tmp_path / "out").transform([{"url": first}, {"url": second}])
    assert (list(batch["url"]), list(batch["is_first"])) == ([first, "http://me@a/c?x=3"], [True, False])
    assert build_inline(spec | {"derive": {"is_first": f"url = '{second}'"}}).built
