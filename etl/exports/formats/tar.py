"""A tar file written as a stream. Unlike `tarfile`, it keeps no list of its members, and stamps none with a time."""

import tarfile

from etl.exports.formats.base import Sink


class Tar:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def add(self, name: str, content: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        self._sink.write(b"".join([member.tobuf(encoding="utf-8"), content, bytes(-len(content) % tarfile.BLOCKSIZE)]))

    def end(self) -> None:
        self._sink.write(bytes(2 * tarfile.BLOCKSIZE))
