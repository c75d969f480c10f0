"""Default batches in tiny transformers models, for test_models.py: `python -m tests.reader.model_job FOLDER`."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash

from etl.torch import Loader

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WHISPER_SIDE = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
CAUSAL = {
    "llama": transformers.LlamaConfig(**SIZES, intermediate_size=16, initializer_range=0.3),
    "gpt2": transformers.GPT2Config(**SIZES, initializer_range=0.3, bos_token_id=0, eos_token_id=0),
}


def flash_on_cpu():
    """Put plain attention in the place of the two FlashAttention kernels. The dispatch to them stays transformers'."""

    def whole(q, k, v, causal, softmax_scale=None, dropout_p=0.0):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale=None):
        assert (cu_seqlens_q.dtype, cu_seqlens_q.tolist()) == (torch.int32, cu_seqlens_k.tolist())
        assert min(max_seqlen_q, max_seqlen_k) >= cu_seqlens_q.diff().max()
        spans = [slice(*span) for span in pairwise(cu_seqlens_q.tolist()) if span[0] < span[1]]
        return torch.cat([whole(q[None, at], k[None, at], v[None, at], causal, softmax_scale)[0] for at in spans])

    flash._lazy_imports = lambda *_, **__: (whole, varlen, None, flash._pad_input, flash._unpad_input)


def loss_and_gradient(model, losses):
    model.zero_grad()
    loss = sum(losses)
    loss.backward()
    return torch.cat([loss.detach()[None], *(p.grad.flatten() for p in model.parameters() if p.grad is not None)])


def packed(folder):
    """How far the loss and gradient of one batch of all packs are from those of its documents, each run alone."""
    flash_on_cpu()
    documents = [torch.tensor([ids]) for ids in json.loads((folder / "documents.json").read_text())]
    labels = sum(ids.numel() - 1 for ids in documents)
    loaders = {
        "default": {},
        "fixed": {"fixed_shape": True, "pad_to_multiple_of": 8},
        "bare": {"attention_arguments": False},
    }
    gaps = {}
    for name, config in CAUSAL.items():
        # transformers casts float32 for FlashAttention by a linear layer's type, and GPT-2 has none.
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").double().eval()
        alone = loss_and_gradient(
            model, (model(ids, labels=ids).loss * (ids.numel() - 1) / labels for ids in documents)
        )
        for attention in ("eager", "sdpa", "flash_attention_2"):
            model.config._attn_implementation = attention
            for kind, options in loaders.items():
                [batch] = Loader(folder / "packed", batch_size=5, **options)
                found = loss_and_gradient(model, [model(**batch).loss])
                gaps[f"{name} {attention} {kind}"] = (found - alone).abs().max().item()
    return gaps


def fixed(folder):
    """How far the loss and gradient of a batch with stand-ins and more padding are from those of the plain batch."""
    bert = transformers.BertConfig(**SIZES, intermediate_size=16, num_labels=3)
    t5 = transformers.T5Config(**SIZES, d_kv=8, d_ff=16, num_decoder_layers=1, decoder_start_token_id=0)
    models = {
        "classes": transformers.BertForSequenceClassification(bert),
        "scores": transformers.BertForSequenceClassification(
            transformers.BertConfig(**SIZES, intermediate_size=16, num_labels=1)
        ),
        "tags": transformers.BertForTokenClassification(bert),
        "targets": transformers.T5ForConditionalGeneration(t5),
    }
    layers = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in WHISPER_SIDE.items()}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    whisper = transformers.WhisperConfig(vocab_size=50, d_model=8, **layers, **tokens)
    convolutions = {"conv_dim": (4,) * 7, "feat_extract_norm": "layer", "num_conv_pos_embeddings": 16}
    wav2vec2 = transformers.Wav2Vec2Config(**SIZES, intermediate_size=16, **convolutions)
    models["whisper"] = transformers.WhisperForConditionalGeneration(whisper)
    models["wav2vec2"] = transformers.Wav2Vec2ForCTC(wav2vec2)
    gaps = {}
    for name, model in models.items():
        [plain] = Loader(folder / name, batch_size=8)
        [padded] = Loader(folder / name, batch_size=8, fixed_shape=True, pad_to_multiple_of=8)
        assert (len(plain["labels"]) < len(padded["labels"])) == (name not in ("wav2vec2", "scores"))
        bare = {key: plain[key] for key in (model.main_input_name, "attention_mask", "labels") if key in plain}
        first, *others = (loss_and_gradient(model, [model.eval()(**batch).loss]) for batch in (bare, plain, padded))
        gaps[name] = max(((first - other).abs().max() / first.abs().max()).item() for other in others)
    return gaps


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({"packed": packed(Path(sys.argv[1])), "fixed": fixed(Path(sys.argv[1]))}))
