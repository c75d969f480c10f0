"""Random sources, read through resumes with other ranks, batch sizes and weights, and checked by counting rows."""

import random
from collections import Counter
from itertools import islice

import pytest

from tests.reader.datasets import ids, job, lockstep, make_sources, sequences

# A row's id tells its source.
SPAN = 10_000


class Run:
    """Some random sources, and how often each of their rows has come."""

    def __init__(self, folder, rng, *, bucketed):
        self.rng, self.bucketed = rng, bucketed
        self.names = ["web", "books", "code", "talk"][: rng.randint(2, 4)]
        self.lengths, tables = {}, {}
        for number, name in enumerate(self.names):
            longest, rows = rng.choice([2, 6, 9]), rng.choice([1, 3, 17, 40, 90])
            self.lengths[name] = [rng.randint(1, longest) for _ in range(rows)]
            table, cut = sequences(self.lengths[name], number * SPAN), rng.randrange(rows)
            tables[name] = [table[:cut], table[cut:]] if cut and rng.random() < 0.5 else [table]
        self.buckets = 3 if bucketed else 1
        self.uri = make_sources(folder, tables, edges=[2, 5] if bucketed else None, block_rows=5, shard_blocks=20)
        self.seen = Counter()

    def options(self):
        rng = self.rng
        weights = {name: rng.choice([0, 1e-9, 0.01, 0.3, 1, 2]) for name in self.names}
        weights[rng.choice(self.names)] = 1
        sizes = [rng.choice([1, 2, 3, 8]) for _ in range(self.buckets)]
        return {"weights": weights, "batch_size": sizes, "epoch_rows": rng.choice([None, None, 7, 60])}

    def rates(self, weights):
        """The shares of rows at which the sources' lengths are as the weights."""
        rates = [weights[name] * (len(own) / sum(own) if self.bucketed else 1) for name, own in self.lengths.items()]
        return [rate / sum(rates) for rate in rates]

    def count(self, step):
        """Note a step's rows, and return how many each source gave."""
        rows = ids(step)
        self.seen.update(rows)
        for number, own in enumerate(self.lengths.values()):
            times = [self.seen[number * SPAN + row] for row in range(len(own))]
            assert max(times) - min(times) <= 1, "a row came again before its source was used up"
        return Counter(row // SPAN for row in rows)


def check_history(folder, seed):
    rng = random.Random(seed)
    run, state, in_epoch = Run(folder, rng, bucketed=seed % 2), None, 0
    total_rows = sum(map(len, run.lengths.values()))
    if rng.random() < 0.3:
        readers = job(run.uri, rng.randint(1, 3), batch_size=4, seed=seed)
        for step in islice(lockstep(readers), rng.randrange(len(readers[0]))):
            in_epoch += run.count(step).total()
        state = readers[0].state_dict()
    for _ in range(3):
        options, ranks = run.options(), rng.choice([1, 2, 3, 5])
        readers = job(run.uri, ranks, state, seed=seed, lanes=rng.choice([None, None, 4]), **options)
        rates, given, left = run.rates(options["weights"]), Counter(), rng.randint(1, 25)
        # One batch of all ranks, in each bucket.
        batch = sum(options["batch_size"]) * ranks
        while left:
            expected, steps = readers[0].steps_left, 0
            assert readers[0].step or expected == len(readers[0])
            wanted, epoch = max(in_epoch, options["epoch_rows"] or total_rows), readers[0].epoch
            for step in islice(lockstep(readers), None if left >= expected else left):
                sizes = [batch.real_rows for batch in step]
                assert 0 < max(sizes) <= min(min(sizes) + 1, options["batch_size"][step[0].bucket])
                counts = run.count(step)
                given, in_epoch, steps = given + counts, in_epoch + counts.total(), steps + 1
                for source, rate in enumerate(rates):
                    assert abs(given[source] - rate * given.total()) <= (batch if run.bucketed else min(batch, 1.99))
                    assert rate or not given[source]
            if readers[0].epoch > epoch:
                assert (steps, in_epoch) == (expected, wanted)
                in_epoch = 0
            left -= steps
        state = readers[0].state_dict()
        assert all(reader.state_dict() == state for reader in readers)


@pytest.mark.parametrize("seed", range(8))
def test_shares_hold_and_no_row_repeats_early_through_resumes(tmp_path, seed):
    check_history(tmp_path, seed)


@pytest.mark.slow
def test_many_more_histories(tmp_path):
    for seed in range(8, 30):
        check_history(tmp_path / str(seed), seed)


@pytest.mark.parametrize("seed", range(2))
def test_a_resume_with_the_same_global_batch_continues_exactly(tmp_path, seed):
    rng = random.Random(seed)
    run = Run(tmp_path, rng, bucketed=seed % 2)
    options = run.options() | {"epoch_rows": 50, "lanes": 2}
    sizes = options.pop("batch_size")
    readers, steps, states = job(run.uri, 2, batch_size=sizes, **options), [], []
    for epoch in range(2):
        for step in lockstep(readers):
            steps.append((epoch, sorted(ids(step))))
            states.append(readers[0].state_dict())
    for stop in rng.sample(range(len(steps) - 1), 4):
        [alone] = job(run.uri, 1, states[stop], batch_size=[2 * size for size in sizes], **options)
        rest = [(epoch, sorted(ids([batch]))) for epoch in range(alone.epoch, 2) for batch in alone]
        assert rest == steps[stop + 1 :]
    [skipping] = job(run.uri, 1, batch_size=[2 * size for size in sizes], **options)
    skipping.set_epoch(1)
    assert [sorted(ids([batch])) for batch in skipping] == [rows for epoch, rows in steps if epoch == 1]
