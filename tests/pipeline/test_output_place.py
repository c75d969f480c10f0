"""Where the output may be, and what is said where it may not."""

import pytest

from etl.errors import InputError
from etl.pipeline.output import absent_folders, newest_manifests
from etl.sources.listing import list_files
from etl.storage.store import Store


@pytest.mark.parametrize(("source", "output"), [("raw", "raw/out"), ("raw", "link/out"), ("link", "raw/out")])
def test_the_output_is_never_input_by_any_path(tmp_path, source, output):
    for name in ("part", "out/shard", "outer/part"):
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "raw" / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / "raw")
    files = list_files({"train": [str(tmp_path / source)]}, {}, str(tmp_path / output))
    assert [file.name for file in files] == ["outer/part", "part"]


def test_a_source_within_the_output_is_named_as_such(tmp_path):
    (tmp_path / "part").touch()
    with pytest.raises(InputError, match="all its files are in the output folder"):
        list_files({"train": [str(tmp_path)]}, {}, str(tmp_path))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("x" * 300, "too long"), ("dangling/out", "a link to nothing"), ("loop", "links"), ("file/out", "is a file")],
)
def test_an_impossible_output_is_a_fault_in_the_input(tmp_path, name, cause):
    (tmp_path / "dangling").symlink_to(tmp_path / "absent")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "file").touch()
    store = Store(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        absent_folders(store), newest_manifests(store)
