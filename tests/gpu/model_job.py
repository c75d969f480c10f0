"""A packed language model on a GPU, for test_models.py: `python -m tests.gpu.model_job FOLDER JOB`."""

import json
import sys
from pathlib import Path

import torch
import transformers
from torch.nn.attention.varlen import varlen_attn
from transformers import modeling_flash_attention_utils as flash

from etl.integrations.huggingface import Shards, ShardsTrainer
from etl.torch import Loader
from tests.reader.model_job import loss_and_gradient

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(attention):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50_000, initializer_range=0.05, **SIZES))
    model.config._attn_implementation = attention
    return model


def flash_from_torch():
    """Give transformers the FlashAttention kernel that comes with PyTorch, in place of the package flash-attn's."""

    def whole(q, k, v, causal, softmax_scale=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": causal, "scale": softmax_scale}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale=None):
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return varlen_attn(q, k, v, *bounds, scale=softmax_scale, window_size=(-1, 0 if causal else -1))

    flash._lazy_imports = lambda *_, **__: (whole, varlen, None, flash._pad_input, flash._unpad_input)


def packed(folder):
    """How far the loss and gradient of all packs on the GPU are from those of each document alone on the CPU."""
    documents = [torch.tensor([ids]) for ids in json.loads((folder / "documents.json").read_text())]
    labels, model = sum(ids.numel() - 1 for ids in documents), llama("eager")
    alone = loss_and_gradient(model, (model(ids, labels=ids).loss * (ids.numel() - 1) / labels for ids in documents))
    loaders = {"default": {}, "fixed": {"fixed_shape": True}, "bare": {"attention_arguments": False}}
    gaps = {}
    for attention in ("eager", "sdpa", "flex_attention", "flash_attention_2"):
        for dtype in ("bfloat16",) if "flash" in attention else ("float32", "bfloat16"):
            model = llama(attention).to("cuda", getattr(torch, dtype))
            for kind, options in loaders.items():
                [batch] = Loader(folder / "packed", batch_size=32, device="cuda", **options)
                found = loss_and_gradient(model, [model(**batch).loss]).cpu()
                gaps[f"{attention} {dtype} {kind}"] = {
                    "loss": abs(found[0] / alone[0] - 1).item(),
                    "gradient": ((found - alone)[1:].norm() / alone[1:].norm()).item(),
                }
    return gaps


def trained(folder, name, attention="sdpa", resume=None, options=None, **settings):
    """The loss of each step, and then that of an evaluation."""
    common = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 8, "save_steps": 3}
    quiet = {"logging_steps": 1, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder / name, learning_rate=1e-3, **common, **quiet, **settings)
    shards = Shards(folder / "packed", **(options or {}))
    trainer = ShardsTrainer(model=llama(attention), args=arguments, train_dataset=shards, eval_dataset=shards)
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert trainer.model.device.type == ("cpu" if arguments.use_cpu else "cuda")
    return [*losses, trainer.evaluate()["eval_loss"]]


def on_cpu(folder):
    return trained(folder, "cpu", use_cpu=True)


def float32(folder):
    return {
        "plain": trained(folder, "plain"),
        "resumed": trained(folder, "resumed", resume="plain/checkpoint-3"),
        "copied ahead": trained(folder, "ahead", options={"device": "cuda", "fixed_shape": True}),
    }


def bfloat16(folder):
    return {
        "sdpa": trained(folder, "sdpa", bf16=True),
        "flash": trained(folder, "flash", "flash_attention_2", options={"fixed_shape": True}, bf16=True),
    }


if __name__ == "__main__":
    flash_from_torch()
    # accelerate keeps one device and one precision for a process.
    jobs = {job.__name__: job for job in (packed, on_cpu, float32, bfloat16)}
    print(json.dumps(jobs[sys.argv[2]](Path(sys.argv[1]))))
