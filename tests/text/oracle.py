"""Run in the environment of transformers: python -m tests.text.oracle FOLDER.

It does the jobs in FOLDER/jobs.json with transformers, and with our own code on tokenizers 0.2x.
"""

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import torch
import transformers
from accelerate import PartialState
from datasets import Dataset, DatasetDict
from jinja2 import TemplateError
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

from etl.torch import Loader
from tests.text.talks import encode_chat

_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_turn>|</?(?:think|tool_call)>")  # noqa: RUF001


def family_tokenizer(folder, kind, template, texts):
    """The families' own tokenizers are gated, so this is one of the same construction, with the template's tokens."""
    if kind == "bytes":
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        inner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet))
        inner.normalizer = normalizers.NFC()
    else:
        inner = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        inner.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=1500, limit_alphabet=90, special_tokens=fallback)
        )
        definition = json.loads(inner.to_str()) | {"added_tokens": []}
        inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        if kind == "stripping":
            inner.pre_tokenizer = None
            inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokens = ["<s>", "</s>", *sorted(set(_MARKER.findall(template)))]
    inner.add_special_tokens([AddedToken(token, rstrip=kind == "stripping", normalized=False) for token in tokens])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def applied(tokenizer, talk, template):
    """Ids, and with a template also its mask. None if the template fails."""
    try:
        done = tokenizer.apply_chat_template(
            talk["messages"], tools=talk["tools"], chat_template=template, return_assistant_tokens_mask=bool(template)
        )
    except (TemplateError, TypeError):
        return None
    return [done["input_ids"], done.get("assistant_masks")]


def with_objects(messages):
    """Arguments as objects, which transformers asks its users for."""

    def parse(entry):
        return entry | {"arguments": json.loads(entry["arguments"])} if type(entry.get("arguments")) is str else entry

    return json.loads(json.dumps(messages), object_hook=parse)


class Rows(list):
    """Stands in for a dataset in TRL's preparation, without the cost of Arrow tables."""

    def map(self, function, fn_kwargs=None):
        return Rows(row | (function(dict(row), **fn_kwargs or {}) or {}) for row in self)


def trl_rows(tokenizer, record):
    """The ids and the completion mask of each reply, as TRL's trainers prepare them. None if the template fails."""
    from trl import DPOTrainer, KTOTrainer

    kind, parts = (KTOTrainer, ["completion"]) if "label" in record else (DPOTrainer, ["chosen", "rejected"])
    trainer, options = SimpleNamespace(_tokenizer=tokenizer, calculate_KL=False), SimpleNamespace(max_length=None)
    try:
        [row] = kind._prepare_dataset(trainer, Rows([record]), tokenizer, options, "eval")
    except (TemplateError, TypeError):
        return None
    prompt = row["prompt_ids"]
    return [[prompt + ids, [False] * len(prompt) + [True] * len(ids)] for ids in (row[f"{part}_ids"] for part in parts)]


def chat(job):
    if "kind" in job:
        texts = [message.get("content") or "" for talk in job["talks"][:60] for message in talk["messages"]]
        family_tokenizer(job["tokenizer"], job["kind"], Path(job["template"]).read_text(), texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["tokenizer"])
    marked = Path(job["training"]).read_text()
    objects = [talk | {"messages": with_objects(talk["messages"])} for talk in job["talks"]]
    return {
        "own": [applied(tokenizer, talk, None) for talk in job["talks"]],
        "training": [applied(tokenizer, talk, marked) for talk in objects],
        "objects": [applied(tokenizer, talk, None) for talk in objects],
        "preferences": [trl_rows(tokenizer, record) for record in job["preferences"]],
        "ours": [row for records in job["files"] for row in encode_chat(records, tokenizer=job["tokenizer"])[0]],
    }


def typed(job):
    """Pieces of text, of which the odd ones are tokenized with their special tokens as text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["tokenizer"])
    pieces = enumerate(job["pieces"])
    return [number for n, piece in pieces for number in tokenizer.encode(piece, split_special_tokens=bool(n % 2))]


def text(job):
    return transformers.AutoTokenizer.from_pretrained(job["tokenizer"])(job["texts"], **job["options"])["input_ids"]


def save(job):
    splits = DatasetDict({name: Dataset.from_list(rows) for name, rows in job["splits"].items()})
    splits.save_to_disk(job["folder"], num_shards=dict.fromkeys(splits, 2))
    # This leaves a cache file beside the data.
    Dataset.load_from_disk(f"{job['folder']}/train").map(lambda row: row)


def losses(job):
    """The loss at each label: of packed batches as they come, and of each of their documents by itself."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=job["ids"], initializer_range=0.3, **sizes)
    )
    model.save_pretrained(job["model"])
    found = {"packed": [], "alone": [], "leaking": [], "mean": [], "model": []}

    def each(inputs):
        output = model(**inputs)
        labels = inputs["labels"][:, 1:]
        loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels, reduction="none")
        return loss[labels != -100].tolist(), output.loss.item()

    with torch.no_grad():
        for batch in Loader(job["dataset"], batch_size=3):
            own, mean = each(batch)
            found["packed"] += own
            found["mean"].append(sum(own) / len(own))
            found["model"].append(mean)
            found["leaking"] += each({key: batch[key] for key in ("input_ids", "labels")})[0]
            starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
            for ids, labels in zip(
                *(batch[k].flatten().tensor_split(starts) for k in ("input_ids", "labels")), strict=True
            ):
                if (labels != -100).any():
                    found["alone"] += each({"input_ids": ids[None], "labels": labels[None]})[0]
    return found


if __name__ == "__main__":
    assert tokenizers.__version__.startswith("0.")
    # The date that we give templates.
    transformers.utils.chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
    PartialState()  # TRL logs through it
    torch.set_num_threads(1)
    home = Path(sys.argv[1])
    kinds = {kind.__name__: kind for kind in (chat, typed, text, save, losses)}
    jobs = json.loads((home / "jobs.json").read_text())
    (home / "results.json").write_text(json.dumps({name: kinds[job["do"]](job) for name, job in jobs.items()}))
