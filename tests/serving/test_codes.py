"""A code with leading zeros is served as the file has it."""

import pytest

import etl
from tests.tables import spec_for


def test_a_number_that_may_have_lost_its_zeros_is_refused(tmp_path):
    (tmp_path / "zips.csv").write_text("zip,n\n10001,1\n00901,2\n")
    spec = spec_for(tmp_path, {"zip": {"type": "category", "column": "zip"}}, source="zips.csv")
    data = etl.Dataset(etl.build(spec).uri)
    assert [data.transform({"zip": code})["zip"].item() for code in ("00901", "10001", 10001)] == [3, 4, 4]
    for code in (901, 901.0):
        with pytest.raises(etl.InputError, match="leading zeros"):
            data.transform({"zip": code})
