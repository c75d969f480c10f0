"""A small language model, from raw text to preferences. Install `shard-etl[text,torch]` and trl, copy this folder, and:

    python generate.py        # made-up data in raw/, and an untrained model with its tokenizer in models/new
    etl build corpus.yaml && etl build chats.yaml && etl build preferences.yaml
    python pretrain.py --stop 20                      # 70% web, as the spec says
    python pretrain.py --weights web=0.2 books=0.8    # resumes, and ends on other weights
    python tune.py
    python ask.py "What colour is the river?"

To start from a model of the Hub, name it as each spec's `tokenizer`, and in `python tune.py MODEL`.
"""

import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

COLOURS = {
    "river": "blue",
    "garden": "green",
    "letter": "white",
    "harbour": "grey",
    "orchard": "red",
    "bridge": "black",
}
PEOPLE = ["miller", "captain", "sailor", "teacher", "doctor", "farmer", "painter", "stranger"]
VERBS = ["follows", "remembers", "crosses", "watches", "describes", "forgets", "visits", "admires"]
WISHES = ["", "Hello. ", "Good morning. ", "Tell me. ", "One question. ", "Excuse me. "]


def prose(sentences):
    lines = []
    for _ in range(sentences):
        (one, other), (first, second) = random.sample(PEOPLE, 2), random.sample(VERBS, 2)
        thing, place = random.sample(list(COLOURS), 2)
        lines.append(f"The {one} {first} the {COLOURS[thing]} {thing} and {second} a {other} with its {place}.")
    return "\n".join(lines)


def write_lines(path, rows, opener=open):
    with opener(Path("raw", path), "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def says(role, content):
    return [{"role": role, "content": content}]


set_seed(0)
Path("raw").mkdir(exist_ok=True)

# The crawl has 600 good pages, then copies with a footer, menus, German pages, and addresses fetched twice.
pages = [{"url": f"/{n}", "language": "en", "text": prose(random.randint(6, 12))} for n in range(600)]
crawl = [
    *pages,
    *(page | {"url": f"/mirror{page['url']}", "text": page["text"] + "\nShare this."} for page in pages[:60]),
    *({"url": f"/menu/{n}", "language": "en", "text": f"Home | Shop | Page {n}"} for n in range(40)),
    *({"url": f"/de/{n}", "language": "de", "text": "Der Fluss ist blau."} for n in range(20)),
    *(page | {"text": prose(8)} for page in pages[60:90]),
]
write_lines("crawl.jsonl.gz", crawl, gzip.open)
books = [prose(40) for _ in range(100)] + [pages[100]["text"]]  # the last is on the web too
pq.write_table(pa.table({"title": [f"Book {n}" for n in range(len(books))], "body": books}), "raw/books.parquet")
write_lines("benchmark.jsonl", [{"question": page["text"].splitlines()[0]} for page in pages[200:205]])

chats, preferences = [], []
for thing, colour in COLOURS.items():
    for wish in WISHES:
        for person in ["", *(f" I am the {person}." for person in PEOPLE)]:
            prompt = says("user", f"{wish}What colour is the {thing}?{person}")
            polite, curt = says("assistant", f"The {thing} is {colour}."), says("assistant", "Look for yourself.")
            chats.append({"messages": prompt + random.choice([polite, curt])})
            preferences.append({"prompt": prompt, "chosen": polite, "rejected": curt})
write_lines("chats.jsonl", chats)
write_lines("preferences.jsonl", preferences)

# SmolLM2 lends its chat template and its special tokens to a far smaller vocabulary.
lender = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
texts = books + lender.apply_chat_template([chat["messages"] for chat in chats], tokenize=False)
tokenizer = lender.train_new_from_iterator(texts, 1000)
tokenizer.save_pretrained("models/new")
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **tokens)).save_pretrained("models/new")
