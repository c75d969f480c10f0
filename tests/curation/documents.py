"""Prose, and ways to spoil it, so that each quality rule has documents on both sides of its threshold."""

import random
import re
from pydoc_data.topics import topics

SENTENCES = sorted(
    set(re.findall(r"(?<=\. )[A-Z][a-z]+(?: [a-z]+,?){8,22}\.", " ".join(" ".join(topics.values()).split())))
)


def prose(seed, lines=6):
    """English from Python's own reference, two sentences a line."""
    chosen = random.Random(seed).sample(SENTENCES, 2 * lines)
    return "\n".join(map(" ".join, zip(chosen[::2], chosen[1::2], strict=True)))


def _words(change):
    return lambda text, share, chance: re.sub(r"\S+", lambda w: change(w[0]) if chance.random() < share else w[0], text)


def _lines(change):
    def spoiled(text, share, chance):
        return "\n".join(change(line) if chance.random() < share else line for line in text.split("\n"))

    return spoiled


def _scattered(n):
    """One run of n words, again and again between other words."""

    def spoiled(text, share, chance):
        words, run = text.split(" "), text.split()[:n]
        return " ".join(own for word in words for own in [word, *run * (chance.random() < share / n / 2)])

    return spoiled


def _copied(n):
    """Many runs of n words, each once more."""

    def spoiled(text, share, chance):
        words = re.findall(r"[^\W\d_]+", text)
        starts = [at for at in range(0, len(words) - n, n) if chance.random() < 0.1 + share / 5]
        copies = [f"{' '.join(words[at : at + n])} x{at}" for at in starts]
        return " ".join(words + copies)

    return spoiled


def _repeated(separator, short):
    def spoiled(text, share, chance):
        lines = text.split("\n")
        again = "Top." if short else max(lines, key=len)
        return separator.join(lines + [again] * round(share * (len(lines) if short else 2)))

    return spoiled


# Each takes a text, a share from 0 to 1, and a source of chance.
SPOILERS = [
    lambda text, share, chance: " ".join(text.split(" ")[: int(100 * share)]),
    _words(lambda word: word[:1]),
    _words(lambda word: word * 4),
    _words(lambda word: f"#{word}" if len(word) < 4 else word),
    _words(lambda word: f"{word}..." if len(word) < 4 else word),
    _words(lambda word: str(len(word) * 1234) if len(word) > 5 else word),
    _words(lambda word: f"{word}[{len(word)}]" if len(word) > 7 else word),
    _words(lambda word: f"{word}\n"),
    _words(lambda word: f"{word}\n\n\n" if len(word) > 6 else word),
    lambda text, share, chance: re.sub(r"\b(the|be|to|of|and|that|have)\b", "its", text),
    lambda text, share, chance: re.sub(r"(?m)^(?=.)", chance.choice(["- ", " • "]), text, count=int(30 * share)),
    lambda text, share, chance: text.replace("\n", "\n" * int(200 * share)),
    _lines(lambda line: line + " …"),
    _lines(lambda line: line.rstrip(".!?") + " more"),
    _lines(lambda line: line + "\nGo on." * 3),
    _lines(lambda line: line[:20] + "x" * 1000 + line[20:]),
    *(
        _lines(lambda line, extra=extra: f"{extra} {line}" if len(line) % 3 == 0 else line)
        for extra in ("Lorem Ipsum", "{", "JavaScript", "Privacy Policy", "[edit]", "[citation needed]")
    ),
    *(_repeated(separator, short) for separator in ("\n", "\n\n") for short in (True, False)),
    *map(_scattered, (2, 3, 4)),
    *map(_copied, range(5, 11)),
]


def spoiled(texts, each):
    """So many texts from each spoiler."""
    chance = random.Random(0)
    return [spoil(chance.choice(texts), (n + 0.5) / each, chance) for spoil in SPOILERS for n in range(each)]
