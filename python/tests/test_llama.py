"""The example, on a tiny random Llama, against transformers' own attention."""

import copy
from typing import Any

import pytest
import torch
from support import assert_close

transformers = pytest.importorskip("transformers")


def models(device: str, topk: int | None) -> tuple[Any, Any]:
    from llama import use_spool

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=2, initializer_range=0.2, pad_token_id=0, **sizes
    )
    theirs = transformers.LlamaForCausalLM(config).to(device)
    ours = copy.deepcopy(theirs)
    use_spool(ours, topk)
    return ours, theirs


@pytest.mark.parametrize("topk", [None, 64])
@pytest.mark.parametrize("padding", [0, 7])
def test_training_and_generating_match(device: str, topk: int | None, padding: int) -> None:
    ids, found = torch.randint(3, 99, (2, 20), device=device), []
    ids[0, :padding] = 0
    for model in models(device, topk):
        logits = model(ids, attention_mask=ids > 0).logits[ids > 0]
        logits.square().mean().backward()
        text = model.generate(ids, attention_mask=ids > 0, max_new_tokens=6, do_sample=False)
        found.append([logits, text, *(p.grad for p in model.parameters())])
    assert_close(*found, 1e-4)


def test_sparse_decoding_equals_the_whole_sequence(device: str) -> None:
    (sparse, dense), ids = models(device, 16), torch.randint(3, 99, (2, 40), device=device)
    whole = sparse(ids).logits
    last = sparse(ids[:, -1:], past_key_values=sparse(ids[:, :-1]).past_key_values).logits
    assert_close([last, whole[:, :16]], [whole[:, -1:], dense(ids).logits[:, :16]], 1e-4)
    assert not torch.allclose(whole, dense(ids).logits, atol=0.01)
