"""The quality rules beside datatrove's."""

import json
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest

from etl.curation.quality.options import RuleSet
from etl.curation.quality.step import judge
from tests.curation.documents import prose, spoiled
from tests.oracles import python_of

pytestmark = pytest.mark.slow

# By set of rules: datatrove's reasons, in the order of ours.
REASONS = {
    "gopher": [
        f"gopher_{reason}"
        for reason in (
            *("short_doc", "long_doc", "below_avg_threshold", "above_avg_threshold", "too_many_hashes"),
            *("too_many_ellipsis", "too_many_bullets", "too_many_end_ellipsis", "below_alpha_threshold"),
            "enough_stop_words",
        )
    ],
    "gopher_repetition": [
        *("empty", "dup_para_frac", "dup_para_char_frac", "dup_line_frac", "dup_line_char_frac"),
        *(f"top_{n}_gram" for n in range(2, 5)),
        *(f"duplicated_{n}_n_grams" for n in range(5, 11)),
    ],
    "c4": ["lorem_ipsum", "curly_bracket", "too_few_sentences"],
    "fineweb": ["empty", "line_punct_ratio", "short_line_ratio", "char_dup_ratio", "list_ratio"],
}


def both_verdicts(texts, max_words):
    """By set of rules, our verdicts and datatrove's: for each text, the reason to drop it, or else the edited text."""
    jobs = [[name, {"max_doc_words": max_words} if name == "gopher" else {}, texts] for name in REASONS]
    command = [python_of("datatrove"), Path(__file__).with_name("datatrove_job.py")]
    done = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True)
    for (name, reasons), theirs in zip(REASONS.items(), json.loads(done.stdout), strict=True):
        options = RuleSet.model_validate({name: {"max_words": max_words} if name == "gopher" else {}}).named[1]
        verdict = judge(name, pa.array(texts), options)
        failed = dict(zip(reasons, verdict.failed.values(), strict=True))
        edited = texts if verdict.edited is None else verdict.edited.to_pylist()
        ours = [next((reason for reason in reasons if failed[reason][row]), text) for row, text in enumerate(edited)]
        yield name, ours, [reason or text for reason, text in theirs]


def agreement(name, ours, theirs):
    same = sum(own == other for own, other in zip(ours, theirs, strict=True))
    print(f"{name}: {same} of {len(ours)}")
    return same / len(ours)


def test_real_web_pages(real_data):
    texts = [json.loads(line)["text"] for line in (real_data / "text" / "c4_demo.jsonl").read_bytes().splitlines()]
    for name, ours, theirs in both_verdicts(texts, 100_000):
        assert agreement(name, ours, theirs) >= 0.99


def test_documents_that_break_each_rule():
    texts = ["", prose(0, 30), *spoiled([prose(seed, 5 + seed % 5) for seed in range(50)], 12)]
    for name, ours, theirs in both_verdicts(texts, 700):
        assert set(REASONS[name]) <= set(theirs) & set(ours)
        assert agreement(name, ours, theirs) >= 0.99
