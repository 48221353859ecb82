"""Renames the weights of a GPT-2 checkpoint, and checks with `tensordict diff` that none is lost.

Run it with: python docs/examples/convert_checkpoint.py [SOURCE.safetensors TARGET.safetensors]
Without arguments it converts a small model that it makes itself.
"""

import sys
import tempfile
from pathlib import Path

import torch

from tensordict import KeyPattern, TensorDict, from_safetensors, to_safetensors
from tensordict_consolidate.cli import main as tensordict_command

SCHEME = {
    "transformer.wte": "embed.tokens",
    "transformer.wpe": "embed.positions",
    "transformer.h.{n}.ln_1": "blocks.{n}.attn_norm",
    "transformer.h.{n}.attn": "blocks.{n}.self_attn",
    "transformer.h.{n}.ln_2": "blocks.{n}.mlp_norm",
    "transformer.h.{n}.mlp.c_fc": "blocks.{n}.mlp.up",
    "transformer.h.{n}.mlp.c_proj": "blocks.{n}.mlp.down",
    "transformer.ln_f": "norm",
}
FORWARD = {KeyPattern(old): KeyPattern(new) for old, new in SCHEME.items()}
BACKWARD = {new: old for old, new in FORWARD.items()}


def write_small_model(path: Path) -> None:
    inner = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    layers = ["wte", "wpe", "ln_f", *[f"h.{n}.{name}" for n in range(2) for name in inner]]
    weights = TensorDict({f"transformer.{name}.weight": torch.randn(4, 4) for name in layers})
    to_safetensors(weights.unflatten_keys(), path)


def convert(source: Path, target: Path, moves: dict[KeyPattern, KeyPattern]) -> TensorDict:
    # A rule that matches nothing, or two weights that would share a name, raise here.
    weights = from_safetensors(source).rename_keys(moves)
    to_safetensors(weights, target)
    return weights


def main(paths: list[str]) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if paths:
            source, target = map(Path, paths)
        else:
            source, target = folder / "gpt2.safetensors", folder / "renamed.safetensors"
            write_small_model(source)

        weights = convert(source, target, FORWARD)
        print(f"{len(weights.keys(True, True))} tensors, now under {sorted(weights.keys())}")

        # Renamed back, the new file has to hold exactly what the old one does.
        convert(target, folder / "back.safetensors", BACKWARD)
        return tensordict_command(["diff", str(source), str(folder / "back.safetensors")])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
