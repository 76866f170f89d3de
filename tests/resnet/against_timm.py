"""Runs the published timm/resnet18.a1_in1k through build/resnet, and compares its logits with PyTorch's."""

import argparse
import subprocess
import sys
import tempfile

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

LIMIT = 1e-4


def pictures(count: int, height: int, width: int) -> torch.Tensor:
    """Noise at all scales, as in a photograph, and about as strong as ImageNet's normalised pixels."""
    octaves = [torch.randn(count, 3, side, side) for side in (2, 4, 8, 16, 32, 64, 128)]
    return (
        torch.stack([torch.nn.functional.interpolate(x, (height, width), mode="bilinear") for x in octaves]).sum(0) / 2
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="build/resnet")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--weights", help="its model.safetensors; by default it is downloaded")
    arguments = parser.parse_args()
    weights = arguments.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = timm.create_model("resnet18").eval()
    model.load_state_dict(load_file(weights))
    torch.manual_seed(0)
    errors = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for shape in (4, 224, 224), (1, 161, 97):
            images = pictures(*shape)
            np.save(f"{folder}/images.npy", images.numpy())
            command = [arguments.program, arguments.device, weights, f"{folder}/images.npy", f"{folder}/logits.npy"]
            subprocess.run(command, check=True)
            want = model(images).numpy()
            errors.append(np.abs(np.load(f"{folder}/logits.npy") - want).max())
            print(f"{list(images.shape)}: logits up to {np.abs(want).max():.1f} differ by at most {errors[-1]:.1e}")
    if not all(error <= LIMIT for error in errors):
        sys.exit(f"The limit is {LIMIT}.")


if __name__ == "__main__":
    main()
