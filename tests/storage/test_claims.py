import os

from etl.storage import heartbeat, running
from etl.storage.claims import claim_staging
from etl.storage.heartbeat import FOLDER, Beat, this_machine
from etl.storage.store import Store


def test_a_build_on_a_clone_of_this_machine_keeps_its_staging_folder(tmp_path, monkeypatch):
    store, boot_id = Store(tmp_path / "dataset"), tmp_path / "boot_id"
    monkeypatch.setattr(heartbeat, "_BOOT_ID", boot_id)
    boot_id.write_text("the clone")
    other = Beat(build="other", staging="shared", machine=this_machine(), pid=os.getpid())
    boot_id.write_text("this machine")

    def beat(count):
        store.write(f"{FOLDER}/other.json", other.model_copy(update={"count": count}).model_dump_json().encode())

    beat(1)
    monkeypatch.setattr(running.time, "sleep", lambda _: beat(2))
    claimed = claim_staging(store, Beat(build="ours", staging="shared"))
    claimed.stop()
    assert claimed.staging != "shared"
