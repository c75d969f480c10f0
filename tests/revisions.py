"""A dataset's fitted state as release 0.2.0 would have marked it."""

import re

import etl


def as_revision_1(data, folder):
    data.save_fitted(folder)
    file = folder / "fitted.json"
    file.write_text(re.sub(r'"revision": ?\d+', '"revision": 1', file.read_text()))
    return etl.Preprocessor(folder)
