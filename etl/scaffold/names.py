"""What the name of a column says about its part in a join."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_ID = {"id", "uuid", "guid", "key", "sku", "upc", "ean", "isbn", "asin", "nbr", "no", "fk", "pk"}
_TIME = {"at", "time", "timestamp", "ts", "date", "datetime", "dt"}
_CALENDAR = {"year", "quarter", "month", "week", "weekday", "day", "hour", "minute", "period", "season"}
_ACTORS = {"user", "customer", "household", "account", "client", "member", "patient", "visitor", "player", "device"}
_ITEMS = {"item", "product", "article", "movie", "track", "video", "page"}
_PERSONAL = {"birth", "birthday", "birthdate", "born", "dob", "signup", "registered", "registration", "joined"}
_STARTS = {"from", "since", "effective", "start", "begin", "asof"}
_ENDS = {"to", "until", "end", "expires", "expiry", "expiration"}


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def plain(name: str) -> str:
    """The same for `user_id`, `UserID` and `User Id`."""
    return "".join(words(name))


def singulars(name: str) -> set[str]:
    """What one row of the table `name` may be called."""
    found = [word for word in words(name) if word not in ("dim", "fact", "dataset", "data", "table")]
    forms = {"".join(found), *found[-1:]}
    return {re.sub(end, new, form) for form in forms for end, new in (("s$", ""), ("es$", ""), ("ies$", "y"))}


def is_id_name(name: str) -> bool:
    found = words(name)
    return not _ID.isdisjoint(found[-1:]) or "id" in found or plain(name).removesuffix("id") in _ACTORS | _ITEMS


def is_time_name(name: str) -> bool:
    return not _TIME.isdisjoint(words(name)[-1:])


def is_date_name(name: str) -> bool:
    return is_time_name(name) and words(name)[-1] != "time"


def is_bare_time_name(name: str) -> bool:
    return set(words(name)) <= _TIME | {"event", "utc", "created"}


def is_calendar_name(name: str) -> bool:
    """Whether a column may place its row in time, as `week` or `order_day` does."""
    return is_time_name(name) or not _CALENDAR.isdisjoint(words(name))


def names_actor(name: str) -> bool:
    return any(word.removesuffix("id") in _ACTORS for word in words(name))


def names_item(name: str) -> bool:
    return any(word.removesuffix("id") in _ITEMS for word in words(name))


def names_personal_date(name: str) -> bool:
    """Whether it is a date of someone in the row, and not the row's own."""
    return not _PERSONAL.isdisjoint(words(name))


def names_start(name: str) -> bool:
    return not _STARTS.isdisjoint(words(name)) or plain(name).startswith("asof")


def names_end(name: str) -> bool:
    return not _ENDS.isdisjoint(words(name))


def names_current_row(name: str) -> bool:
    """Whether it marks the newest version of a row, which tells that no change will follow."""
    return not {"current", "latest"}.isdisjoint(words(name))
