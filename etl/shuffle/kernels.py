"""Compiled loops that sort, gather and compress staged rows."""

import numpy as np

from etl.compiled import compile_now
from etl.intrinsics import copy_from, load_word, prefetch_address, store_word

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_AHEAD, _LINE_BYTES = 16, 64
_CROWDED = 64


@compile_now
def order_of_spread(words: np.ndarray) -> np.ndarray:
    """A stable argsort in linear time, for words that are spread evenly over their range. Empty for any others."""
    low, shift = words.min(), np.uint64(0)
    span = words.max() - low
    while span >> shift >= np.uint64(len(words) // 2 + 2):
        shift += np.uint64(1)
    ends = np.zeros(np.int64(span >> shift) + 2, np.uint32)
    for word in words:
        ends[((word - low) >> shift) + np.uint64(1)] += 1
    if ends.max() > _CROWDED:
        return np.empty(0, np.int64)
    for i in range(1, len(ends)):
        ends[i] += ends[i - 1]
    order, placed = np.empty(len(words), np.int64), np.empty_like(words)
    for i in range(len(words)):
        bin_ = (words[i] - low) >> shift
        order[ends[bin_]], placed[ends[bin_]] = i, words[i]
        ends[bin_] += 1
    # Only the few words of a bin are still out of order.
    for i in range(1, len(words)):
        word, place, at = placed[i], order[i], i
        while at > 0 and placed[at - 1] > word:
            placed[at], order[at] = placed[at - 1], order[at - 1]
            at -= 1
        placed[at], order[at] = word, place
    return order


@compile_now
def gather(origins: np.ndarray, owners: np.ndarray, indices: np.ndarray, row_bytes: int) -> np.ndarray:
    """Copy the rows `indices`. Row n is at address `origins[batch] + n * row_bytes`, and `owners` gives its batch."""
    data = np.empty(len(indices) * row_bytes, np.uint8)
    for i in range(len(indices)):
        ahead = min(i + _AHEAD, len(indices) - 1)
        address = origins[owners[ahead]] + indices[ahead] * row_bytes
        for step in range(0, min(row_bytes + _LINE_BYTES, 4 * _LINE_BYTES), _LINE_BYTES):
            prefetch_address(address + min(step, row_bytes - 1))
        copy_from(data, i * row_bytes, origins[owners[i]] + indices[i] * row_bytes, row_bytes)
    return data


@compile_now
def gather_spans(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Copy so many bytes from each address, one span after another."""
    data, at = np.empty(sizes.sum(), np.uint8), 0
    for i in range(len(sizes)):
        ahead = min(i + _AHEAD, len(sizes) - 1)
        for step in range(0, min(sizes[ahead] + _LINE_BYTES, 4 * _LINE_BYTES), _LINE_BYTES):
            prefetch_address(addresses[ahead] + min(step, sizes[ahead]))
        copy_from(data, at, addresses[i], sizes[i])
        at += sizes[i]
    return data


@compile_now
def varying_bytes(rows: np.ndarray) -> np.ndarray:
    """For each byte of a row: nonzero unless it is the same in all rows. Rows may be given as wider words."""
    differences, first = np.zeros(rows.shape[1], rows.dtype), rows[0].copy()
    if rows.shape[1] == 1:
        words, varying = rows.reshape(-1), differences[0]
        for i in range(len(words)):
            varying |= words[i] ^ first[0]
        differences[0] = varying
        return differences.view(np.uint8)
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(row)):
            differences[j] |= row[j] ^ first[j]
    return differences.view(np.uint8)


@compile_now
def varying_ranges(varying: np.ndarray) -> np.ndarray:
    """The start and length of each range of varying bytes in a row. No range is longer than eight bytes."""
    ranges, count = np.zeros((len(varying), 2), np.int64), 0
    for j in range(len(varying)):
        if varying[j]:
            if not count or ranges[count - 1].sum() < j or ranges[count - 1, 1] == 8:
                ranges[count, 0] = j
                count += 1
            ranges[count - 1, 1] += 1
    return ranges[:count]


@compile_now
def squeeze(data: np.ndarray, row_bytes: int, ranges: np.ndarray) -> np.ndarray:
    """Keep the `ranges` of each row, and end with eight zeros. Each word copied overwrites the last one's excess."""
    count, at = len(data) // row_bytes, 0
    kept = np.empty(count * ranges[:, 1].sum() + 8, np.uint8)
    # A word may reach past the end of the last row, so that row is read from a padded copy.
    last = np.zeros(row_bytes + 8, np.uint8)
    copy_from(last, 0, np.int64(data.ctypes.data) + len(data) - row_bytes, row_bytes)
    if len(ranges) == 1:
        start, size = ranges[0, 0], ranges[0, 1]
        for i in range(count - 1):
            store_word(kept, i * size, load_word(data, i * row_bytes + start))
        at = (count - 1) * size
    else:
        for i in range(count - 1):
            for k in range(len(ranges)):
                store_word(kept, at, load_word(data, i * row_bytes + ranges[k, 0]))
                at += ranges[k, 1]
    for k in range(len(ranges)):
        store_word(kept, at, load_word(last, ranges[k, 0]))
        at += ranges[k, 1]
    kept[at:] = 0
    return kept


@compile_now
def restore(kept: np.ndarray, count: int, first: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """The inverse of `squeeze`, given the first row."""
    row_bytes, at = len(first), 0
    data, padded = np.empty(count * row_bytes + 8, np.uint8), np.zeros(row_bytes + 8, np.uint8)
    copy_from(padded, 0, np.int64(first.ctypes.data), row_bytes)
    masks, rests = np.empty(len(ranges), np.uint64), np.empty(len(ranges), np.uint64)
    for k in range(len(ranges)):
        masks[k] = ~np.uint64(0) >> np.uint64(64 - 8 * ranges[k, 1])
        rests[k] = load_word(padded, ranges[k, 0]) & ~masks[k]
    # Small 64-bit integers are common, and one word is the whole row.
    if row_bytes == 8 and len(ranges) == 1 and ranges[0, 0] == 0:
        size, mask, rest = ranges[0, 1], masks[0], rests[0]
        for i in range(count):
            store_word(data, 8 * i, load_word(kept, i * size) & mask | rest)
        return data[: 8 * count]
    for i in range(count):
        copy_from(data, i * row_bytes, np.int64(first.ctypes.data), row_bytes)
        for k in range(len(ranges)):
            store_word(data, i * row_bytes + ranges[k, 0], load_word(kept, at) & masks[k] | rests[k])
            at += ranges[k, 1]
    return data[: count * row_bytes]


@compile_now
def dictionary_encode(values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct unsigned values and each one's place among them. Both are empty if there are more than `most`."""
    bits = 2
    while 1 << bits < 4 * most:
        bits += 1
    table, distinct = np.zeros(1 << bits, np.uint16), np.empty(most + 1, values.dtype)
    codes, count, mask = np.empty(len(values), np.uint16), 0, np.uint64((1 << bits) - 1)
    for i in range(len(values)):
        word = np.uint64(values[i])
        at = (word ^ word >> np.uint64(32)) * _GOLDEN >> np.uint64(64 - bits)
        while table[at] and distinct[table[at]] != values[i]:
            at = (at + np.uint64(1)) & mask
        if not table[at]:
            if count == most:
                return distinct[:0], codes[:0]
            count += 1
            table[at], distinct[count] = count, values[i]
        codes[i] = table[at] - 1
    return distinct[1 : count + 1], codes


@compile_now
def dictionary_decode(distinct: np.ndarray, codes: np.ndarray) -> np.ndarray:
    values, last = np.empty(len(codes), distinct.dtype), np.uint64(len(distinct) - 1)
    for i in range(len(codes)):
        values[i] = distinct[min(np.uint64(codes[i]), last)]
    return values
