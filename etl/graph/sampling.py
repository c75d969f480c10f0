"""Compiled loops that index a graph and walk it. The loops share a file, since numba's cache watches
only a function's own file.

After the step from t to v, node2vec picks a neighbour x of v in proportion to the arc's weight times a bias: `back`
(1/p) if x is t, 1 if t has an arc to x, and `far` (1/q) otherwise. `walk` proposes x by weight alone and accepts it in
proportion to its bias. A proposal that is accepted has exactly the wanted distribution however many failed before it,
so after too many the step may be drawn directly instead.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from etl.compiled import compile_inline, compile_now
from etl.intrinsics import intrinsic, prefetch
from etl.vocabulary.kernels import mix

# An unsigned index spares numba its check for negative ones.
_index = np.uint64
# Ids are widened as they are loaded, so that each function is compiled for one type.
_int64: Any = np.int64

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Walks that advance together, so that their cache misses overlap.
_LANES = 128
_LANE = np.dtype(
    [("state", np.uint64), ("extra", np.float64)]
    + [(name, np.int64) for name in ("node", "start", "degree", "before", "before_start", "before_degree")]
    + [(name, np.int64) for name in ("place", "patience", "proposal", "probe")],
    align=True,
)
# Proposals that may fail on top of those that would cost as much as a direct draw.
_PATIENCE = 4


@intrinsic
def _random_below(_: Any, word: Any, count: Any) -> Any:
    """A random word scaled to a whole number below `count`: the high half of their product."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.uint64, types.int64), emit


@compile_now
def _uniform(state: np.uint64) -> float:
    return _int64(mix(state) >> np.uint64(11)) * 2.0**-53


@compile_now
def _signature(node: int, degree: int) -> tuple[int, int]:
    """In the filter of a node of this degree: the word that stands for `node`, and three bits of it."""
    word = np.uint64(node + 1) * _GOLDEN
    word = (word ^ (word >> np.uint64(32))) * _GOLDEN
    bits = _int64(word >> np.uint64(20))
    return _random_below(word, degree), 1 << (bits & 15) | 1 << (bits >> 4 & 15) | 1 << (bits >> 8 & 15)


@compile_now
def signatures(offsets: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """A Bloom filter for each node, of two bytes an arc, that rules out about 98% of the other nodes."""
    words = np.zeros(len(neighbours), np.uint16)
    for node in range(len(offsets) - 1):
        start, stop = offsets[node], offsets[node + 1]
        for arc in range(start, stop):
            place, bits = _signature(_int64(neighbours[arc]), stop - start)
            words[start + place] |= bits
    return words


@compile_now
def alias_tables(
    offsets: np.ndarray, neighbours: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shares, thresholds and aliases, by Vose's method: one table a node."""
    shares, thresholds, aliases = np.empty(len(weights)), np.empty(len(weights)), neighbours.copy()
    # A node's light arcs are stacked from the start of its span, and its heavy ones from the end.
    stacks = np.empty(len(weights), np.int64)
    for node in range(len(offsets) - 1):
        start, stop = offsets[node], offsets[node + 1]
        largest = total = 0.0
        for arc in range(start, stop):
            largest = max(largest, weights[arc])
        for arc in range(start, stop):
            total += weights[arc] / largest
        light, heavy = start, stop
        for arc in range(start, stop):
            shares[arc] = weights[arc] / largest / total
            thresholds[arc] = shares[arc] * (stop - start)
            if thresholds[arc] < 1:
                stacks[light] = arc
                light += 1
            else:
                heavy -= 1
                stacks[heavy] = arc
        while light > start and heavy < stop:
            taker, giver = stacks[light - 1], stacks[heavy]
            aliases[taker] = neighbours[giver]
            thresholds[giver] = (thresholds[giver] + thresholds[taker]) - 1
            if thresholds[giver] < 1:
                stacks[light - 1] = giver
                heavy += 1
            else:
                light -= 1
    return shares, thresholds, aliases


@compile_inline
def _find(neighbours: np.ndarray, start: int, degree: int, node: int) -> int:
    """The arc to `node` among these, of which there is at least one, or -1."""
    while degree > 1:
        half = degree >> 1
        start += half * (neighbours[_index(start + half)] <= node)
        degree -= half
    return start if neighbours[_index(start)] == node else -1


@compile_inline
def _share(shares: np.ndarray, arc: int, degree: int) -> float:
    if arc < 0:
        return 0.0
    return shares[_index(arc)] if len(shares) else 1 / degree


@compile_now
def _is_near(neighbours: np.ndarray, filters: np.ndarray, start: int, degree: int, node: int) -> bool:
    place, bits = _signature(node, degree)
    return filters[_index(start + place)] & bits == bits and _find(neighbours, start, degree, node) >= 0


@compile_now
def _draw_directly(graph: Any, lane: Any, back: float, far: float) -> int:
    """One exact step, at a cost that follows the smaller of the two nodes' degrees wherever that is exact."""
    _, neighbours, filters, shares, thresholds, aliases = graph
    before, start, degree = lane.before, lane.start, lane.degree
    lane.state += _GOLDEN
    draw = _uniform(lane.state)

    if 2 * lane.before_degree < degree:
        known = range(lane.before_start, lane.before_start + lane.before_degree)
        returning, near = _share(shares, _find(neighbours, start, degree, before), degree), 0.0
        for arc in known:
            if neighbours[arc] != before:
                near += _share(shares, _find(neighbours, start, degree, _int64(neighbours[arc])), degree)
        rest = 1 - returning - near
        # A small remainder would be mostly rounding error, and slow to hit.
        if rest * degree > 1 and rest > 2.0**-16:
            left = draw * (returning * back + near + rest * far) - returning * back
            if left < 0:
                return before
            for arc in known:
                if neighbours[arc] != before:
                    left -= _share(shares, _find(neighbours, start, degree, _int64(neighbours[arc])), degree)
                    if left < 0:
                        return _int64(neighbours[arc])
            while True:
                lane.state += _GOLDEN
                arc = start + _random_below(mix(lane.state), degree)
                lane.state += _GOLDEN
                yields = len(thresholds) > 0 and _uniform(lane.state) >= thresholds[arc]
                node = _int64(aliases[arc] if yields else neighbours[arc])
                if node != before and not _is_near(neighbours, filters, lane.before_start, lane.before_degree, node):
                    return node

    # The first pass adds the masses up. The second finds where the draw falls among them.
    goal = np.inf
    for _ in range(2):
        total = 0.0
        for arc in range(start, start + degree):
            node = _int64(neighbours[arc])
            near_by = _is_near(neighbours, filters, lane.before_start, lane.before_degree, node)
            total += _share(shares, arc, degree) * (back if node == before else 1.0 if near_by else far)
            if total > goal:
                return node
        goal = draw * total
    return node


@compile_now
def walk(
    graph: Any, directed: bool, back: float, far: float, seed: np.uint64, per_node: int, first: int, out: np.ndarray
) -> None:
    """Fill `out` with the walks numbered from `first`. Walk n is number `n % per_node` from node `n // per_node`.

    Each walk has a random stream keyed by the seed, that node and that number, so none depends on the others.
    `graph` is a plain tuple of an Adjacency's arrays.
    """
    offsets, neighbours, filters, shares, thresholds, aliases = graph
    count, length = out.shape
    weighted, biased = len(thresholds) > 0, back != 1 or far != 1
    # Only one arc leads back. Its bias above the others' gets an area of its own, and does not make them fail.
    ceiling = max(1.0, far)
    excess = max(0.0, back - ceiling)
    lanes, active = np.zeros(_LANES, _LANE), np.empty(_LANES, np.uint64)

    for row in range(0, count, _LANES):
        live = 0
        for i in range(min(_LANES, count - row)):
            lane = lanes[i]
            node, number = divmod(first + row + i, per_node)
            lane.state = mix(mix(mix(seed + _GOLDEN) + np.uint64(node) * _GOLDEN) + np.uint64(number + 1) * _GOLDEN)
            lane.node, lane.start, lane.degree = node, offsets[node], offsets[node + 1] - offsets[node]
            lane.before, lane.before_start, lane.before_degree, lane.place, lane.extra = -1, 0, 0, 1, 0.0
            out[row + i, 0] = node
            out[row + i, 1:] = -1
            active[live] = i
            live += lane.degree > 0

        while live:
            for k in range(live):
                lane = lanes[active[k]]
                lane.state += _GOLDEN
                lane.proposal = lane.start + _random_below(mix(lane.state), lane.degree)
                prefetch(neighbours, _index(lane.proposal))
                if weighted:
                    prefetch(thresholds, _index(lane.proposal))
                    prefetch(aliases, _index(lane.proposal))

            for k in range(live):
                lane = lanes[active[k]]
                arc = _index(lane.proposal)
                node = _int64(neighbours[arc])
                if weighted:
                    lane.state += _GOLDEN
                    alias = _int64(aliases[arc])
                    node = node if _uniform(lane.state) < thresholds[arc] else alias
                lane.proposal = node
                prefetch(offsets, _index(node))
                if far != 1:
                    place, bits = _signature(node, lane.before_degree)
                    prefetch(filters, _index(lane.before_start + place))
                    lane.probe = (lane.before_start + place) << 16 | bits

            still = 0
            for k in range(live):
                i = _int64(active[k])
                lane = lanes[_index(i)]
                node, accepted = lane.proposal, True
                if biased:
                    bias = far
                    if far != 1 and filters[_index(lane.probe >> 16)] & lane.probe == lane.probe & 0xFFFF:
                        start, degree, sought = lane.before_start, lane.before_degree, node
                        # Without directions either end's list tells, and the shorter is quicker.
                        if not directed and offsets[node + 1] - offsets[node] < degree:
                            start, degree, sought = offsets[node], offsets[node + 1] - offsets[node], lane.before
                        if degree > 0 and _find(neighbours, start, degree, sought) >= 0:
                            bias = 1.0
                    bias = back if node == lane.before else bias
                    lane.state += _GOLDEN
                    height = _uniform(lane.state) * (ceiling + lane.extra)
                    returns = (height >= ceiling) & (lane.extra > 0)
                    node = lane.before if returns else node
                    accepted = (height < bias) | returns | (lane.degree == 1) | (lane.before < 0)
                    if not accepted:
                        lane.patience -= 1
                        if lane.patience == 0:
                            node, accepted = _draw_directly(graph, lane, back, far), True
                if accepted:
                    out[_index(row + i), _index(lane.place)] = node
                    lane.place += 1
                    lane.before, lane.before_start, lane.before_degree = lane.node, lane.start, lane.degree
                    lane.node, lane.start = node, offsets[_index(node)]
                    lane.degree = offsets[_index(node + 1)] - lane.start
                    lane.patience = _PATIENCE + min(lane.degree, lane.before_degree)
                    if excess > 0 and lane.degree > 0:
                        sure = not (directed or weighted)
                        way_back = lane.start if sure else _find(neighbours, lane.start, lane.degree, lane.before)
                        lane.extra = excess * _share(shares, way_back, lane.degree)
                active[_index(still)] = i
                still += (lane.place < length) & (lane.degree > 0)
            live = still
