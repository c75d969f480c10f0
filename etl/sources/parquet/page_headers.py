"""The fields of a Parquet page's header, and the numbers that name kinds of pages and encodings."""

from etl.sources.parquet.thrift_kernels import field_keys

# No struct has the first key, so a header is one row.
KEYS = field_keys((63,), (1,), (2,), (3,), (4,), (5, 1), (5, 2), (5, 3), (7, 1), (7, 2), (8, 1), (8, 4), (8, 5), (8, 7))
TYPE, SIZE, STORED_SIZE, CHECKSUM, ROWS, ENCODING, LEVEL_ENCODING, ENTRIES, ENTRY_ENCODING = range(1, 10)
SECOND_ROWS, SECOND_ENCODING, LEVELS_SIZE, IS_COMPRESSED = range(10, 14)

DATA_PAGE, DICTIONARY_PAGE, SECOND_DATA_PAGE = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RUNS, RUN_DICTIONARY = 0, 2, 3, 8
