#!/usr/bin/env python3
"""Compares build/gpt2 with transformers, in f32 on the CPU. Needs torch and transformers, and a model's folder.

    python3 tests/examples/gpt2/against_transformers.py DIR

It checks token ids, logits, greedy text and ten fine-tuning steps, and that transformers loads the trained folder.
"""

import argparse
import math
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-3
STEPS, BATCH, WARMUP, WEIGHT_DECAY = 10, 2, 2, 0.1
PROMPT = "The meaning of life is"
PROSE = (
    "The ferry left the harbour a little after six, while the town was still asleep. Most of the passengers had made "
    "the crossing many times, and they went below at once to find coffee and a seat away from the doors. Anna stayed "
    "on deck. She had not seen the island for eleven years, and she wanted to know whether she would recognise it.\n\n"
    "According to the timetable the journey takes two hours, although in winter the wind often adds a third."
)
SAMPLE = (
    "Zoë's café in São Paulo isn't naïve: we've paid 12,345.67 € for crème brûlée. I'LL say they'd like it.\n"
    "Emoji 🙂🚀 👩‍👩‍👧 🇫🇷, 日本語のテキスト, Привет, مرحبا, ½ x² and e\u0301.<|endoftext|>"
    'int main(void) {\n\tfor (int i = 0; i < 10; i++) {\n        printf("%d\\n", i);   // the     spaces\n\t}\n}\n\n\n'
    "   three before, a no-break\u00a0\u00a0space, \u180e\u180e \u0085 \u2028\u3000 \x1c\x1c "
    "and three after   <|endoftext|> <|endof"
)


def awkward_text(pieces: int) -> str:
    """Random scraps of the sample, among characters from all over Unicode's older blocks."""
    rng = random.Random(0)
    blocks = [(1, 13), (14, 0x530), (0x2000, 0x20C0), (0x3000, 0x3100), (0x4E00, 0x9FA0), (0x1F300, 0x1F700)]
    parts = []
    for _ in range(pieces):
        start = rng.randrange(len(SAMPLE))
        parts += [SAMPLE[start : start + rng.randrange(20)], chr(rng.randrange(*rng.choice(blocks)))]
        parts.append(rng.choice(" \n\ta1.") * rng.choice([0, 0, 0, 1, 2, 3, 40]))
    return "".join(parts)


def load_model(folder: Path) -> Any:
    """In evaluation mode, which leaves out dropout. Every weight must come from the folder."""
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if info["missing_keys"] or info["mismatched_keys"]:
        sys.exit(f"{folder}: {info}")
    return model.eval()


def logits_of(model: Any, ids: list[int]) -> torch.Tensor:
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def greedy_text(model: Any, tokenizer: Any, tokens: int) -> str:
    ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=False, max_new_tokens=tokens)
    return tokenizer.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def take_steps(model: Any, loss_at: Callable[[int], torch.Tensor], rate: float) -> list[float]:
    """The losses of the steps that `train` makes with the flags of `training_flags`."""
    matrices, vectors = ([p for p in model.parameters() if p.ndim == axes] for axes in (2, 1))
    groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    losses = []
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate * min(1, (step + 1) / WARMUP) * (0.55 + 0.45 * math.cos(math.pi * step / STEPS))
        loss = loss_at(step)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def fine_tune(model: Any, ids: list[int], context: int, rate: float) -> list[float]:
    windows = torch.tensor(ids).unfold(0, context + 1, context)

    def loss_at(step: int) -> torch.Tensor:
        batch = windows[torch.arange(step * BATCH, (step + 1) * BATCH) % len(windows)]
        return torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())

    return take_steps(model, loss_at, rate)


def training_flags(context: int, rate: float) -> list[str]:
    sizes = f"--steps {STEPS} --batch {BATCH} --context {context} --in-order --every-step"
    return f"{sizes} --lr {rate} --warmup {WARMUP} --weight-decay {WEIGHT_DECAY}".split()


class Comparison:
    tokenizer_class: Any = AutoTokenizer

    def __init__(self, program: Path, folder: Path, scratch: Path, sample: str = SAMPLE) -> None:
        self.program, self.folder, self.scratch, self.sample = program, folder, scratch, sample
        self.model, self.tokenizer = load_model(folder), self.tokenizer_class.from_pretrained(folder)
        self.ids: list[int] = self.tokenizer.encode(sample)
        self.failed = False

    def run(self, *arguments: str | Path, text: str = "") -> str:
        done = subprocess.run([self.program, *arguments], input=text.encode(), stdout=subprocess.PIPE, check=False)
        if done.returncode:
            sys.exit(f"{self.program.name} {arguments[0]} ended with status {done.returncode}")
        return done.stdout.decode(errors="replace")

    def report(self, ok: bool, what: str) -> None:
        print("ok  " if ok else "FAIL", what, flush=True)
        self.failed |= not ok

    def token_ids(self) -> None:
        text = SAMPLE + awkward_text(20000)
        want = self.tokenizer.encode(text, verbose=False)
        for names in (["tokenizer.json"], ["vocab.json", "merges.txt"]):
            if all((self.folder / name).exists() for name in names):
                alone = Path(tempfile.mkdtemp(dir=self.scratch))
                for name in names:
                    shutil.copy(self.folder / name, alone)
                got = [int(word) for word in self.run("tokenize", "--model", alone, "--text", "-", text=text).split()]
                self.report(got == want, f"{len(want)} token ids, from {' and '.join(names)}")

    def logits(self, folder: Path, model: Any, text: str) -> tuple[torch.Tensor, torch.Tensor]:
        """spool's and transformers'."""
        path = self.scratch / "logits.safetensors"
        self.run("score", "--device", "cpu", "--model", folder, "--text", "-", "--logits", path, text=text)
        return load_file(path)["logits"], logits_of(model, self.tokenizer.encode(text)[:-1])

    def predictions(self, folder: Path, model: Any, label: str) -> None:
        got, want = self.logits(folder, model, PROSE)
        error = (got - want).abs().max().item()
        self.report(error <= TOLERANCE, f"{label} logits on {len(got)} tokens of prose: off by at most {error:.1e}")
        # At some tokens of the sample, f32 rounding shifts all of GPT-2's logits together by about the tolerance; even
        # transformers' own attention kernels disagree there. A shift changes no probability, so it is only shown.
        got, want = self.logits(folder, model, self.sample)
        error, raw = (got.log_softmax(-1) - want.log_softmax(-1)).abs().max().item(), (got - want).abs().amax(-1)
        self.report(
            error <= TOLERANCE,
            f"{label} log-probabilities on {len(got)} awkward tokens: off by at most {error:.1e} "
            f"(logits: {raw.max():.1e}, and over {TOLERANCE} at {(raw > TOLERANCE).sum()} tokens)",
        )

    def greedy(self) -> None:
        got = self.run("generate", "--device", "cpu", "--model", self.folder, "--greedy", "--tokens", "30", PROMPT)
        self.report(got == greedy_text(self.model, self.tokenizer, 30) + "\n", f"greedy text: {got!r}")

    def training(self) -> None:
        context, rate, out = 32, 1e-4, self.scratch / "trained"
        files = ["--model", str(self.folder), "--text", "-", "--out", str(out)]
        log = self.run("train", "--device", "cpu", *files, *training_flags(context, rate), text=self.sample)
        got = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
        want = fine_tune(self.model, self.ids, context, rate)
        error = max(abs(a - b) for a, b in zip(got, want, strict=True))
        self.report(error <= TOLERANCE, f"{STEPS} losses, {want[0]:.4f} to {want[-1]:.4f}: off by at most {error:.1e}")
        self.predictions(out, load_model(out), "the saved model's")
        self.report(
            self.tokenizer_class.from_pretrained(out).encode(self.sample) == self.ids, "the saved tokenizer's ids"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a download of openai-community/gpt2, say")
    parser.add_argument("--program", type=Path, default=Path(__file__).resolve().parents[3] / "build" / "gpt2")
    args = parser.parse_args()
    for path in (args.folder / "config.json", args.program):
        if not path.is_file():
            parser.error(f"there is no {path}")
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args.program.resolve(), args.folder, Path(scratch))
        comparison.token_ids()
        comparison.predictions(args.folder, comparison.model, "the model's")
        comparison.greedy()
        comparison.training()
    sys.exit(comparison.failed)


if __name__ == "__main__":
    main()
