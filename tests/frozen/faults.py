"""Small inputs that release 0.2.0 stored wrongly, with the right values.

`python -m tests.frozen.faults`, run with that release's package, froze its datasets in `0.2.0/faults/`.
"""

import json
import os
import shutil
import tarfile
import tempfile
from datetime import datetime
from io import BytesIO
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

from tests.audio import sounds
from tests.frozen.make import Stamped
from tests.frozen.reading import FOLDER
from tests.inline import build_inline
from tests.tables import write

FAULTS = {}


def fault(says, right, features, beside=(), **keys):
    """`says` is part of the next build's reason, and `right` the sorted values that it must store as `v`."""

    def register(write_source):
        spec = {"source": "raw", "output": "dataset", "features": {"v": features, **dict(beside)}, **keys}
        FAULTS[write_source.__name__] = write_source, spec, says, right
        return write_source

    return register


def copy(column):
    return {"type": "copy", "column": column}


@fault("take NaN for a number", [30.0], copy("age"), filter="age >= 20")
def nan_in_filter(raw):
    write(raw / "a", {"age": [10.0, 30.0, np.nan]})


@fault("take NaN for a number", [0, 0, 1], copy("old"), derive={"old": "case when age >= 20 then 1 else 0 end"})
def nan_in_derive(raw):
    write(raw / "a", {"age": [10.0, 30.0, np.nan]})


@fault("`map` or `split` names", [0.0, 1.0], copy("x"), map={"x": {"-999.9": 0}})
def float32_in_map(raw):
    write(raw / "a", {"x": pa.array([1, -999.9], pa.float32())})


@fault("a bin's edge", [2, 3], {"type": "bins", "column": "x", "edges": [0.7]})
def float32_at_an_edge(raw):
    write(raw / "a", {"x": pa.array([0.1, 0.7], pa.float32())})


@fault("rounding errors", [0.0, 0.0], {"type": "number", "column": "x"})
def near_constant(raw):
    write(raw / "a", {"x": [0.3, 0.1 + 0.2]})


@fault("type of column `at`", [datetime(9999, 12, 31)], copy("at"))
def int96(raw):
    write(raw / "a", {"at": [datetime(9999, 12, 31)]}, use_deprecated_int96_timestamps=True, store_schema=False)


@fault("type of column `code`", [3, 4], {"type": "category", "column": "code"})
def codes(raw):
    (raw / "a.csv").write_text("n,code\n1,250.1\n2,250.10\n")


@fault("writing an accent", [0, 0, 1], {"type": "label", "column": "c"})
def accents(raw):
    write(raw / "a", {"c": ["caf\xe9", "cafe\u0301", "tea"]})


@fault("hash two ways", [634, 634], {"type": "hash", "column": "c", "buckets": 1000})
def hashed_accents(raw):
    write(raw / "a", {"c": ["caf\xe9", "cafe\u0301"]})


@fault("`map` or `split` names", ["bar", "bar"], copy("c"), map={"c": {"caf\xe9": "bar"}})
def mapped_accents(raw):
    write(raw / "a", {"c": ["caf\xe9", "cafe\u0301"]})


@fault("the quotes", ['a "b", c', "x"], copy("t"))
def backslashes(raw):
    (raw / "a.csv").write_text('n,t\n1,"a \\"b\\", c"\n2,x\n')


@fault("the totals", [1, 2], copy("n"))
def totals(raw):
    (raw / "a.csv").write_text("k,n\na,1\nb,2\nTotal,3\n")


@fault("a bare NaN", ["a", None], copy("c"))
def json_nan(raw):
    (raw / "a.jsonl").write_text('{"c": "a"}\n{"c": NaN}\n')


@fault("`not UTF-8`", ["plain", "un café au lait, déjà"], copy("text"))
def windows_1252(raw):
    (raw / "a.txt").write_bytes("plain\nun café au lait, déjà\n".encode("cp1252"))


@fault("channel", [[500] * 8], {"type": "audio", "column": "audio"})
def cancelling_channels(raw):
    write(raw / "a", {"audio": [sounds.encoded(np.int16([[500, -500]] * 8))]})


@fault("members of a tar", ["0", "1"], copy("id"))
def joined_tars(raw):
    for number in range(2):
        with (raw / "a.tar").open("ab") as file, tarfile.open(fileobj=(sink := BytesIO()), mode="w") as tar:
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = 2
            tar.addfile(member, BytesIO(b"hi"))
            tar.close()
            file.write(sink.getvalue())


LETTERS = {"type": "text", "tokenizer": "characters", "vocabulary": ["<pad>", "</s>", "a"]}


@fault("no EOS between", [[2, 1, 2, 1]], LETTERS, pack={"feature": "v", "length": 8})
def packed_without_eos(raw):
    write(raw / "a", {"text": ["a", "a"]})


@fault(
    "double a BOS or EOS",
    [[1, 0]],
    {"type": "text", "tokenizer": "tokenizer.json", "eos": True, "special_tokens": {"eos_token": "</s>"}},
)
def doubled_eos(raw):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {"type": "BPE", "vocab": {"</s>": 0, "a": 1}, "merges": []}
    definition = {"version": "1.0", "added_tokens": [{"id": 0, "content": "</s>", **flags}], "model": model}
    (raw.parent / "tokenizer.json").write_text(json.dumps(definition))
    write(raw / "a", {"text": ["a</s>"]})


@fault("pad `labels`", None, LETTERS, beside={"labels": LETTERS})
def padded_labels(raw):
    write(raw / "a", {"text": ["a", "aa"]})


@fault("pad `labels`", None, copy("tags"), beside={"labels": copy("tags")})
def padded_tags(raw):
    write(raw / "a", {"tags": [[2], [2, 2]]})


CHAT = {"type": "chat", "tokenizer": "tokenizer"}


def write_chat(raw, turn, *messages, **others):
    """One record, and a tokenizer in which `<e>` is 0, and ends each `turn` of its template."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate(["<e>", *'a<e>{}"'])}, "merges": []}
    definition = {"version": "1.0", "added_tokens": [{"id": 0, "content": "<e>", **flags}], "model": model}
    (raw.parent / "tokenizer").mkdir()
    (raw.parent / "tokenizer/tokenizer.json").write_text(json.dumps(definition))
    (raw.parent / "tokenizer/chat_template.jinja").write_text(f"{{% for m in messages %}}{turn}<e>{{% endfor %}}")
    record = {"messages": [{"role": "user", "content": "a"}, *messages], **others}
    (raw / "a.jsonl").write_text(json.dumps(record) + "\n")


@fault("special token in a message", [[1, 0, 2, 3, 4, 1, 0]], CHAT)
def typed_end_of_turn(raw):
    write_chat(raw, "{{ m.content }}", {"role": "assistant", "content": "<e>a"})


@fault("reply that was garbled", [[1, 0, 3, 5, 6, 0]], CHAT)
def quoted_arguments(raw):
    turn = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    call = {"function": {"name": "e", "arguments": "{}"}}
    write_chat(raw, turn + "{% endfor %}", {"role": "assistant", "tool_calls": [call]})


@fault("reply that was garbled", [[1, 0, 3, 0]], CHAT | {"field_output": "chosen"})
def reply_as_json(raw):
    write_chat(raw, "{{ m.content }}", chosen=[{"role": "assistant", "content": "e"}])


def main():
    fsspec.register_implementation("frozen", Stamped)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (write_source, spec, _, _) in FAULTS.items():
            folder, place, memory = Path(scratch) / name, f"frozen://{name}", Stamped()
            (folder / "raw").mkdir(parents=True)
            os.chdir(folder)
            write_source(folder / "raw")
            (folder / "spec.json").write_text(json.dumps(spec) + "\n")
            for path in (folder / "raw").iterdir():
                memory.pipe_file(f"{place}/raw/{path.name}", path.read_bytes())
            build_inline(spec | {"source": f"{place}/raw", "output": f"{place}/dataset"})
            memory.get(f"{place}/dataset", str(folder / "dataset"), recursive=True)
        shutil.copytree(scratch, FOLDER / "0.2.0/faults")


if __name__ == "__main__":
    main()
