"""The models whose training steps are measured, with their losses. All have random weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional


class Program(NamedTuple):
    model: nn.Module
    inputs: dict[str, Tensor]

    def loss(self, *, autocast: bool = True) -> Tensor:
        device = next(iter(self.inputs.values())).device
        with torch.autocast(device.type, torch.bfloat16, autocast):
            output = self.model(**self.inputs)
        return output if isinstance(output, Tensor) else output.loss


def _language(name: str, batch: int, **options: Any) -> Program:
    """The vocabulary gives the loss about the share of memory that it has in SmolLM2."""
    kind, tokens = getattr(transformers, name), torch.randint(2048, (batch, 256))
    model = kind(kind.config_class(vocab_size=2048, use_cache=False, **options))
    return Program(model, {"input_ids": tokens, "labels": tokens})


def _vision(name: str, batch: int, **options: Any) -> Program:
    kind, order = getattr(transformers, f"{name}ForImageClassification"), torch.channels_last
    model = kind(kind.config_class(num_labels=1000, **options)).to(memory_format=order)
    images = torch.randn(batch, 3, 160, 160).to(memory_format=order)
    return Program(model, {"pixel_values": images, "labels": torch.randint(1000, (batch,))})


class DiffusionBlock(nn.Module):
    """A U-Net's residual block with group norms, and then a transformer block with AdaLN.

    It gives its loss, as a prediction of ``noise``.
    """

    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.GroupNorm(32, width) for _ in range(2))
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.time, self.modulation = nn.Linear(width, width), nn.Linear(width, 6 * width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, time: Tensor, noise: Tensor) -> Tensor:
        time = functional.silu(time)
        h = self.convolutions[0](functional.silu(self.norms[0](x)))
        h = h + self.time(time)[:, :, None, None]
        x = x + self.convolutions[1](functional.silu(self.norms[1](h)))

        x = x.flatten(2).transpose(1, 2).contiguous()
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time).chunk(6, 1)
        h = self.norm(x) * (1 + scale[:, None]) + shift[:, None]
        heads = self.qkv(h).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = functional.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2)
        x = x + gate[:, None] * self.out(h)
        h = self.norm(x) * (1 + mlp_scale[:, None]) + mlp_shift[:, None]
        x = x + mlp_gate[:, None] * self.mlp(h)
        return functional.mse_loss(x.float(), noise)


_STACK = {"hidden_size": 256, "num_hidden_layers": 3}

#: Each takes the size of the batch.
BUILDERS: dict[str, Callable[[int], Program]] = {
    "Llama": lambda batch: _language(
        "LlamaForCausalLM", batch, **_STACK, num_attention_heads=4, intermediate_size=896
    ),
    "GPT-2": lambda batch: _language(
        "GPT2LMHeadModel",
        batch,
        n_embd=256,
        n_layer=3,
        n_head=4,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    ),
    "ViT": lambda batch: _vision(
        "ViT",
        batch,
        **_STACK,
        num_attention_heads=4,
        intermediate_size=1024,
        image_size=160,
        patch_size=10,
    ),
    "ResNet": lambda batch: _vision("ResNet", batch, depths=[2, 2, 1, 1]),
    "MobileNetV2": lambda batch: _vision("MobileNetV2", batch),
    "Diffusion block": lambda batch: Program(
        DiffusionBlock(),
        {
            "x": torch.randn(batch, 256, 16, 16),
            "time": torch.randn(batch, 256),
            "noise": torch.randn(batch, 256, 256),
        },
    ),
    "Mamba2": lambda batch: _language(
        "Mamba2ForCausalLM",
        batch,
        **_STACK,
        num_heads=8,
        head_dim=64,
        n_groups=1,
        state_size=16,
        chunk_size=32,
    ),
}


def build(name: str, batch: int = 8, device: str = "cpu") -> Program:
    torch.manual_seed(0)
    model, inputs = BUILDERS[name](batch)
    return Program(
        model.train().to(device), {name: each.to(device) for name, each in inputs.items()}
    )
