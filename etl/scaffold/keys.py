"""Find the columns by which one table's rows name another's."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow.compute as pc

from etl.scaffold import names
from etl.scaffold.profile import Profile

# A table is a lookup, perhaps with a few duplicates, if at least this share of its keys are distinct.
NEARLY_UNIQUE = 0.97
# The share of the rows that must match where the names do not show a key.
_BY_VALUES = 0.8
_FEW_VALUES = 1000


class Key(NamedTuple):
    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    distinct_share: float
    """Of the keys in the table."""
    matched: float | None
    """The share of our rows whose key the table has. None unless the table was read whole."""

    @property
    def is_unique(self) -> bool:
        return self.distinct_share >= NEARLY_UNIQUE


def find_keys(ours: Profile, theirs: Profile, target: str | None) -> tuple[list[Key], str]:
    """The keys that are unique in `theirs` or, if none is, all keys. Also the reason to give if the list is empty."""
    found, why = [], "it has no key in common with the source"
    for our, their, named in _pairs(ours, theirs, target):
        if ours.holds_text(our) != theirs.holds_text(their):
            kinds = ("text", "numbers") if theirs.holds_text(their) else ("numbers", "text")
            why = f"its `{their}` holds {kinds[0]}, and the source's `{our}` {kinds[1]}" if named else why
            continue
        key, share = _measured(ours, theirs, (our,), (their,))
        if names.plain(our) == names.plain(their) == "id":
            # Any two tables that number their rows share ids, so both must have about the same.
            fits = min(share, _measured(theirs, ours, (their,), (our,))[1]) >= 0.95 or (
                share >= _BY_VALUES and ours.holds_text(our)
            )
        else:
            fits = (share > 0 or not (ours.sample.whole and theirs.sample.whole)) if named else share >= _BY_VALUES
        if fits:
            found.append((key, named))
        elif named:
            why = f"its `{their}` has other values than the source's `{our}`"
    keys = [key for key, named in found if named] or [key for key, _ in found]
    keys = [key for key in keys if names.plain(key.ours[0] + key.theirs[0]) != "idid"] or keys
    if unique := [key for key in keys if key.is_unique]:
        best = max(unique, key=lambda key: key.distinct_share).theirs
        return [key for key in unique if key.theirs == best], why
    if len(keys) > 1 and len({key.theirs for key in keys}) == len(keys) and not theirs.time:
        together, share = _measured(ours, theirs, *composite(keys))
        if together.distinct_share == 1 and share > 0 and not any(map(names.is_calendar_name, theirs.columns)):
            return [together], why
    return sorted(keys, key=lambda key: not names.names_actor(key.ours[0])), why


def composite(keys: list[Key]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Our columns and theirs, of all the keys together."""
    return tuple(key.ours[0] for key in keys), tuple(key.theirs[0] for key in keys)


def _pairs(ours: Profile, theirs: Profile, target: str | None) -> Iterator[tuple[str, str, bool]]:
    """Columns that may be one key, and whether their names show it. If not, the table's is its first."""
    first = next(iter(theirs.keys), None)
    for their in theirs.keys:
        is_text, is_lookup = theirs.holds_text(their), their == first and _is_lookup(theirs, their)
        for our in (our for our in ours.keys if our != target):
            if _named_alike(our, ours.name, their, theirs.name):
                yield our, their, True
            elif their == first and names.plain(our) == names.plain(their):
                yield from [(our, their, False)] if is_text or is_lookup else []
            # Such as `dest` and `faa`. Flags such as `Y` and `N` would be found in any list of codes.
            elif is_lookup and is_text and ours.holds_text(our) and _longest(ours, our) > 1:
                yield our, their, False


def _named_alike(our: str, our_table: str, their: str, their_table: str) -> bool:
    our_name, their_name, ending = names.plain(our), names.plain(their), names.words(their)
    if our_name == their_name:
        return names.is_id_name(their)
    if their_name == "id":
        rows = names.singulars(their_table)
        return our_name in rows or our_name.endswith(tuple(f"{row}id" for row in rows))
    if our_name == "id":
        return their_name in {f"{row}id" for row in names.singulars(our_table)}
    # As `home_team_id` and `team_id`.
    return names.is_id_name(their) and len(ending) > 1 and names.words(our)[-len(ending) :] == ending


def _longest(table: Profile, column: str) -> int:
    return pc.max(pc.utf8_length(table.keys[column][:_FEW_VALUES])).as_py() or 0


def _is_lookup(table: Profile, column: str) -> bool:
    first = table.keys[column][:_FEW_VALUES].drop_null()
    return len(pc.unique(first)) >= NEARLY_UNIQUE * len(first) > 0


def _measured(ours: Profile, theirs: Profile, our: tuple[str, ...], their: tuple[str, ...]) -> tuple[Key, float]:
    """The key, and the share of our rows with a key that have a match among the rows that were read."""
    values = ours.key(our)
    hits = pc.is_in(values, theirs.key(their).drop_null()).true_count
    matched = hits / len(values) if theirs.sample.whole else None
    return Key(our, their, theirs.distinct_share(their), matched), hits / max(1, len(values) - values.null_count)
