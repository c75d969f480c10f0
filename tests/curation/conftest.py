import pytest


@pytest.fixture
def small_spans(monkeypatch):
    """So that a few rows lie in many spans, and chains of duplicates cross them."""
    for module in ("record", "signatures"):
        monkeypatch.setattr(f"etl.pipeline.dedup.{module}.SPAN_BYTES", 600)
    monkeypatch.setattr("etl.pipeline.dedup.signatures._SIGNED_ROWS", 7)
