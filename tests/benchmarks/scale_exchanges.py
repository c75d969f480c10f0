"""Modelled workers for scale.py, in the steps of a join and of dedup. No staged row is squeezed."""

import uuid
from collections import Counter
from itertools import groupby

import numpy as np

from etl.accounting import RowAudit
from etl.pipeline.dedup import record, verdicts
from etl.pipeline.dedup.blocks import WHOLE_BYTES, BlockFile
from etl.pipeline.joins import tables, views
from etl.shuffle.runs import PAGE, Run, RunFile, page_bytes
from etl.sources.units import POSITION_BITS
from etl.storage.records import FileRef
from tests.benchmarks.scale_model import WORDS, Model, ref, row_bytes

# The share of rows that are duplicates, and in each round of pointer jumping, of survivors that are duplicates too.
DUPLICATES, CHAINED = 0.2, [0.1, 0.01, 0]
RUN_BYTES, VERDICT_BYTES, LISTED_BYTES = 256 << 20, 17, 8


def rows_in(ranges):
    return sum(part.rows for span in ranges for part in span.parts)


class ExchangeModel(Model):
    """`real` has, by the name of each kind of task, what one gave for the real unit."""

    def __init__(self, unit, summary, real):
        super().__init__(unit, summary)
        self.real, self.asked, self.results = real, Counter(), []

    def result(self, task):
        self.matching = getattr(task.func, "__self__", None)
        return super().result(task)

    def run_of(self, context, schema, rows, first, last):
        size_bytes = rows * row_bytes(schema)
        self.upload(size_bytes)
        sizes = {"index_offset": size_bytes, "loaded_bytes": size_bytes, "rows": rows, "first": first, "last": last}
        file = RunFile(**ref(size_bytes, "runs"), **sizes, largest_page_bytes=min(size_bytes, page_bytes(context)))
        return Run((file,), schema, Counter({0: rows}), Counter())

    def runs_like(self, context, real, rows, last=WORDS - 1):
        """The runs in which a task would stage so many rows, with sort words up to `last`."""
        count = int(-(-rows * (row_bytes(real.schema) + 12) // RUN_BYTES))
        return [self.run_of(context, real.schema, int(rows // count) or 1, 0, last) for _ in range(count)]

    def read_words(self, context, runs, first, last):
        """Of each file that reaches into the range: the index, and its share of the pages, with one more."""
        rows, page = 0, page_bytes(context)
        for file in (file for run in runs for file in run.files if file.first <= last and file.last >= first):
            share = (min(last, file.last) - max(first, file.first) + 1) / (file.last - file.first + 1)
            size_bytes, rows = min(file.size_bytes, share * file.size_bytes + page), rows + share * file.rows
            self.count_all(1 + -(-size_bytes // page), size_bytes + file.size_bytes // page * PAGE.itemsize)
        return rows

    def _merge(self, context, runs, wanted, make_finish):
        if make_finish:
            return super()._merge(context, runs, wanted, make_finish)
        firsts, lasts, rows = np.array([(f.first, f.last + 1, f.rows) for run in runs for f in run.files], float).T
        edges = np.unique([firsts, lasts])
        before = ((edges[:, None] - firsts) / (lasts - firsts)).clip(0, 1) @ rows
        first, end = map(int, np.interp([wanted.start, wanted.start + wanted.rows], before, edges))
        self.read_words(context, runs, first, end - 1)
        return self.run_of(context, runs[0].schema, wanted.rows, first, max(first, end - 1))

    def _prepare_unit(self, context, unit, counted, recalls):
        if context.duplicates and not recalls:
            self.read_verdicts(verdicts.BLOCK_ROWS + unit.rows * DUPLICATES)
        if context.joined and not recalls:
            width = self.last_place // self.rows * unit.rows
            self.read_words(context, self.results, self.last_place // 3, self.last_place // 3 + width)
        return super()._prepare_unit(context, unit, counted, recalls)

    # The join.

    def _scan(self, work, units):
        keys = sum(unit.rows for unit in units)
        if keys <= views._MOST_KEYS:
            self.upload(8 * keys)
        return views._Asked(
            [], {link.name: FileRef(**ref(8 * keys)) if keys <= views._MOST_KEYS else None for link in work.joins.links}
        )

    def _merge_keys(self, work, refs):
        self.count([own.size_bytes for own in refs[:4] if own])

    def _stage_units(self, work, name, units, scopes, earlier):
        real, ranges = self.real["_stage_units"], [span for unit in units for span in unit.ranges]
        self.upload(4000)
        contents = [
            (number, real.contents[0][1].model_copy(update={"parts": {}}))
            for number, _ in groupby(span.number for span in ranges)
        ]
        runs = self.runs_like(work.context, real.runs[0][0], rows_in(ranges))
        return tables._StagedUnits([runs], contents, [RowAudit(*real.audits[0]) for _ in contents])

    def _stage_keys(self, earlier, names, units):
        self.upload(4000)
        return self.runs_like(earlier.work.context, self.real["_stage_keys"][0], sum(unit.rows for unit in units))

    def checkpointed(self, name, kind, task):
        self.upload(4000)
        return self.result(task)

    def join_partition(self, work, names, source, theirs, words):
        self.read_words(work.context, [run for runs in theirs.values() for run in runs], *words)
        rows = self.read_words(work.context, source, *words)
        return self.runs_like(work.context, self.real["checkpointed"][0], rows, self.last_place)

    # Dedup.

    def block_file(self, size_bytes, stem):
        self.upload(size_bytes)
        own = ref(size_bytes) | {"path": f"inputs/{stem}-{uuid.uuid4().hex[:16]}.bin"}
        return BlockFile(**own, blocks=1, index_checksum=1 << 63)

    def read_verdicts(self, count):
        size_bytes = count * VERDICT_BYTES
        self.count_all(1 + -(-count // verdicts.BLOCK_ROWS) * (size_bytes > WHOLE_BYTES), size_bytes)

    def _sign(self, context, rules, early, file_blocks, ranges):
        [(_, real), *_], pieces, files = self.real["_sign"], [], 0
        width = real.size_bytes // real.rows
        most, left, start = min(file_blocks * record.SPAN_BYTES // width, record.SPAN_ROWS), rows_in(ranges), 0
        self.upload(4000)
        for key, group in groupby(ranges, lambda span: (span.file.split, span.file.name)):
            spans = list(group)
            rows, position = rows_in(spans), spans[0].parts[0].start * spans[0].parts[0].rows
            while rows:
                if not files or start == most:
                    file, files, start = self.block_file(min(most, left) * width, "signatures"), files + 1, 0
                taken = min(rows, most - start)
                pieces.append((key, record.Piece(file, start, taken, position, taken * width)))
                rows, left, start, position = rows - taken, left - taken, start + taken, position + taken
        return pieces

    def stage(self, spans, new_keys):
        for _, piece in (pair for span in spans for pair in span.pieces):
            self.count_all(2 + piece.size_bytes // record.SPAN_BYTES, piece.size_bytes + record.SPAN_BYTES)
        [real] = self.real["stage"]
        rows = sum(span.rows for span in spans) * real.total_rows // self.run_of_unit_rows
        return self.runs_like(self.matching.context, real, rows)

    def match(self, partition, order):
        """Under a near rule, every band is taken to find every duplicate."""
        rows = self.read_words(self.matching.context, partition.runs, *partition.words)
        return self.runs_like(self.matching.context, self.real["match"][0], rows * DUPLICATES, self.last_place)

    def _collect(self, context, rule, spans, runs, words):
        self.read_words(context, runs, *words)
        return {span.first: self.block_file(span.rows * DUPLICATES * VERDICT_BYTES, "verdicts") for span in spans}

    def read_spans(self, spans):
        for span in spans:
            self.read_verdicts(span.rows * DUPLICATES)

    def _ask(self, context, spans):
        self.read_spans(spans)
        rows = sum(span.rows for span in spans) * DUPLICATES
        return self.runs_like(context, self.real["_ask"][0], rows, self.last_place)

    def _answer(self, context, spans, asked, words):
        self.read_words(context, asked, *words)
        self.read_spans(spans)
        rows = sum(span.rows for span in spans) * DUPLICATES * CHAINED[self.asked[words]]
        self.asked[words] += 1
        return self.runs_like(context, self.real["_ask"][0], rows, self.last_place), []

    def _redirect(self, context, spans, moved, words):
        self.read_spans(spans)
        return self._collect(context, 0, spans, moved, words)

    def list_duplicates(self, context, files, reasons, file):
        self.read_verdicts(count := file.size_bytes // VERDICT_BYTES)
        self.upload(count * LISTED_BYTES)
        return FileRef(**ref(count * LISTED_BYTES, "filtered")), dict.fromkeys(range(2), 1 << 63)

    def set_source(self, files, rows, unit_rows):
        self.last_place, self.rows, self.run_of_unit_rows = (files << POSITION_BITS) - 1, rows, unit_rows
