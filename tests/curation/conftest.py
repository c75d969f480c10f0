import pytest


@pytest.fixture
def small_spans(monkeypatch):
    """So that a few rows lie in many spans, and chains of duplicates cross them."""
    for module in ("record", "signatures"):
        monkeypatch.setattr(f"etl.pipeline.dedup.{module}.SPAN_BYTES", 600)
    monkeypatch.setattr("etl.pipeline.dedup.signatures._SIGNED_ROWS", 7)
    # As in a large build: tasks of several units, spans that grow, and files that are read a block at a time.
    monkeypatch.setattr("etl.pipeline.task_sizes.MOST_TASKS", 2)
    for name, value in {
        "run.STEADY_SPANS": 1,
        "record.STEADY_SPANS": 4,
        "signatures.SPAN_ROWS": 20,
        "verdicts.BLOCK_ROWS": 3,
        "blocks.WHOLE_BYTES": 0,
    }.items():
        monkeypatch.setattr(f"etl.pipeline.dedup.{name}", value)
