"""What a build changed. The manifest keeps it, and the summary and the report show it."""

from pydantic import NonNegativeInt

from etl.storage.records import Record


class IdChanges(Record):
    """What became of one vocabulary that the build kept."""

    feature: str
    vocabulary: str
    # Values that got an id, whether a new one or a retired one.
    added: NonNegativeInt = 0
    # Values that had left the data and gave up their ids. The vocabulary's file lists them.
    retired: NonNegativeInt = 0


class FitChanges(Record):
    ids: tuple[IdChanges, ...] = ()
    # By feature that had a fitted state: why it was fitted again.
    refitted: dict[str, str] = {}  # noqa: RUF012


class Changes(FitChanges):
    # The version that the build began from, if any.
    previous: int | None = None
    # Records that came with new files, and those that left. Of any other file, only the net gain or loss counts.
    rows_in: NonNegativeInt = 0
    rows_out: NonNegativeInt = 0
    # By reason: how many stored segments were built again or dropped.
    rebuilt: dict[str, int] = {}  # noqa: RUF012
    # By the place of each segment that compaction made, from 0: how many stored segments it was made of.
    merged: dict[int, int] = {}  # noqa: RUF012

    def with_fit(self, later: FitChanges) -> "Changes":
        ids: dict[tuple[str, str], IdChanges] = {}
        for new in (*self.ids, *later.ids):
            old = ids.get(key := (new.feature, new.vocabulary))
            ids[key] = new.model_copy(
                update={"added": old.added + new.added, "retired": old.retired + new.retired} if old else {}
            )
        return self.model_copy(update={"ids": tuple(ids.values()), "refitted": later.refitted | self.refitted})
