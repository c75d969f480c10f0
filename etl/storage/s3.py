"""s3fs, with a listing that takes linear time. Its own compares each folder with all its siblings, to fill a cache."""

from contextlib import suppress
from typing import Any

import s3fs
from fsspec.asyn import sync_wrapper

from etl.progress import count_files


class S3FileSystem(s3fs.S3FileSystem):
    async def _find(
        self, path: str, maxdepth: int | None = None, withdirs: bool | None = None, detail: bool = False, **options: Any
    ) -> Any:
        bucket, key, _ = self.split_path(path := self._strip_protocol(path))
        if maxdepth or not bucket:
            return await super()._find(path, maxdepth, withdirs, detail, **options)
        found, stem = {}, options.get("prefix", "")
        async for info in self._iterdir(bucket, delimiter="", prefix=f"{key}/" * bool(key) + stem):
            found[info["name"]] = info
            count_files(1)
        if key and not found and not stem:
            with suppress(FileNotFoundError):
                found[path] = await self._info(path)
        for name in list(found) if withdirs else ():
            while len(name := name.rpartition("/")[0]) >= len(path):
                found.setdefault(name, {"name": name, "size": 0, "type": "directory"})
        return dict(sorted(found.items())) if detail else sorted(found)

    find = sync_wrapper(_find)
