#!/usr/bin/env python3
"""Writes tiny/ for lm_test.c: random models of the Llama family, and what transformers makes of them."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors
from torch.nn.functional import cross_entropy, linear
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpt2"))
from against_transformers import PROMPT, SAMPLE, fine_tune, load_model, logits_of, take_steps

HERE = Path(__file__).resolve().parent
END = "<|endoftext|>"
# NFC composes, reorders, replaces and lengthens these, and leaves the Hindi and the Thai as they are.
NOT_COMPOSED = " cafe\u0301 a\u0307\u0323 \u1112\u1161\u11ab \u212b \u0958 हिन्दी น้ำ"
TEXT = SAMPLE + " 1234567 the  12 zebra" + NOT_COMPOSED
SHORT_TEXT = "Zoë's café isn't   in São Paulo, and we've paid 12,345.67 for it"
DOCUMENTS = ["The meaning of life is", "a", "we've paid 12,345.67 for it, and they'd like crème brûlée", "Zoë's café"]
SIZES = {"vocab_size": 320, "hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "eos_token_id": [0, 7], "rope_theta": 100.0},
    "biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "qwen2": {"model_type": "qwen2", "rms_norm_eps": 0.01, "sliding_window": 4},
}
ORIGINAL = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, **ORIGINAL}
# Other configs for the weights of "llama".
VARIANTS: dict[str, dict[str, Any]] = {
    "linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3": {
        "rope_theta": 20.0,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
        | ORIGINAL,
    },
    "yarn": {"rope_parameters": YARN},
    "yarn_tuned": {
        "rope_parameters": YARN
        | {"beta_fast": 2, "beta_slow": 0.2, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}
    },
    "yarn_scaled": {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 0.7}},
    "mistral": {"model_type": "mistral", "sliding_window": None},
}
SELECTORS = {
    "tokens": {"width": 8, "key_block": 1, "topk": 9, "recent": 3, "sinks": 2},
    "blocks": {"width": 4, "key_block": 4, "topk": 4, "recent": 1, "sinks": 1},
}


def write_tokenizer(name: str, folder: Path) -> None:
    """Those of Llama 3, SmolLM2 and Qwen2 in kind, with the tokens of the tiny GPT-2 and a few more."""
    description = json.loads((HERE.parent / "gpt2/gpt2_tiny/tokenizer.json").read_text())
    model = description["model"]
    for token in ["12", "123", "Ġ12", "Ġzebra"]:
        model["vocab"][token] = len(model["vocab"])
    model["merges"] += [["1", "2"], ["12", "3"], ["Ġ", "12"]]
    model["ignore_merges"] = name == "llama"
    tokenizer = Tokenizer.from_str(json.dumps(description))
    pattern = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|") if name == "llama" else PRETOKENIZE_REGEX
    first = pre_tokenizers.Digits(True) if name == "biased" else pre_tokenizers.Split(Regex(pattern), "isolated")
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == "biased")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, last])
    if name == "llama":
        template = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    if name == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "Qwen2Tokenizer" if name == "qwen2" else "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")


def write_model(name: str, folder: Path, sizes: dict[str, int]) -> None:
    """Qwen2 is in bf16 and in shards, and has a repetition penalty."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes | MODELS[name]))
    for parameter in model.parameters():
        parameter.data += 0.4 * torch.randn_like(parameter)
    if name == "qwen2":
        model.generation_config.repetition_penalty = 1.5
        model.bfloat16().save_pretrained(folder, max_shard_size="12KB")
    else:
        model.save_pretrained(folder)
    write_tokenizer(name, folder)


def write_folders(root: Path, positions: int) -> list[Path]:
    """One for each model and each variant."""
    sizes = SIZES | {"max_position_embeddings": positions}
    for name in MODELS:
        write_model(name, root / name, sizes)
    for name, changes in VARIANTS.items():
        config = {"model_type": "llama", **sizes, "tie_word_embeddings": True, **changes}
        shutil.copytree(root / "llama", root / name)
        (root / name / "config.json").write_text(json.dumps(config) + "\n")
    return [root / name for name in (*MODELS, *VARIANTS)]


def greedy_bytes(model: Any, tokenizer: Any) -> bytes:
    """As bytes, since a random model's are no UTF-8. It draws only ids that the tokenizer has."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    prompt, unused = tokenizer(PROMPT, return_tensors="pt"), list(range(len(tokenizer), model.config.vocab_size))
    drawn = model.generate(**prompt, do_sample=False, max_new_tokens=24, suppress_tokens=unused, use_cache=False)[0]
    new, ends = drawn[prompt["input_ids"].shape[1] :].tolist(), model.generation_config.eos_token_id
    spelled = tokenizer.convert_ids_to_tokens([i for i in new if i not in (ends if isinstance(ends, list) else [ends])])
    return PROMPT.encode() + bytes(byte_of[character] for character in "".join(spelled)) + b"\n"


def packed_losses(model: Any, ids: list[int], context: int) -> list[float]:
    """Of steps on all the text, with each document, and each piece of a long one, run alone."""
    ends = [i + 1 for i, token in enumerate(ids) if token in model.config.eos_token_id]
    documents = [ids[start:end] for start, end in zip([0, *ends], [*ends, len(ids)], strict=True)]
    pieces = [torch.tensor(d[i : i + context + 1]) for d in documents for i in range(0, len(d) - 1, context)]

    def loss(_: int) -> torch.Tensor:
        logits = torch.cat([model(piece[None, :-1]).logits[0] for piece in pieces])
        return cross_entropy(logits, torch.cat([piece[1:] for piece in pieces]))

    return take_steps(model, loss, rate=0.01)


def selected_keys(x: torch.Tensor, weights: dict[str, torch.Tensor], config: dict[str, int]) -> torch.Tensor:
    """x [N, width] -> bool [N, N]."""
    places, size = torch.arange(len(x)), config["key_block"]
    turns = torch.exp(1j * places[:, None] * weights["frequencies"])
    q, k = (linear(x, weights[f"{name}_score.weight"], weights[f"{name}_score.bias"]) for name in "qk")
    q, k = (torch.complex(*y.chunk(2, -1)) * turns for y in (q, k))
    means = torch.stack([block.mean(0) for block in k.split(size)])
    scores = (q @ means.conj().T).real
    blocks, own = torch.arange(len(means)), places[:, None] // size
    scores[(blocks < config["sinks"]) | (blocks > own - config["recent"])] = torch.inf
    scores[blocks > own] = -torch.inf
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : config["topk"]]
    return torch.zeros_like(scores).scatter(1, best, 1).bool()[:, places // size].tril()


def restrict_attention(model: Any, masks: list[Any]) -> Any:
    """Each layer sees the keys that its function of x [N, width] gives."""

    def replace_mask(keys_for: Any, _: Any, args: Any, options: dict[str, Any]) -> Any:
        return args, options | {"attention_mask": keys_for(options["hidden_states"][0])[None, None]}

    for layer, keys_for in zip(model.model.layers, masks, strict=True):
        layer.self_attn.register_forward_pre_hook(partial(replace_mask, keys_for), with_kwargs=True)
    return model


def with_random_selectors(model: Any, config: dict[str, int], path: Path) -> Any:
    torch.manual_seed(1)
    layers = []
    for _ in model.model.layers:
        weights = {"frequencies": torch.rand(config["width"] // 2)}
        for name in "qk":
            weights[f"{name}_score.weight"] = torch.randn(config["width"], model.config.hidden_size)
            weights[f"{name}_score.bias"] = torch.randn(config["width"])
        layers.append(weights)
    tensors = {f"{i}.{name}": x for i, weights in enumerate(layers) for name, x in weights.items()}
    save_file(tensors, path, {"selector": json.dumps(config)})
    return restrict_attention(model, [partial(selected_keys, weights=weights, config=config) for weights in layers])


def window_of_nine(x: torch.Tensor) -> torch.Tensor:
    places = torch.arange(len(x))
    return ((places < 4) | (places > places[:, None] - 5)).tril()


def main() -> None:
    root = HERE / "tiny"
    shutil.rmtree(root, ignore_errors=True)
    expected = {}
    for folder in write_folders(root, positions=64):
        model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
        expected[folder.name] = logits_of(model, tokenizer.encode(SHORT_TEXT)[:-1])[-1].clone()
        if folder.name in VARIANTS:
            (folder / "config.json").rename(root / f"{folder.name}.json")
            shutil.rmtree(folder)
            continue
        ids = tokenizer.encode(TEXT)
        (root / f"{folder.name}.ids").write_text(" ".join(map(str, ids)) + "\n")
        (root / f"{folder.name}.greedy").write_bytes(greedy_bytes(model, tokenizer))
        expected[f"{folder.name}.losses"] = torch.tensor(fine_tune(model, ids, context=24, rate=0.01))

    folder = root / "llama"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    short = tokenizer.encode(SHORT_TEXT)[:-1]
    (root / "sample.txt").write_text(TEXT, encoding="utf-8")
    (root / "documents.txt").write_text(END.join(DOCUMENTS), encoding="utf-8")
    expected["packed.losses"] = torch.tensor(
        packed_losses(load_model(folder), tokenizer.encode(END.join(DOCUMENTS)), 24)
    )
    expected["window"] = logits_of(restrict_attention(load_model(folder), [window_of_nine] * 2), short)[-1].clone()
    for name, config in SELECTORS.items():
        model = with_random_selectors(load_model(folder), config, root / f"{name}.safetensors")
        expected[name] = logits_of(model, short)[-1].clone()
        (root / f"{name}.greedy").write_bytes(greedy_bytes(model, tokenizer))
    save_file(expected, root / "expected.safetensors")


if __name__ == "__main__":
    main()
