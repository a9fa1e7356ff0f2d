"""The models whose training steps are measured. All have random weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional


class Program(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]

    def run(self, forward: Callable[..., Any], *, autocast: bool = True) -> Tensor:
        """``forward`` is the model, or a compiled form of it."""
        with torch.autocast(self.inputs[0].device.type, torch.bfloat16, autocast):
            output = forward(*self.inputs)
        return output if isinstance(output, Tensor) else output.last_hidden_state


def _language(kind: str, batch: int, **options: Any) -> Program:
    config = getattr(transformers, f"{kind}Config")(vocab_size=1000, use_cache=False, **options)
    return Program(
        getattr(transformers, f"{kind}Model")(config), (torch.randint(1000, (batch, 256)),)
    )


def _vision(kind: str, batch: int, **options: Any) -> Program:
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**options))
    order = torch.channels_last
    images = torch.randn(batch, 3, 160, 160).to(memory_format=order)
    return Program(model.to(memory_format=order), (images,))


class LoRA(nn.Module):
    """A frozen linear layer with a trained update of low rank, computed as PEFT does."""

    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base, self.scaling = base, 2.0
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        update = self.up(self.down(x.to(self.down.weight.dtype))) * self.scaling
        return (result + update).to(result.dtype)


def _with_lora(program: Program) -> Program:
    for parent in list(program.model.requires_grad_(False).modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRA(child))
    return program


class DiffusionBlock(nn.Module):
    """A U-Net's residual block with group norms, and then a transformer block with AdaLN."""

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

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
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
        return x + mlp_gate[:, None] * self.mlp(h)


_STACK = {"hidden_size": 256, "num_hidden_layers": 3}
_llama = functools.partial(
    _language, "Llama", **_STACK, num_attention_heads=4, intermediate_size=896
)

#: Each takes the size of the batch.
BUILDERS: dict[str, Callable[[int], Program]] = {
    "Llama": _llama,
    "GPT-2": lambda batch: _language(
        "GPT2", batch, n_embd=256, n_layer=3, n_head=4, attn_pdrop=0, bos_token_id=0, eos_token_id=0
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
    "Llama with LoRA": lambda batch: _with_lora(_llama(batch)),
    "Diffusion block": lambda batch: Program(
        DiffusionBlock(), (torch.randn(batch, 256, 16, 16), torch.randn(batch, 256))
    ),
    "Mamba2": lambda batch: _language(
        "Mamba2",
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
    return Program(model.train().to(device), tuple(each.to(device) for each in inputs))
