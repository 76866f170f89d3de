#!/usr/bin/env python3
"""Compares build/lm with transformers, in f32 on the CPU, on models of the Llama family.

    python3 tests/examples/lm/llama_against_transformers.py [DIR]...

Without a folder it has transformers write tiny random ones, for each variant. It checks token ids, logits, greedy text
and ten fine-tuning steps, and that transformers loads what `train`, `train --lora` and `sparsify` save.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from tiny import TEXT, greedy_bytes, write_folders
from transformers import PreTrainedTokenizerFast

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpt2"))
from against_transformers import PROMPT, TOLERANCE, Comparison, awkward_text, load_model, logits_of


class LlamaComparison(Comparison):
    # For a folder that names GPT2Tokenizer, AutoTokenizer puts GPT-2's pattern in place of the folder's own.
    tokenizer_class = PreTrainedTokenizerFast

    def token_ids(self) -> None:
        text = TEXT + awkward_text(20000)
        want = self.tokenizer.encode(text, verbose=False)
        got = [int(word) for word in self.run("tokenize", "--model", self.folder, "--text", "-", text=text).split()]
        self.report(got == want, f"{len(want)} token ids")

    def greedy(self) -> None:
        got = self.run("generate", "--device", "cpu", "--model", self.folder, "--greedy", "--tokens", "24", PROMPT)
        self.report(got == greedy_bytes(self.model, self.tokenizer).decode(errors="replace"), f"greedy text: {got!r}")

    def save(self, command: str, flags: str) -> Path:
        out = self.scratch / "saved"
        files = ["--model", str(self.folder), "--text", "-", "--out", str(out)]
        self.run(command, "--device", "cpu", "--save-every", "0", "--steps", "2", *files, *flags.split(), text=TEXT)
        return out

    def adapters(self) -> None:
        out = self.save("train", "--lora 2 --context 16 --batch 1 --pack --recompute")
        self.predictions(out, load_model(out), "after --lora, the")

    def selectors(self) -> None:
        out = self.save("sparsify", "--context 32 --topk 12 --held-out-tokens 33")
        ids = self.ids[:32]
        error = torch.dist(logits_of(load_model(out), ids), logits_of(self.model, ids), torch.inf).item()
        self.report(error <= TOLERANCE, f"after sparsify, transformers has the dense model: off by at most {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*", help="a download of HuggingFaceTB/SmolLM2-135M-Instruct, say")
    parser.add_argument("--program", type=Path, default=Path(__file__).resolve().parents[3] / "build" / "lm")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for folder in args.folders or write_folders(Path(scratch) / "tiny", positions=512):
            print(folder.name)
            comparison = LlamaComparison(args.program.resolve(), folder, Path(scratch), TEXT)
            comparison.token_ids()
            comparison.predictions(folder, comparison.model, "the model's")
            comparison.greedy()
            comparison.adapters()
            comparison.selectors()
            comparison.training()
            failed |= comparison.failed
    sys.exit(failed)


if __name__ == "__main__":
    main()
