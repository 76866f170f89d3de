#!/usr/bin/env python3
"""Writes gpt2_tiny/ for gpt2_test.c: a tiny random model with a tokenizer, and what transformers makes of them."""

import json
from pathlib import Path

import torch
from against_transformers import PROMPT, SAMPLE, fine_tune, load_model, logits_of
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.convert_slow_tokenizer import bytes_to_unicode

FOLDER = Path(__file__).resolve().parent / "gpt2_tiny"
SHORT_TEXT = "Zoë's café isn't   in São Paulo"
POSITIONS = 48


def write_tokenizer() -> int:
    """Returns the number of tokens."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([SAMPLE, "a" * 16], 400, min_frequency=2, special_tokens=["<|endoftext|>"])
    bpe.save_model(str(FOLDER))
    bpe.save(str(FOLDER / "tokenizer.json"), pretty=False)
    return bpe.get_vocab_size()


def write_model(vocabulary: int) -> None:
    """Laid out as the published files are: without a prefix, and with the causal masks."""
    sizes = {"vocab_size": vocabulary, "n_positions": POSITIONS, "n_embd": 12, "n_layer": 2, "n_head": 3, "n_inner": 20}
    config = {"model_type": "gpt2", **sizes, "bos_token_id": 0, "eos_token_id": 0}
    (FOLDER / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config.from_pretrained(FOLDER)).transformer
    tensors = {name: x + 0.4 * torch.randn_like(x) for name, x in model.state_dict().items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4).tril()
    save_file(tensors, FOLDER / "model.safetensors", {"format": "pt"})


def write_expectations() -> None:
    model, tokenizer = load_model(FOLDER), AutoTokenizer.from_pretrained(FOLDER)
    ids = tokenizer.encode(SAMPLE)
    (FOLDER / "sample.txt").write_text(SAMPLE, encoding="utf-8")
    (FOLDER / "sample.ids").write_text(" ".join(map(str, ids)) + "\n")

    # As bytes, since a random model's are no UTF-8.
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    drawn = model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=False, max_new_tokens=24)[0]
    spelled = "".join(tokenizer.convert_ids_to_tokens(drawn.tolist(), skip_special_tokens=True))
    (FOLDER / "greedy.bin").write_bytes(bytes(byte_of[character] for character in spelled) + b"\n")

    short = tokenizer.encode(SHORT_TEXT)[:-1]
    windows = [ids[start : start + POSITIONS + 1] for start in range(0, len(ids) - 1, POSITIONS)]
    cost = sum(cross_entropy(logits_of(model, w[:-1]), torch.tensor(w[1:]), reduction="sum") for w in windows)
    expected = {"logits": logits_of(model, short), "loss": cost / (len(ids) - 1)}
    expected["losses"] = torch.tensor(fine_tune(model, ids, context=24, rate=0.01))
    expected["trained_logits"] = logits_of(model, short)[-1].clone()
    save_file(expected, FOLDER / "expected.safetensors")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    write_model(write_tokenizer())
    write_expectations()


if __name__ == "__main__":
    main()
