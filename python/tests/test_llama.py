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
    assert_close(found[0], found[1], 1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sparse_decoding_equals_the_whole_sequence(device: str, cache: str) -> None:
    (sparse, dense), ids = models(device, 16), torch.randint(3, 99, (2, 40), device=device)
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    decoded = sparse.generate(ids, max_new_tokens=3, cache_implementation=cache, **options)
    whole, unselected = (model(decoded.sequences[:, :-1]).logits for model in (sparse, dense))
    assert_close([torch.stack(decoded.logits, 1), whole[:, :16]], [whole[:, 39:], unselected[:, :16]], 1e-4)
    assert not torch.allclose(whole, unselected, atol=0.01)
