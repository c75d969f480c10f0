"""A covering array: few cases, in which every two values of two factors come together at least once."""

import random
from itertools import combinations, product


def pairs_of(case):
    """A pair is a frozenset of two (factor, value) items."""
    return set(map(frozenset, combinations(case.items(), 2)))


def all_pairs(factors):
    return [
        frozenset({(first, one), (second, other)})
        for first, second in combinations(factors, 2)
        for one, other in product(factors[first], factors[second])
    ]


def covering(factors, refused, seed):
    """Cases without a `refused` pair. Each starts from a pair that none has yet, and then gains as many as it can."""
    chance, cases = random.Random(seed), []
    items = [(factor, value) for factor, values in factors.items() for value in values]
    lacking = {item: {other for other in items if other[0] != item[0]} for item in items}
    barred = {item: {other for pair in refused if item in pair for other in pair - {item}} for item in items}
    # Factors that can end in a refusal go first, so that a dead end is found early.
    order = sorted(factors, key=lambda name: (not any(barred[name, own] for own in factors[name]), -len(factors[name])))

    def completed(chosen, left):
        if not left:
            return chosen
        options = [(left[0], value) for value in factors[left[0]] if barred[left[0], value].isdisjoint(chosen)]
        chance.shuffle(options)
        # Where nothing is gained, the first value is taken, which costs least to run.
        options.sort(key=lambda item: (-len(lacking[item] & chosen), item[1] != factors[item[0]][0]))
        return next(filter(None, (completed(chosen | {item}, left[1:]) for item in options)), None)

    starts = [sorted(pair) for pair in all_pairs(factors) if pair not in refused]
    chance.shuffle(starts)
    starts.sort(key=lambda pair: -len(factors[pair[0][0]]) * len(factors[pair[1][0]]))
    for one, other in starts:
        if other in lacking[one] and (
            chosen := completed({one, other}, [name for name in order if name not in (one[0], other[0])])
        ):
            cases.append({name: dict(chosen)[name] for name in factors})
            for item in chosen:
                lacking[item] -= chosen
    return cases
