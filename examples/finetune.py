"""Fine-tune pretrained distilgpt2 through the backend, and beside it in eager mode.

Both runs have dropout, bfloat16 autocast and gradient checkpointing, and draw the same masks. It
needs torch and transformers, and downloads the model (350 MB). It uses a GPU if there is one.
On a CPU without bfloat16 instructions, torch takes about ten seconds for each step.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
NOTES = [
    "Harbour log, Monday. Fog until nine. The ferry left twenty minutes late with eleven cars.",
    "Harbour log, Tuesday. Wind from the west. The ferry left on time, and nothing was damaged.",
    "Harbour log, Wednesday. Rain all day. The ferry stayed in, and the crew painted the ramp.",
    "Harbour log, Thursday. Clear and cold. The ferry left early with a load of salt and timber.",
]


def load(device: torch.device | str) -> tuple[Any, torch.Tensor]:
    """The model, ready to train, and the notes as one row of tokens."""
    model = AutoModelForCausalLM.from_pretrained(NAME).to(device).train()
    model.activation_checkpointing_enable()  # once named gradient_checkpointing_enable
    tokens = AutoTokenizer.from_pretrained(NAME)("\n".join(NOTES), return_tensors="pt").input_ids
    return model, tokens.to(device)


def backward(forward: Callable[..., Any], tokens: torch.Tensor) -> float:
    """Add the gradients of one batch to the model's, and give the loss."""
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = forward(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item()


def train(device: torch.device | str, steps: int, backend: str | None) -> Iterator[float]:
    """The loss of each step. The batches grow, as they vary in a real data set."""
    model, tokens = load(device)
    forward = torch.compile(model, backend=backend) if backend else model  # the one line
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for step in range(steps):
        torch.manual_seed(step)
        optimizer.zero_grad()
        yield backward(forward, tokens[:, : 20 + 2 * step])
        optimizer.step()


def megabytes_saved(device: torch.device | str, backend: str | None, rows: int = 4) -> float:
    """What the transformer saves for the backward pass without checkpointing, weights aside."""
    model, tokens = load(device)
    model.activation_checkpointing_disable()
    body = torch.compile(model.transformer, backend=backend) if backend else model.transformer
    weights, sizes = {parameter.shape for parameter in model.parameters()}, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape not in weights:  # which also leaves out autocast's copies of them
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast(tokens.device.type, torch.bfloat16),
    ):
        body(tokens.repeat(rows, 1), use_cache=False)
    return sum(sizes.values()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    runs = [list(train(arguments.device, arguments.steps, b)) for b in (None, "cudnn_act")]
    print("step  eager mode  cudnn_act")
    for step, (eager, compiled) in enumerate(zip(*runs, strict=True), 1):
        print(f"{step:4}{eager:12.4f}{compiled:11.4f}")
    eager, compiled = (megabytes_saved(arguments.device, b) for b in (None, "cudnn_act"))
    print(
        f"Without checkpointing, eager mode holds {eager:.0f} MB of activations for a batch of 4."
    )
    print(f"cudnn_act holds {compiled:.0f} MB, which saves {1 - compiled / eager:.0%}.")


if __name__ == "__main__":
    main()
