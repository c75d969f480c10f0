"""Where s3fs, gcsfs and the stores behind them need help."""

import gzip
import json
import os
import subprocess
import sys
from itertools import count

import pytest
import s3fs
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

import etl
from etl.sources.listing import list_files
from etl.storage.filesystems import open_filesystem
from etl.storage.links import Links
from etl.storage.s3 import S3FileSystem
from tests.inline import build_inline
from tests.reader.proxy import Proxy
from tests.servers import fresh_root
from tests.tables import ROW, spec_for, stored

LINES = "".join(json.dumps({"row": row}) + "\n" for row in range(2000)).encode()


@pytest.fixture
def root(s3_endpoint):
    return fresh_root("s3", s3_endpoint)


@pytest.mark.parametrize("conflicts", [2, 100])
def test_a_create_that_meets_another_in_flight_is_tried_again(root, monkeypatch, conflicts):
    call, calls = S3FileSystem._call_s3, count()

    async def in_conflict(self, method, *arguments, **options):
        if "IfNoneMatch" in options and next(calls) < conflicts:
            raise translate_boto_error(ClientError({"Error": {"Code": "ConditionalRequestConflict"}}, method))
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", in_conflict)
    monkeypatch.setattr("time.sleep", lambda _: None)
    if conflicts == 2:
        assert (root.store.create("a", b"1"), root.store.create("a", b"2"), root.store.read("a")) == (True, False, b"1")
    else:
        with pytest.raises(etl.StoreError):
            root.store.create("a", b"1")


def test_listings_equal_those_of_s3fs(root):
    for name in ("d=1/a.csv", "d=1/deep/b.csv", "d=10/a.csv", "d=2/", "d=2/a.txt", "d", "é [1]/a.csv"):
        root.store.locate("")[0].call_s3("put_object", Bucket="etl-tests", Key=f"{root.uri.split('/')[-1]}/{name}")
    ours, path = open_filesystem(root.uri, root.options)
    theirs = s3fs.S3FileSystem(use_listings_cache=False, **root.options)
    for below in ("", "/d=1", "/d", "/absent", "/é [1]"):
        found, expected = (
            {
                name: (info["type"], info["size"], info["ETag"])
                for name, info in own.find(path + below, detail=True).items()
            }
            for own in (ours, theirs)
        )
        assert found == expected
    for pattern in ("/*", "/d=1*/*.csv", "/**/*.csv", "/d=*/**", "/absent/**"):
        assert ours.glob(path + pattern) == theirs.glob(path + pattern)


def test_the_work_of_a_listing_does_not_grow_with_the_square_of_its_folders(monkeypatch):
    compared = count()

    class Name(str):
        __slots__, __hash__ = (), str.__hash__

        def __eq__(self, other):
            next(compared)
            return str.__eq__(self, other)

        def rsplit(self, *arguments, **options):
            return list(map(Name, super().rsplit(*arguments, **options)))

    async def objects(self, bucket, **options):
        for number in range(300):
            yield {"name": Name(f"bucket/raw/day={number}/a.csv"), "size": 1, "type": "file"}

    monkeypatch.setattr(s3fs.S3FileSystem, "_iterdir", objects)
    assert len(list_files({"train": ["s3://bucket/raw"]}, {}, "/nowhere")) == 300
    assert next(compared) < 3000


@pytest.mark.parametrize("cuts", [2, 1000])
def test_an_answer_that_is_cut_short_is_asked_for_again_and_never_blamed_on_the_input(
    root, tmp_path, s3_endpoint, cuts
):
    root.store.write("rows.jsonl", LINES)
    with Proxy(s3_endpoint) as proxy:
        reads, options = count(), root.through(proxy.endpoint).options
        proxy.fault = lambda path, span: "short" if span and next(reads) % (cuts + 1) < cuts else None
        spec = spec_for(tmp_path, ROW) | {"source": {"path": root.uri, "storage_options": options}}
        calls = [lambda: build_inline(spec), lambda: Links(None, options, "s3").remote(f"{root.uri}/rows.jsonl", True)]
        if cuts == 2:
            result, link = (call() for call in calls)
            assert stored(etl.Dataset(result.uri), by="row")["row"].to_pylist() == list(range(2000))
            assert link.open().read() == LINES
        for call in calls * (cuts > 2):
            with pytest.raises(etl.StoreError, match="short"):
                call()


def test_an_object_of_gcs_that_is_marked_as_gzip_is_read_as_stored(tmp_path, gcs_endpoint):
    root = fresh_root("gcs", gcs_endpoint)
    root.store.write("rows.jsonl", gzip.compress(LINES))
    with Proxy(gcs_endpoint) as proxy:
        proxy.fault = lambda path, span: "gzip" if span else None
        source = {"path": root.uri, "storage_options": root.through(proxy.endpoint).options}
        data = etl.Dataset(build_inline(spec_for(tmp_path, ROW) | {"source": source}).uri)
    assert stored(data, by="row")["row"].to_pylist() == list(range(2000))


GCS_CLASS = """
import gcsfs
from etl.storage.filesystems import open_filesystem
print(type(open_filesystem("gs://bucket", {"token": "anon"})[0]) is gcsfs.core.GCSFileSystem)
"""


@pytest.mark.slow
def test_users_get_the_class_of_gcsfs_that_is_tested():
    environment = os.environ | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "true"}
    assert subprocess.check_output([sys.executable, "-c", GCS_CLASS], env=environment, text=True) == "True\n"


def test_a_draft_for_a_bucket_has_no_name_that_a_kill_could_leave(root, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with root.store.draft("shards") as draft:
        draft.write(b"rows")
        assert list(tmp_path.iterdir()) == []
        draft.publish("shards/a")
    assert root.store.read("shards/a") == b"rows"
