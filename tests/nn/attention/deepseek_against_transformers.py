#!/usr/bin/env python3
"""Reproduces a small, randomly initialised DeepSeek-V3.2 attention layer of transformers, on a left-padded batch.

PyTorch does the Linears and norms. spool, through build/replay, does the rotary positions, the selection and the
attention, in the latent form where all heads share one row as key and value. Needs torch and transformers 5.17.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention, DeepseekV32RotaryEmbedding

TOKENS, PADS, HIDDEN, TOPK = 150, [0, 37], 96, 24
HEADS, LATENT, PLAIN, ROTATED, VALUE = 8, 48, 24, 16, 20
INDEX_HEADS, INDEX_WIDTH = 16, 32
TOLERANCE = 1e-4

Tensors = dict[str, Tensor]
Replay = Callable[[dict[str, Any], Tensors], Tensors]


def replay_with(program: Path, device: str) -> Replay:
    def replay(attributes: dict[str, Any], tensors: Tensors) -> Tensors:
        with tempfile.TemporaryDirectory() as name:
            case, results = Path(name, "case.safetensors"), Path(name, "results")
            copies = {key: x.detach().contiguous().clone() for key, x in tensors.items()}
            save_file(copies, case, {key: str(value) for key, value in attributes.items()})
            subprocess.run([program, "--device", device, results, case], check=True)
            if (results / "case.error").exists():
                sys.exit((results / "case.error").read_text())
            return load_file(results / case.name)

    return replay


def call(replay: Replay, attributes: dict[str, Any], constants: Tensors, **inputs: Tensor) -> Tensor:
    """One of spool's ops, with its own backward pass, on PyTorch's tape."""

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(*_: object) -> Tensor:
            return replay(attributes, constants | inputs)["out"].float()

        @staticmethod
        def backward(_: object, upstream: Tensor) -> tuple[Tensor, ...]:
            results = replay(attributes, constants | inputs | {"upstream": upstream})
            return tuple(results["grad." + name].float() for name in inputs)

    return Op.apply(*inputs.values())


def spool_layer(replay: Replay, layer: Any, x: Tensor, angles: Tensors, key_start: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's output, and the selected keys."""

    def rotated(x: Tensor, interleaved: bool) -> Tensor:
        return call(replay, {"op": "rotary", "interleaved": int(interleaved)}, angles, x=x)

    def by_head(x: Tensor, heads: int) -> Tensor:
        return x.unflatten(-1, (heads, -1)).transpose(1, 2)

    low_rank_q = layer.q_a_layernorm(layer.q_a_proj(x))
    # The indexer rotates its first features and spool the last, so both factors are rolled alike.
    indexer = layer.indexer
    sq = by_head(indexer.wq_b(low_rank_q), INDEX_HEADS).roll(-ROTATED, -1)
    sk = indexer.k_norm(indexer.wk(x)).roll(-ROTATED, -1)
    selector = {"sq": rotated(sq, False).transpose(1, 2), "sk": rotated(sk, False), "sw": indexer.weights_proj(x)}

    # kv_b_proj would expand the latent row for each head. Its key half goes into q, and its value half comes last.
    to_key, to_value = layer.kv_b_proj.weight.view(HEADS, -1, LATENT).split([PLAIN, VALUE], 1)
    q = by_head(layer.q_b_proj(low_rank_q), HEADS)
    q = rotated(torch.cat([q[..., :PLAIN] @ to_key, q[..., PLAIN:]], -1), True)
    latent, tail = layer.kv_a_proj_with_mqa(x).split([LATENT, ROTATED], -1)
    k = rotated(torch.cat([layer.kv_a_layernorm(latent), tail], -1)[:, None], True)

    options = {"topk": TOPK, "causal": 1, "scale": layer.scaling}
    constants = selector | {"key_start": key_start}
    mixed = call(replay, {"op": "dsa_attention", "value_width": LATENT} | options, constants, q=q, k=k)
    selected = replay({"op": "dsa_weights"} | options, constants | {"q": q, "k": k, "v": k})["out1"]
    return layer.o_proj((by_head(mixed, HEADS) @ to_value.mT).transpose(1, 2).flatten(2)), selected


def small_config() -> DeepseekV32Config:
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
    return DeepseekV32Config(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=40,
        kv_lora_rank=LATENT,
        qk_nope_head_dim=PLAIN,
        qk_rope_head_dim=ROTATED,
        v_head_dim=VALUE,
        index_n_heads=INDEX_HEADS,
        index_head_dim=INDEX_WIDTH,
        index_topk=TOPK,
        max_position_embeddings=163840,
        rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
        attn_implementation="eager",
    )


def as_mask(indices: Tensor) -> Tensor:
    return torch.zeros(len(PADS), TOKENS, 1 + TOKENS, dtype=torch.bool).scatter(-1, indices.long() + 1, True)[..., 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replay", type=Path, help="build/replay")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    config = small_config()
    layer, rotary = DeepseekV32Attention(config, 0), DeepseekV32RotaryEmbedding(config)
    x = torch.randn(len(PADS), TOKENS, HIDDEN, requires_grad=True)
    key_start, place = torch.tensor(PADS)[:, None], torch.arange(TOKENS)
    positions, is_token = (place - key_start).clamp(min=0), place >= key_start
    seen = (place <= place[:, None]) & is_token[:, None]

    their_keys: list[Tensor] = []
    layer.indexer.register_forward_hook(lambda _module, _inputs, indices: their_keys.append(indices))
    mask = torch.where(seen, 0, torch.finfo(x.dtype).min)[:, None]
    theirs = layer(x, rotary(x, positions), mask)[0]
    angles = {"positions": positions, "frequencies": rotary.inv_freq}
    ours, our_keys = spool_layer(replay_with(arguments.replay.resolve(), arguments.device), layer, x, angles, key_start)

    # transformers fills a short row's list with hidden keys, and gives a pad any output.
    differing = int((as_mask(our_keys) != as_mask(their_keys[0]) & seen).any(-1).sum())
    print(f"queries that select other keys: {differing} of {is_token.numel()}")
    leaves = {"x": x} | {name: weight for name, weight in layer.named_parameters() if "indexer" not in name}
    upstream = torch.randn_like(theirs) * is_token[..., None]
    got, want = ([out[is_token], *torch.autograd.grad(out, [*leaves.values()], upstream)] for out in (ours, theirs))
    errors = [float(((a - b).abs().max() / b.abs().max()).detach()) for a, b in zip(got, want, strict=True)]
    for name, error in zip(["the output", *(f"the gradient of {name}" for name in leaves)], errors, strict=True):
        print(f"{name}: off by {error:.1e}")
    if differing or not all(error <= TOLERANCE for error in errors):
        sys.exit("spool and transformers differ")


if __name__ == "__main__":
    main()
