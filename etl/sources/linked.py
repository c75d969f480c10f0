"""Find the files that rows name where no filesystem does: in zip archives, and at the commit that a build reads."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from threading import Lock

from etl.sources import hub
from etl.sources.archives.contents import archive_in, contents_of
from etl.sources.http import is_http, without_query
from etl.sources.source_file import SourceFile
from etl.sources.stored_files import StoredFiles, Versions
from etl.storage.filesystems import Options
from etl.storage.links import HEAD_BYTES, Link, Links

# The members of the archives that this process opened last, by URI. Its next task mostly needs the same.
_KEPT_ARCHIVES = 4
_last_opened: dict[tuple[object, ...], dict[str, SourceFile]] = {}
_lock = Lock()


class SourceLinks(Links):
    """`near` are files of the source. Links into their archives and repositories lead to the same versions."""

    def __init__(
        self,
        folder_of: Callable[[int], str] | None = None,
        options: Options | None = None,
        protocol: str = "file",
        near: Sequence[SourceFile] = (),
    ) -> None:
        super().__init__(folder_of, options, protocol)
        self._near = {file.uri: file for file in with_versions(near)}
        self._archives: dict[str, SourceFile | None] = {
            without_query(file.stored.uri): file.stored for file in near if file.member
        }
        self._roots = tuple(f"{uri}/" for uri in self._archives)
        on_hub = (file.stored for file in near if hub.is_hub(file.stored.address))
        self._commits = {hub.parse(file.uri).branch: str(hub.parse(file.address).revision) for file in on_hub}

    def is_local(self, uri: str) -> bool:
        return super().is_local(uri) and self._archive_around(uri) is None

    def remote(self, uri: str, head: bool) -> Link:
        options = self.options_for(uri)
        if uri in self._near:
            file: SourceFile | None = self._near[uri]
        elif archive := self._archive_around(uri):
            file = _members(archive, options).get(uri)
        elif hub.is_hub(uri):
            found = hub.file_at(uri, options, self._commits)
            file = found and SourceFile(uri, "", "", found.size_bytes, found.blob_id, address=found.address)
        else:
            return super().remote(uri, head)
        if file is None:
            return Link(uri, error="no such file")
        read = partial(file.read, options=options)
        return Link(uri, file.size_bytes, f"{file.size_bytes}/{file.stamp}", head=read(0, head * HEAD_BYTES), read=read)

    def _archive_around(self, uri: str) -> SourceFile | None:
        if uri.startswith(self._roots):
            return self._archives[next(root for root in self._roots if uri.startswith(root))[:-1]]
        # A web server may have addresses of its own that look like a path into an archive.
        if is_http(uri) or (outer := archive_in(uri)) is None:
            return None
        if outer not in self._archives:
            found = StoredFiles(self.options_for(uri), Versions(self._commits)).below(outer)
            self._archives[outer] = first if (first := next(found, None)) and first.uri == outer else None
        return self._archives[outer]


def one_of_each_place(files: Iterable[SourceFile]) -> list[SourceFile]:
    """As few of the files as `SourceLinks` needs for `near`: one of each archive and of each repository."""
    places = {file.stored.uri if file.member else hub.parse(file.uri).root: file for file in with_versions(files)}
    return list(places.values())


def with_versions(files: Iterable[SourceFile]) -> list[SourceFile]:
    """Those in an archive or a repository. `SourceLinks` has no use for others."""
    return [file for file in files if file.member or hub.is_hub(file.address)]


def _members(archive: SourceFile, options: Options) -> dict[str, SourceFile]:
    key = archive.uri, archive.address, archive.size_bytes, archive.stamp, archive.ctime_ns
    with _lock:
        if key not in _last_opened:
            members = contents_of([archive], options, archive.uri, lambda uri: "/__MACOSX/" in uri).files
            if len(_last_opened) == _KEPT_ARCHIVES:
                del _last_opened[next(iter(_last_opened))]
            _last_opened[key] = members
        return _last_opened[key]
