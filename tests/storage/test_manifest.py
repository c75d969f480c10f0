"""Publishing and reading versions, and refusing manifests that cannot be trusted."""

import json

import pytest

from etl.errors import DatasetError, InputError
from etl.storage.manifest import (
    INLINE_SHARDS,
    Segment,
    manifest_path,
    publish_manifest,
    read_manifest,
    shards_of,
    with_shards,
)
from etl.storage.store import Store
from tests.reader.datasets import make, numbered


@pytest.fixture
def store(tmp_path):
    return Store(make(tmp_path, numbered(8)))


def edit(store, change):
    content = json.loads(store.read(manifest_path(1)))
    change(content)
    store.write(manifest_path(1), json.dumps(content).encode())


def test_a_version_is_published_once_and_a_retry_is_not_a_conflict(store_root):
    store = store_root.store
    make(store, numbered(8))
    first = read_manifest(store)
    assert publish_manifest(store, first)
    assert not publish_manifest(store, first.model_copy(update={"build": "another"}))
    assert read_manifest(store) == first


def test_the_default_is_the_newest_complete_version(store):
    first = read_manifest(store)
    publish_manifest(store, first.model_copy(update={"version": 2}))
    publish_manifest(store, first.model_copy(update={"version": 3, "complete": False}))
    store.write("manifests/notes.json", b"{}")
    assert [read_manifest(store, version).version for version in (None, 1, 3)] == [2, 1, 3]
    with pytest.raises(InputError, match=r"no version 4\. The newest are 1, 2, 3"):
        read_manifest(store, 4)


@pytest.mark.parametrize("path", ["../x", "/etc/x", "a/../../x", "s3://other/x", "a\\..\\x", "zip::x", ""])
def test_a_path_cannot_lead_outside_the_dataset(store, path):
    edit(store, lambda content: content["segments"][0]["shards"][0].update(path=path))
    with pytest.raises(DatasetError, match="leads outside the dataset"):
        read_manifest(store)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3, "segments": "of a new kind"}, "format 3 is newer.*Upgrade"),
        ({"format": None}, "not a shard-etl manifest"),
        ({"version": 5}, "says that it is version 5"),
        ({"columns": [{"name": "x"}]}, "`columns.0.feature`"),
    ],
)
def test_a_manifest_that_is_not_understood_is_refused(store, change, message):
    edit(store, lambda content: content.update(change))
    with pytest.raises(DatasetError, match=f"00000001.json: .*{message}"):
        read_manifest(store)


def test_unknown_keys_are_ignored_and_broken_json_is_not(store):
    expected = read_manifest(store)
    edit(store, lambda content: content.update(added_later=1))
    assert read_manifest(store) == expected
    store.write(manifest_path(1), b'{"format": 1,')
    with pytest.raises(DatasetError, match="not valid JSON"):
        read_manifest(store)


def test_a_long_shard_list_is_a_verified_file_of_its_own(store):
    shards = [read_manifest(store).segments[0].shards[0]] * (INLINE_SHARDS + 1)
    segment = with_shards(store, Segment(), shards)
    assert (segment.shards, shards_of(store, segment)) == ((), tuple(shards))
    store.write(segment.shard_list.path, b"[]")
    with pytest.raises(DatasetError, match="damaged"):
        shards_of(store, segment)
