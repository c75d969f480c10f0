"""A year of two digits gets its century from a fixed rule or from an option, and never from the clock."""

from datetime import date

import pytest

import etl
from tests.inline import build_inline
from tests.revisions import as_revision_1
from tests.tables import ROW, spec_for, stored, write

YEAR = {"type": "date", "column": "day", "parts": ["year"], "encoding": "number", "scale": "none"}


def from_csv(folder, days, **options):
    (folder / "a.csv").write_text("row,day\n" + "".join(f'{row},"{day}"\n' for row, day in enumerate(days)))
    spec = spec_for(folder, ROW | {"day": {"type": "copy", "column": "day"}, "year": YEAR}, "a.csv")
    spec["source"] |= options
    return etl.Dataset(build_inline(spec).uri)


def from_parquet(folder, days, **options):
    write(folder / "raw" / "a.parquet", {"row": range(len(days)), "day": days})
    return etl.Dataset(build_inline(spec_for(folder, ROW | {"year": YEAR | options})).uri)


def test_recent_years_and_expiry_dates_need_no_option(tmp_path):
    data = from_csv(tmp_path, ["1/31/30", "1/13/99", "1/13/01", "1/13/69"])
    assert [day.year for day in stored(data, by="row")["day"].to_pylist()] == [2030, 1999, 2001, 1969]
    with pytest.raises(etl.InputError, match="`13-Jan-55` could be in the 1900s or the 2000s"):
        data.transform({"day": "13-Jan-55"})


def test_a_birth_date_is_a_question(tmp_path):
    with pytest.raises(etl.InputError, match=r"line 3: in column `day`, `1/13/55` could be .* `earliest_year`"):
        from_csv(tmp_path, ["1/13/85", "1/13/55"])


def test_the_option_holds_in_the_build_and_in_transform(tmp_path):
    days = ["5/5/55", "13-Jan-26", "Jan 13, 24", "5/5/2055", "2055-01-13"]
    data, years = from_csv(tmp_path, days, earliest_year=1925), [1955, 1926, 2024, 2055, 2055]
    assert stored(data, by="row")["day"][0].as_py() == date(1955, 5, 5)
    assert stored(data, by="row")["year"].to_pylist() == [[year] for year in years]
    assert data.transform([{"day": day} for day in days])["year"].ravel().tolist() == years


@pytest.mark.parametrize(
    ("days", "options"), [(["1/13/55", "2/29/24"], {"day_first": False}), (["550113", "240229"], {"format": "%y%m%d"})]
)
def test_dates_as_text(tmp_path, days, options):
    with pytest.raises(etl.InputError, match=f"`{days[0]}` could be in the 1900s or the 2000s"):
        from_parquet(tmp_path, days, **options)
    data = from_parquet(tmp_path, days, earliest_year=1930, **options)
    assert stored(data, by="row")["year"].to_pylist() == [[1955], [2024]]


def test_revision_1_keeps_its_century(tmp_path):
    old = as_revision_1(from_parquet(tmp_path, ["1/13/24"], day_first=False), tmp_path / "fitted")
    assert old.transform({"day": "1/13/55"})["year"].tolist() == [[2055]]
