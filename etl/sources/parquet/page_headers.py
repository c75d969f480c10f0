"""The header of a Parquet page: its fields, the numbers that name kinds of pages and encodings, and how to read one."""

from etl.sources.parquet.thrift_kernels import ABSENT, MOST_FIELDS, field_keys

# No struct has the first key, so a header is one row.
KEYS = field_keys((63,), (1,), (2,), (3,), (4,), (5, 1), (5, 2), (5, 3), (7, 1), (7, 2), (8, 1), (8, 4), (8, 5), (8, 7))
TYPE, SIZE, STORED_SIZE, CHECKSUM, ROWS, ENCODING, LEVEL_ENCODING, ENTRIES, ENTRY_ENCODING = range(1, 10)
SECOND_ROWS, SECOND_ENCODING, LEVELS_SIZE, IS_COMPRESSED = range(10, 14)

DATA_PAGE, DICTIONARY_PAGE, SECOND_DATA_PAGE = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RUNS, RUN_DICTIONARY = 0, 2, 3, 8

_KEYS = KEYS.tolist()
# The kinds of Thrift's fields that a header has.
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


def read_header(data: bytes, at: int) -> tuple[list[int], int]:
    """The fields for `KEYS`, and where the header ends. Raises IndexError or ValueError for what is no header.

    A large row group has so few pages that `read_fields` would take longer to compile than it saves in many builds.
    """
    found, outer, key, last = {}, list[tuple[int, int]](), 0, 0
    while (byte := data[at]) or outer:
        kind, last, at = byte & 15, last + (byte >> 4), at + 1
        if not byte:
            key, last = outer.pop()
        elif byte < 16 or last >= MOST_FIELDS or len(outer) > 2:
            raise ValueError
        elif kind == _STRUCT:
            outer.append((key, last))
            key, last = key * MOST_FIELDS + last, 0
        elif kind in (_TRUE, _FALSE):
            found[key * MOST_FIELDS + last] = int(kind == _TRUE)
        elif kind in _INTEGERS:
            value, at = read_number(data, at)
            found[key * MOST_FIELDS + last] = value >> 1 ^ -(value & 1)
        elif kind == _BINARY:
            at = sum(read_number(data, at))
        else:
            raise ValueError
    return [found.get(key, ABSENT) for key in _KEYS], at + 1


def read_number(data: bytes, at: int) -> tuple[int, int]:
    """A number of seven bits a byte, and the place after it."""
    value = 0
    for place, byte in enumerate(data[at : at + 8]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError
