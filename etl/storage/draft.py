"""`Draft` and `sync_path` live in `etl.storage.store`."""

from etl.storage.store import Draft, sync_path

__all__ = ["Draft", "sync_path"]
