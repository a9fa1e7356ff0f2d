"""Whole fine-tuning steps of language models, with the output head and the loss."""

import functools
import gc
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch.nn import functional

import cudnn_act.torch as cat
from benchmarks import footprint
from benchmarks.timing import in_a_new_process, race

Row = dict[str, Any]
Step = Callable[[], torch.Tensor]

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
#: SmolLM2's sizes, with 4 of its 30 layers.
_SIZES = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


class Recipe(NamedTuple):
    #: A class of transformers, which gets random weights, or else the pretrained model.
    model: str = "LlamaForCausalLM"
    lora: bool = False
    checkpoints: bool = False
    autocast: bool = False


RECIPES = {
    "Full fine-tuning": Recipe(),
    "The same under bfloat16 autocast": Recipe(autocast=True),
    "LoRA with dropout": Recipe(lora=True),
    "The same, checkpointed": Recipe(lora=True, checkpoints=True),
    "Gemma 2, which caps its logits": Recipe("Gemma2ForCausalLM"),
    "Gemma 2 with LoRA, checkpointed": Recipe("Gemma2ForCausalLM", lora=True, checkpoints=True),
    "BERT's masked language model": Recipe("BertForMaskedLM"),
    "BERT with LoRA, checkpointed": Recipe("BertForMaskedLM", lora=True, checkpoints=True),
}
#: Each contender of the plot: who runs it, and whether it has checkpoints.
WAYS = {
    "Eager mode": ("eager", False),
    "Checkpointing": ("eager", True),
    "A chunked loss": ("chunked", False),
    "A chunked loss and checkpointing": ("chunked", True),
    "Inductor": ("Inductor", False),
    "Inductor with a budget of 0.7": ("Inductor 0.7", False),
    "Inductor with a budget of 0.5": ("Inductor 0.5", False),
    "Inductor and checkpointing": ("Inductor", True),
    "optimize": ("ours", False),
    "optimize and checkpointing": ("ours", True),
}


def build(recipe: Recipe) -> tuple[Any, torch.Tensor]:
    """The model and its tokens."""
    torch.manual_seed(0)
    batch = 2
    if recipe.model == PRETRAINED:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    else:
        # With 4 layers held, the loss keeps its real share if the vocabulary is cut likewise.
        words, batch = (49_152, 2) if recipe.checkpoints else (6_554, 8)
        kind = getattr(transformers, recipe.model)
        model = kind(kind.config_class(vocab_size=words, **_SIZES))
    model.config.use_cache = False
    if recipe.checkpoints:
        model.activation_checkpointing_enable()
    if recipe.lora:
        lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    return model.train(), torch.randint(model.config.vocab_size, (batch, 256))


def _by_inductor(model: Any) -> None:
    """Block by block, which is its documented way to start soon, and the loss by itself.

    The whole model is no faster, takes minutes to compile, and holds more, because transformers
    then makes an attention mask.
    """
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            # transformers' checkpoint lies inside a layer's `forward`, and must stay outside.
            for part in module.children() if module.gradient_checkpointing else [module]:
                part.compile()
    own = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    if "CausalLM" in type(own).__name__:
        own.loss_function = torch.compile(own.loss_function)


def _chunked_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """torch's own, which never has all the logits and so cannot return them."""
    hidden = model.get_decoder()(input_ids=tokens).last_hidden_state[:, :-1].flatten(0, 1)
    weight, options = model.get_output_embeddings().weight, torch.nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(hidden, weight, tokens[:, 1:].flatten(), options=options)


def step_of(recipe: Recipe, who: str) -> Step:
    """A forward and a backward pass, on a model of its own. It gives the loss."""
    (model, tokens), (who, _, budget) = build(recipe), who.partition(" ")
    if who == "ours":
        cat.optimize(model)
    elif who == "Inductor":
        _by_inductor(model)

    # The budget is a global setting, and each of Inductor's contenders needs graphs of its own.
    @torch._functorch.config.patch(activation_memory_budget=float(budget or 1))
    def step() -> torch.Tensor:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, recipe.autocast):
            if who == "chunked":
                loss = _chunked_loss(model, tokens)
            else:
                loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    return step


def _peak(step: Step) -> int:
    step()  # which compiles, and allocates the gradients
    return footprint.peak(step, torch.device("cpu"))


def finetuning() -> Iterator[Row]:
    for name, recipe in RECIPES.items():
        torch.compiler.reset()
        steps = {who: step_of(recipe, who) for who in ("eager", "ours", "Inductor")}
        peaks = {who: _peak(step) for who, step in steps.items()}
        # Without bfloat16 instructions, a step's time is nearly all that of its emulated products.
        is_emulated = recipe.autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
        seconds = {} if is_emulated else race(steps, 7, is_warm=True)
        yield {"recipe": name, "peak": peaks, "seconds": seconds}


def pretrained() -> Iterator[Row]:
    """SmolLM2-135M with LoRA and dropout, on 2 x 256 tokens.

    Inductor's budgets cannot share a process. So each way takes turns with eager mode alone, and
    its time is scaled to eager mode's first.
    """
    recipe = Recipe(PRETRAINED, lora=True)
    eager = step_of(recipe, "eager")
    want, seconds = eager(), race({"eager": eager}, 3, is_warm=True)["eager"]
    for name, (who, checkpoints) in WAYS.items():
        torch.compiler.reset()
        gc.collect()
        step = step_of(recipe._replace(checkpoints=checkpoints), who)
        assert abs(step() - want) < 0.02 * want, f"{name} gives another loss"
        peak, times = footprint.peak(step, torch.device("cpu")), {"eager": 1.0, name: 1.0}
        if name != "Eager mode":
            times = race({"eager": eager, name: step}, 3, is_warm=True)
        yield {"way": name, "peak": peak, "time": seconds * times[name] / times["eager"]}


def first_steps() -> Iterator[Row]:
    """How much longer that model's first step takes than its third."""
    extra = functools.partial(in_a_new_process, __name__)
    yield {"seconds": {who: extra(who) for who in ("eager", "ours", "Inductor")}}


SECTIONS = (finetuning, pretrained, first_steps)

if __name__ == "__main__":
    step, times = step_of(Recipe(PRETRAINED, lora=True), sys.argv[1]), []
    for _ in range(3):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    print(times[0] - times[2])
