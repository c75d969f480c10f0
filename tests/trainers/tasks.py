"""For each task: seven raw rows, their spec, a tiny model, and the trainer's own way to the same rows."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import datasets
import torch
import transformers as hf
import trl

import etl
from etl.integrations import trl as our_trl
from etl.integrations.huggingface import ShardsSeq2SeqTrainer, ShardsTrainer
from tests.audio.sounds import noise, save
from tests.inline import build_inline
from tests.text.talks import said, write_lines, write_tokenizer

ROWS = 7
TOKENS = {"vocab_size": 266, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = TOKENS | SIZES | {"initializer_range": 0.2}
BERT = LLAMA | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = TOKENS | {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
WHISPER = TOKENS | {"d_model": 4, "decoder_start_token_id": 1, "begin_suppress_tokens": None, "init_std": 0.2}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": int(side == "decoder"), f"{side}_attention_heads": 1, f"{side}_ffn_dim": 4}
# Its loss is a sum over the clips, and no layer mixes a clip's samples with its padding.
WAV2VEC2 = LLAMA | {"conv_dim": (4, 4), "conv_stride": (8, 8), "conv_kernel": (8, 8), "feat_extract_norm": "layer"}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 1, "mask_time_prob": 0, "layerdrop": 0}
WAV2VEC2 |= {f"{place}_dropout": 0 for place in ("hidden", "activation", "attention", "final")}


def raw_rows(folder):
    rows = []
    for n in range(ROWS):
        question, good, bad = f"{n}" + " a" * (n % 3), "the " * (1 + 3 * n % 5) + "end", "no" * (1 + n % 4)
        save(folder / f"{n}.wav", noise(0.2 + 0.03 * n, n))
        prompt, chosen, rejected = said(question), said("", good)[1:], said("", bad)[1:]
        words = good.split()
        rows.append(
            {"n": n, "question": question, "answer": good, "kind": n % 3, "score": n / 4, "path": f"{n}.wav"}
            | {"words": words, "tags": [(n + place) % 3 for place in range(len(words))]}
            | {"prompt": prompt, "chosen": chosen, "rejected": rejected, "label": n % 3 > 0}
            | {"completion": chosen if n % 3 else rejected}
        )
    return rows


@dataclass(frozen=True)
class Task:
    features: dict
    model: Any
    config: Any
    ours: Any = ShardsTrainer
    arguments: Any = hf.TrainingArguments
    # Takes the tokenizer and the model. TRL makes its own.
    collator: Any = lambda tokenizer, model: hf.DataCollatorForSeq2Seq(tokenizer)
    # The raw columns that TRL gets. Any other trainer gets the stored rows, one by one.
    columns: tuple = ()
    spec: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def build(self, folder, name):
        features = {
            key: feature | {"tokenizer": str(folder)} if feature["type"] in ("text", "chat", "preference") else feature
            for key, feature in self.features.items()
        }
        features |= {} if self.spec else {"n": {"type": "copy", "column": "n"}}
        spec = {"source": str(folder / "raw.jsonl"), "output": str(folder / name), "features": features}
        build_inline(spec | self.spec)

    def trainer(self, folder, dataset, *, ours=True, settings=(), **more):
        tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
            folder, model_input_names=["input_ids", "attention_mask"]
        )
        usual = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        usual |= {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2}
        usual |= {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS}
        model = self._model(0)
        if self.columns:
            usual["pad_to_multiple_of"] = 4
        else:
            more = {"data_collator": self.collator(tokenizer, model)} | more
        if self.ours in (our_trl.ShardsDPOTrainer, our_trl.ShardsKTOTrainer):
            more["ref_model"] = self._model(2)
        arguments = self.arguments(str(folder / "run"), **(usual | dict(settings)))
        kind = self.ours if ours else self.ours.__bases__[1]
        trainer = kind(model=model, args=arguments, processing_class=tokenizer, train_dataset=dataset, **more)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    def reference(self, folder, name):
        """The stock trainer, and its dataset."""
        data = etl.Dataset(folder / (name.removeprefix("packed ")))
        rows = [
            {key: entry[0].tolist() for key, entry in row.items()} for row in data.batches(batch_size=1, shuffle=False)
        ]
        if self.columns:
            raw = raw_rows(folder)
            table = datasets.Dataset.from_list([{key: raw[row["n"]][key] for key in self.columns} for row in rows])
            # KTO would shuffle a table, and its loss depends on the order.
            table = table.to_iterable_dataset()
            return self.trainer(folder, table, ours=False, settings={"max_steps": 2}), table
        rows = [{key: row[key] for key in row if key != "labels" or "label" not in row} for row in rows]
        collator = {"data_collator": pad_speech} if "path" in str(self.features) else {}
        return self.trainer(folder, rows, ours=False, **collator), rows

    def _model(self, seed):
        torch.manual_seed(seed)
        return self.model(self.model.config_class(**self.config))


def pad_speech(rows):
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {
        key: pad([torch.tensor(row[key]) for row in rows], padding_value=-100 * (key == "labels")) for key in rows[0]
    }


def write_raw(folder):
    write_tokenizer(folder)
    write_lines(folder / "raw.jsonl", raw_rows(folder))


def padding(tokenizer, model):
    return hf.DataCollatorWithPadding(tokenizer)


QUESTION = {"type": "text", "column": "question"}
ANSWER = {"type": "text", "column": "answer"}
PACK = {"pack": {"feature": "input_ids", "length": 96}}
PAIRS = {"pair": {"type": "preference", "prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}}
CLASSES = {"input_ids": ANSWER, "label": {"type": "label", "column": "kind"}}
SCORES = {"input_ids": ANSWER, "label": {"type": "target", "column": "score"}}
SEQ2SEQ = {"ours": ShardsSeq2SeqTrainer, "arguments": hf.Seq2SeqTrainingArguments}
SFT = {"ours": our_trl.ShardsSFTTrainer, "arguments": trl.SFTConfig, "columns": ("prompt", "completion")}
SFT_CHAT = {"input_ids": {"type": "chat"}}
PAIRED = ("prompt", "chosen", "rejected")
FIXED = {"options": {"fixed_shape": True}}
causal = partial(Task, model=hf.LlamaForCausalLM, config=LLAMA)
classifier = partial(Task, model=hf.BertForSequenceClassification, collator=padding)
dpo = partial(causal, PAIRS, ours=our_trl.ShardsDPOTrainer, arguments=trl.DPOConfig, columns=PAIRED)
wav2vec2 = partial(
    Task,
    {"input_values": {"type": "audio", "column": "path", "normalize": True}, "labels": ANSWER},
    hf.Wav2Vec2ForCTC,
    WAV2VEC2,
)

TASKS = {
    "text": causal({"input_ids": ANSWER | {"eos": True}}),
    "packed text": causal({"input_ids": ANSWER | {"eos": True}}, spec={"pack": {"feature": "input_ids", "length": 16}}),
    "classes": classifier(CLASSES, config=BERT | {"num_labels": 3}),
    "classes of a fixed shape": classifier(CLASSES, config=BERT | {"num_labels": 3}, **FIXED),
    "scores of a fixed shape": classifier(SCORES, config=BERT | {"num_labels": 1}, **FIXED),
    "tags": Task(
        {"input_ids": {"type": "text", "words": "words", "tags": "tags"}},
        hf.BertForTokenClassification,
        BERT | {"num_labels": 3},
        collator=lambda tokenizer, model: hf.DataCollatorForTokenClassification(tokenizer),
    ),
    "T5": Task(
        {"input_ids": QUESTION | {"target": "answer"}},
        hf.T5ForConditionalGeneration,
        T5 | {"decoder_start_token_id": 0},
        collator=hf.DataCollatorForSeq2Seq,
        **SEQ2SEQ,
    ),
    "Whisper": Task(
        {"input_features": {"type": "audio", "column": "path", "log_mel": {"preset": "whisper"}}, "labels": ANSWER},
        hf.WhisperForConditionalGeneration,
        WHISPER,
        **SEQ2SEQ,
    ),
    "wav2vec2": wav2vec2(),
    "SFT": causal(SFT_CHAT, **SFT),
    "packed SFT": causal(SFT_CHAT, spec=PACK, **SFT),
    "DPO": dpo(),
    "DPO of a fixed shape": dpo(**FIXED),
    "KTO": causal(
        {"pair": {"type": "preference", "prompt": "prompt", "completion": "completion", "label": "label"}},
        ours=our_trl.ShardsKTOTrainer,
        arguments=trl.KTOConfig,
        columns=("prompt", "completion", "label"),
    ),
    "reward": Task(
        PAIRS,
        hf.LlamaForSequenceClassification,
        LLAMA | {"num_labels": 1},
        our_trl.ShardsRewardTrainer,
        trl.RewardConfig,
        columns=PAIRED,
    ),
}
