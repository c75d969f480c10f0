"""The quality rules in plain Python, on one string at a time. Each gives what its kernels count."""

import re
from collections import Counter
from functools import cache

from etl.curation.quality import characters as ch
from etl.curation.quality import stop_words
from etl.curation.quality.c4 import POLICIES
from etl.curation.quality.splitter import ABBREVIATIONS, CONTRACTIONS, UNITS


@cache
def has(text, bits):
    return any(ch.kind_of(character) & bits for character in text)


def shapes(text):
    """The text with `a` for a small letter, `A` for a capital, `'` for a quote, `0` for a digit and `©` for an icon."""
    marks = {ch.LOWER: "a", ch.UPPER: "A", ch.QUOTE: "'", ch.DIGIT: "0", ch.ICON: "©"}
    return "".join(next((mark for bit, mark in marks.items() if has(own, bit)), own) for own in text)


@cache
def tokens(text):
    found = []
    for piece in text.split():
        while piece:
            spaced = [not has(character, ch.UNSPACED) for character in piece]
            size = [*spaced, not spaced[0]].index(not spaced[0])
            size = size if spaced[0] else min(size, 2 if has(piece[0], ch.WIDE) else 4)
            found += _cut(piece[:size]) if spaced[0] else [piece[:size]]
            piece = piece[size:]
    return found


def _cut(piece):
    before, after = [], []
    while len(piece) > 1 and (size := _prefix(piece)):
        before, piece = [*before, piece[:size]], piece[size:]
    while len(piece) > 1 and (size := _suffix(piece)):
        after, piece = [piece[-size:], *after], piece[:-size]
    return [*before, *_inner(piece), *after]


def _prefix(piece):
    if piece.startswith(".."):
        return len(piece) - len(piece.lstrip("."))
    return int(has(piece[0], ch.DETACHED | ch.ICON | ch.CURRENCY) or bool(re.match(r"[%=]|\+[^0-9]", piece)))


def _suffix(piece):
    shape = shapes(piece)
    if has(piece[-1], ch.DETACHED | ch.ICON):
        return 1
    if piece.endswith(".."):
        return len(piece) - len(piece.rstrip("."))
    if piece.endswith("."):
        initial = re.search(r"((^|\.)a|(^|[^aA])A)\.$", shape) and not has(piece[-2], ch.CASELESS)
        return int(not initial and piece[:-1] not in ABBREVIATIONS.split())
    if shape[-2] == "0" and (piece[-1] in "+%" or has(piece[-1], ch.CURRENCY)):
        return 1
    ending = re.search(rf"['\u2019][sS]$|(?<=[0-9])({UNITS.replace(' ', '|')})$", piece)
    return len(ending[0]) if ending else 0


def _inner(piece):
    shape, cuts = shapes(piece), {0, len(piece)}
    if re.match(r"[^:/]*(://|[^.:/]\.a{2,}([:/]|$))", shape):
        return [piece]
    if ending := re.search(rf"(?<=.)({CONTRACTIONS.replace(' ', '|')})$", piece.replace("\u2019", "'")):
        cuts.add(ending.start())
    infixes = r"(?<=.)(\.{2,}|©)|(?<=[a'])\.(?=[A'])|(?<=0)(-+|[+*^])(?=0)|(?<=[aA]),(?=[aA])"
    for found in re.finditer(rf"{infixes}|(?<=[aA0])(([-\u2013—~])\4*|[:/=<>])(?=[aA])", shape):
        cuts |= {*found.span()}
    return [piece[start:stop] for start, stop in zip(sorted(cuts), sorted(cuts)[1:], strict=False)]


def gopher(text):
    """Stop words are looked for in all the text, as they are when more are required than there are."""
    found, lines = tokens(text), [line.strip() for line in text.splitlines()]
    words = [token for token in found if has(token, ch.CONTENT)]
    return [
        len(found),
        len(words),
        sum(map(len, words)),
        sum(has(token, ch.LETTER) for token in found),
        sum(has(token, ch.CASELESS) for token in found),
        len(set(found) & set(stop_words.ENGLISH)),
        sum(has(token, ch.NOT_ASCII) or token in stop_words.OTHER for token in found),
        text.count("#"),
        text.count("...") + text.count("…"),
        len(lines),
        sum(line.startswith(("•", "-")) for line in lines),
        sum(line.endswith(("...", "…")) for line in lines),
    ]


def repeats(parts):
    """How many parts there are, how many repeat an earlier one, and the characters in those."""
    counts = Counter(parts)
    return [len(parts), len(parts) - len(counts), sum(len(part) * (count - 1) for part, count in counts.items())]


def gopher_repetition(text):
    counts = [len(text), *repeats(re.split(r"\n\n+", text.strip())), *repeats(re.split(r"\n+", text))]
    found = tokens(text)
    for n in range(2, 11):
        ngrams = [" ".join(found[at : at + n]) for at in range(len(found) - n + 1)]
        if n <= 4:
            counts.append(sum(len(ngram) * times for ngram, times in Counter(ngrams).most_common(1)))
            continue
        seen, covered, free = set(), 0, 0
        for at, ngram in enumerate(ngrams):
            if at >= free and ngram in seen:
                covered, free = covered + len(ngram) - (n - 1), at + n
            elif at >= free:
                seen.add(ngram)
        counts.append(covered)
    return counts


def ends_sentence(line):
    quoted = len(line) > 1 and has(line[-1], ch.DETACHED) and not line[-2].isascii() and has(line[-2], ch.TERMINAL)
    return quoted or has(line[-1:], ch.TERMINAL | ch.UNPUNCTUATED)


def fineweb(text):
    lines = [line for line in text.split("\n") if line.strip()]
    short = sum(sum(3 if has(character, ch.WIDE) else 1 for character in line) <= 30 for line in lines)
    ended = sum(map(ends_sentence, lines))
    return [len(text), len(tokens(text)), text.count("\n"), len(lines), ended, short, repeats(lines)[2]]


def c4(text, options):
    """The text that is left, and how many lines had each fault."""
    kept, counts = [], [0] * 7
    for given in map(str.strip, text.splitlines()):
        words = "".join(" " if has(character, ch.UNSPACED) else character for character in given).split()
        unspaced = sum(has(character, ch.UNSPACED) for character in given)
        line = re.sub(r"\[([0-9]*|edit|citation needed)\]", "", given) if options.citations else given
        finished = line.endswith(("'", '"')) or (ends_sentence(line) and not line.endswith("..."))
        faults = [
            any(len(word) > options.max_word_length for word in words),
            options.terminal_punctuation and not finished,
            len(words) + unspaced // 2 < options.min_line_words,
            options.lorem_ipsum and "lorem ipsum" in line.lower(),
            options.javascript and "javascript" in line.lower(),
            options.curly_bracket and "{" in line,
            options.policy and any(phrase in line.lower() for phrase in POLICIES),
        ]
        if not any(faults):
            kept.append(line)
            continue
        counts[fault := faults.index(True)] += 1
        if fault in (3, 5):
            break
    return "\n".join(kept).strip(), counts


def sentences(text):
    count = 0
    for line in text.split("\n"):
        begins, ended = True, False
        for piece in line.split():
            for token in tokens(piece):
                if begins or (ended and has(token, ch.CONTENT | ch.CURRENCY)):
                    count, begins, ended = count + 1, False, False
                ended |= len(token) == 1 and has(token, ch.TERMINAL)
            begins = has(token, ch.UNPUNCTUATED)
    return count
