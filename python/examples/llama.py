"""Runs a Llama of transformers on spool's attention, dense or sparse, and compares it with the model's own.

python3 python/examples/llama.py HuggingFaceTB/SmolLM2-135M-Instruct README.md --topk 256
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import sdpa_mask

import spool_torch


def use_spool(model: Any, topk: int | None = None) -> None:
    """With a `topk`, each query attends to that many keys: the first few, the latest, and the best of the rest."""

    def attend(
        _: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scaling: float,
        dropout: float = 0,
        **__: Any,
    ) -> tuple[Tensor, None]:
        if mask is None and q.shape[2] > 1:  # a static cache is longer than its first tokens
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        if topk is None:
            out = spool_torch.attention(q, k, v, mask=mask, causal=mask is None, scale=scaling, dropout=dropout)
            return out.transpose(1, 2), None
        # With no selector trained, a key's score is the sum of its logits over the heads.
        sq = q.unflatten(1, (k.shape[1], -1)).sum(2).transpose(1, 2).flatten(2)
        sk = k.transpose(1, 2).flatten(2)
        options: dict[str, Any] = {"causal": True}
        if mask is not None:  # padding at either end, or packed documents: a row's keys are one run
            start = mask[:, 0].byte().argmax(-1)
            options = {"key_start": start, "key_end": start + mask[:, 0].sum(-1)}
        out = spool_torch.sparse_attention(
            q, k, v, topk=topk, sq=sq, sk=sk, scale=scaling, sinks=topk // 16, recent=topk // 4, **options
        )
        return out, None

    name = f"spool_{topk or 'dense'}"
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    model.set_attn_implementation(name)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("text", type=Path, help="a file, on whose first tokens the perplexity is measured")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--topk", type=int, default=256)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.text.read_text(), return_tensors="pt").input_ids[:, : arguments.tokens].to(device)

    print(f"its own attention: perplexity {model(ids, labels=ids).loss.exp():.3f}")
    for topk in None, arguments.topk:
        use_spool(model, topk)
        print(f"spool, top {topk or 'all'}: perplexity {model(ids, labels=ids).loss.exp():.3f}")


if __name__ == "__main__":
    main()
