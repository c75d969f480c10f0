"""The compiled loop that cuts the lines of an edge list into fields."""

import numpy as np

from etl.compiled import kernel

# In place of a line's number of fields.
COMMENT, UNPAIRED = -1, -2
# In place of a delimiter: any run of blanks.
BLANKS = 0

_TAB, _RETURN, _SPACE, _QUOTE, _BRACE = b'\t\r "{'


@kernel
def split_lines(
    data: np.ndarray, stops: np.ndarray, delimiter: int, spaces_too: bool, comments: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For lines that end at `stops`: the bytes and offsets of each wanted column, and each line's number of fields.

    Fields lose their quotes and the blanks around them, and empty ones at the end of a line do not count. A third
    field that opens a brace takes the rest of the line. `comments` is true at the bytes that start a comment.
    """
    heaps = np.empty((len(wanted), len(data)), np.uint8)
    offsets = np.zeros((len(wanted), len(stops) + 1), np.int32)
    widths = np.zeros(len(stops), np.int32)
    for line in range(len(stops)):
        at, stop = stops[line - 1] + 1 if line else 0, stops[line]
        for role in range(len(wanted)):
            offsets[role, line + 1] = offsets[role, line]
        mark = delimiter
        if spaces_too:
            mark = BLANKS
            for k in range(at, stop):
                if data[k] == _TAB:
                    mark = _TAB
                    break
        column = 0
        while at < stop:
            byte = data[at]
            if byte != mark and (byte == _SPACE or byte == _TAB or byte == _RETURN):  # noqa: SIM109
                at += 1
                continue
            if comments[byte] and (column == 0 or (column >= 2 and mark == BLANKS)):
                widths[line] = widths[line] if column else COMMENT
                break

            first, last, quoted = at, at, False
            if byte == _QUOTE:
                last = at + 1
                while last < stop and (data[last] != _QUOTE or (last + 1 < stop and data[last + 1] == _QUOTE)):
                    last += 2 if data[last] == _QUOTE else 1
                if last == stop:
                    widths[line] = UNPAIRED
                    break
                after = last + 1
                while after < stop and data[after] != mark and data[after] in (_SPACE, _TAB, _RETURN):
                    after += 1
                quoted = after == stop or (after > last + 1 if mark == BLANKS else data[after] == mark)
                if quoted:
                    first, at = at + 1, after
            if not quoted:
                if column == 2 and byte == _BRACE:
                    at = stop
                elif mark == BLANKS:
                    while at < stop and (data[at] > _SPACE or data[at] not in (_SPACE, _TAB, _RETURN)):
                        at += 1
                else:
                    while at < stop and data[at] != mark:
                        at += 1
                last = at
                while last > first and data[last - 1] <= _SPACE and data[last - 1] in (_SPACE, _TAB, _RETURN):
                    last -= 1
                # Most likely the end of a quoted name that began on an earlier line.
                if last > first and data[last - 1] == _QUOTE:
                    quotes = 0
                    for k in range(first, last):
                        quotes += data[k] == _QUOTE
                    if quotes % 2:
                        widths[line] = UNPAIRED
                        break

            if last > first:
                widths[line] = column + 1
            for role in range(len(wanted)):
                if wanted[role] == column:
                    end = offsets[role, line]
                    while first < last:
                        heaps[role, end] = data[first]
                        end += 1
                        first += 2 if quoted and data[first] == _QUOTE else 1
                    offsets[role, line + 1] = end
            column += 1
            at += mark != BLANKS
    return heaps, offsets, widths
