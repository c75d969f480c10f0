"""Sample a query or a frame for `etl init`."""

import re
from collections.abc import Mapping
from typing import Any

from etl.errors import InputError
from etl.scaffold.sample import Sample, sample_of_snapshot
from etl.sources.copied.format import Copied, CopyFormat, CopySource, Frame, Sql, copied_file
from etl.sources.frames.batches import library_of
from etl.sources.frames.copy import copy_frame
from etl.sources.sql.databases import Databases
from etl.sources.sql.ranges import Ranges
from etl.spec.given import Given
from etl.spec.problems import Problems
from etl.spec.split import TRAIN
from etl.spec.variables import Variables
from etl.storage.filesystems import absolute
from etl.storage.store import Store

_PARTITIONS = 8
_PASSWORD = re.compile(r"://[^:/@]*:(?!\$\{\w+\}@).+@|password\s*=\s*(?!'?\$\{\w+\})\S")


def sample_of_query(connection: str, sql: str) -> Sample:
    """Both are as the spec will have them, and may name variables."""
    variables = Variables(problems := Problems("init", {}), {})
    if _PASSWORD.search(connection):
        raise InputError("A spec is no place for a password. Put the address in a variable, and give '${NAME}'.")
    given = Given(**variables.expanded({"sql": sql, "connection": connection}, ("source",)), variables=variables.values)
    problems.check()
    with given.query_errors(problems, ()), Databases(absolute(".")) as databases:
        copied = Ranges(databases.query(given.connection, given.sql), None, (), lambda rows: False).head()
    return _sample(Sql(sql=sql, connection=connection, cursor=None), {TRAIN: copied})


def sample_of_frames(frames: Mapping[str, Any]) -> Sample:
    if TRAIN not in frames:
        raise InputError(f"One split must be named `{TRAIN}`: the statistics come from it.")
    frame = frames[TRAIN]
    if library_of(frame) == "dask":
        frame = frame.partitions[:: -(-frame.npartitions // _PARTITIONS)]
    copied = copy_frame(frame, "", None)
    # Only the training rows are read, but further splits mean that the spec needs no `split`.
    return _sample(Frame(), dict.fromkeys(frames, copied))


def _sample(kind: CopyFormat, splits: Mapping[str, Copied]) -> Sample:
    files, folder = [], absolute(".")
    for split, copied in splits.items():
        # As one part, since the sample is all that there is to read.
        rows = copied.rows.model_copy(update={"rows": sum(map(len, copied.sample or ())), "size_bytes": 1})
        files.append(copied_file(copied._replace(rows=rows), "", folder, "source", split, Store(folder)))
    sample = sample_of_snapshot([], CopySource(kind, files, {}).snapshot())
    sample.paths, sample.whole = {}, False
    return sample
