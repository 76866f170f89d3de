#!/usr/bin/env python3
"""Compares build/gpt2 with transformers on random folders that name added and end tokens in every place there is.

It checks token ids and greedy text, before and after `gpt2 train` has saved the folder. Needs torch and transformers.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

TINY = Path(__file__).parent / "gpt2_tiny"
PROGRAM = Path(__file__).resolve().parents[3] / "build" / "gpt2"
VOCABULARY = json.loads((TINY / "vocab.json").read_text())
TEXTS = ["<|endoftext|>", "<pad>", "<pad>x", "<s>", "s><", "[MASK]", "the", "cat", "at", "語", "two words", "d>"]
FILLERS = [" ", "  ", "\n", "\u3000", "\u00a0", "a", "x", "_", "1", "é", "\u0301", "½", "-", "<", "🙂"]


def flags(rng: random.Random) -> dict[str, bool]:
    return {name: rng.random() < 0.35 for name in ("lstrip", "rstrip", "single_word", "normalized")}


def named_tokens(rng: random.Random, marker: dict[str, str]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for role in rng.sample(["bos", "eos", "unk", "sep", "pad", "cls", "mask", "image"], rng.randrange(4)):
        text = rng.choice(TEXTS)
        named[f"{role}_token"] = rng.choice([text, text, None, {"content": text} | flags(rng) | marker])
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if rng.random() < 0.2:
            named[key] = rng.sample(TEXTS, 2)
    return named


def end_tokens(rng: random.Random) -> dict[str, Any]:
    ids = rng.sample(range(len(VOCABULARY)), 100)
    return rng.choice([{}, *({"eos_token_id": value} for value in (None, VOCABULARY["aaaa"], ids))])


def write_folder(rng: random.Random, folder: Path) -> None:
    shutil.copytree(TINY, folder)
    ids = {text: VOCABULARY.get(text, len(VOCABULARY) + i) for i, text in enumerate(rng.sample(TEXTS, 6))}

    def listed() -> dict[int, dict[str, Any]]:
        texts = rng.sample(list(ids), rng.randrange(6))
        return {ids[text]: {"content": text, "special": rng.random() < 0.5} | flags(rng) for text in texts}

    config, description = (json.loads((TINY / name).read_text()) for name in ("config.json", "tokenizer.json"))
    del config["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config | end_tokens(rng)))
    (folder / "tokenizer.json").unlink()
    settings = named_tokens(rng, {"__type": "AddedToken"}) | {"split_special_tokens": rng.random() < 0.1}
    any_class = rng.random() < 0.3  # the one of Llama's folders, which needs a tokenizer.json
    if any_class:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    files = {
        "tokenizer.json": description | {"added_tokens": [{"id": i} | token for i, token in listed().items()]},
        "tokenizer_config.json": settings | rng.choice([{}, {"added_tokens_decoder": listed()}]),
        "added_tokens.json": {token["content"]: i for i, token in listed().items()},
        "special_tokens_map.json": named_tokens(rng, {}),
        "generation_config.json": end_tokens(rng),
    }
    for name, content in files.items():
        if rng.random() < 0.6 or (any_class and name == "tokenizer.json"):
            (folder / name).write_text(json.dumps(content))


def gpt2(*arguments: str | Path, text: str) -> str:
    done = subprocess.run([PROGRAM, *arguments], input=text.encode(), capture_output=True, check=False)
    return (done.stderr if done.returncode else done.stdout).decode(errors="replace")


def differences(folder: Path, text: str, want: list[int]) -> list[str]:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode("oh no")])
    ids = model.generate(prompt, do_sample=False, max_new_tokens=12)[0].tolist()
    ends = model.generation_config.eos_token_id
    if ids[-1] in (ends if isinstance(ends, list) else [ends]):
        ids.pop()
    agrees = {
        "ids": gpt2("tokenize", "--model", folder, "--text", "-", text=text).split() == list(map(str, want)),
        "transformers' ids": tokenizer.encode(text) == want,
        "greedy text": gpt2("generate", "--model", folder, "--greedy", "--tokens", "12", "-", text="oh no")
        == tokenizer.decode(ids) + "\n",
    }
    return [f"{folder.name} folder: {what}" for what, same in agrees.items() if not same]


def check(seed: int, scratch: Path) -> list[str]:
    rng, given, saved = random.Random(seed), scratch / "given", scratch / "saved"
    write_folder(rng, given)
    text = "".join(rng.choice(rng.choice([TEXTS, FILLERS, FILLERS])) for _ in range(600))
    want = AutoTokenizer.from_pretrained(given).encode(text)
    gpt2("train", "--model", given, "--text", "-", "--out", saved, "--steps", "1", text="oh no, oh no")
    return differences(given, text, want) + differences(saved, text, want)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folders", type=int, default=200)
    seeds = range(parser.parse_args().folders)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    failed = 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            if found := check(seed, Path(scratch)):
                print(f"seed {seed}: {'; '.join(found)}", flush=True)
                failed += 1
    print(f"{len(seeds) - failed} of {len(seeds)} folders agree")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
