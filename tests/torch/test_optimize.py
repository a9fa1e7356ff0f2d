"""`optimize` on tiny models, beside a copy of each that runs in eager mode."""

import copy
import gc
import inspect
import io
import logging
import re
import weakref

import pytest

from testkit.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture
def graphs(torch, twins, need, monkeypatch, caplog, without_thresholds):
    """The names of the ops in each graph that reaches the backend."""
    compiler, found = need("cudnn_act.torch.compiler"), []
    backend = compiler.backend

    def spy(module, *args, **kwargs):
        calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
        found.append([getattr(each, "__name__", each) for each in calls])
        return backend(module, *args, **kwargs)

    monkeypatch.setattr(compiler, "backend", spy)
    caplog.set_level(logging.INFO, "cudnn_act")
    with without_thresholds():
        yield found


@pytest.fixture
def plain(torch, need):
    torch.manual_seed(0)
    return need("tests.torch.plain_models")


@pytest.fixture
def build(torch, need):
    """Makes a language model of transformers by its short name, ready to train."""

    def make(name="llama", depth=3):
        library = need("transformers")
        sizes = {**SIZES, "num_hidden_layers": depth, "bos_token_id": 0, "eos_token_id": 1}
        kind, head, more = {
            "llama": ("Llama", "ForCausalLM", {}),
            "gpt2": ("GPT2", "LMHeadModel", {}),
            "bert": ("Bert", "ForMaskedLM", {}),
            "gemma2": ("Gemma2", "ForCausalLM", {"head_dim": 8, "num_key_value_heads": 1}),
            "t5": ("T5", "ForConditionalGeneration", {"d_ff": 32, "decoder_start_token_id": 0}),
        }[name]
        sizes["initializer_range"] = 0.2  # smaller weights make the gradients ill-conditioned
        if name == "t5":
            more |= {"d_kv": 8, "num_decoder_layers": depth}
        torch.manual_seed(0)
        config = getattr(library, f"{kind}Config")(**sizes, **more)
        return getattr(library, kind + head)(config).train()

    return make


@pytest.fixture
def lora(torch, need):
    def wrap(model):
        peft = need("peft")
        torch.manual_seed(0)
        options = {"target_modules": "all-linear", "lora_dropout": 0.2, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))

    return wrap


def tokens(torch, rows=2, length=8):
    return torch.randint(2, 50, (rows, length), generator=torch.Generator().manual_seed(length))


def step(torch, model, given=None, **kwargs):
    """The loss, the logits and the gradients of one batch."""
    given = tokens(torch) if given is None else given
    model.zero_grad()
    torch.manual_seed(1)
    loss, logits = model(given, labels=given, **kwargs)[:2]
    loss.backward()
    return loss, logits, [weight.grad for weight in model.parameters()]


def assert_alike(torch, found, want):
    torch.testing.assert_close(found, want, rtol=1e-4, atol=2e-5)


def assert_same_step(torch, model, eager, given=None, **kwargs):
    assert_alike(torch, step(torch, model, given, **kwargs), step(torch, eager, given, **kwargs))


def count(graphs, *names):
    """How many graphs have all these ops."""
    return sum(all(name in graph for name in names) for graph in graphs)


def untraced(caplog):
    return [message for message in caplog.messages if "a part of" in message]


ATTENTION = "scaled_dot_product_attention"


# Gemma2 has layers with and without a window. T5 has two stacks, whose first layers are special.
@pytest.mark.parametrize(
    ("name", "kinds"), [("llama", 1), ("gpt2", 1), ("bert", 1), ("gemma2", 2), ("t5", 4)]
)
def test_each_kind_of_block_is_one_graph_and_so_are_head_and_loss(
    torch, twins, build, graphs, caplog, name, kinds
):
    model, eager = twins.optimize(build(name, depth=4)), build(name, depth=4)
    assert_same_step(torch, model, eager)
    assert count(graphs, ATTENTION) + count(graphs, "softmax") == kinds
    assert count(graphs, "cross_entropy") == count(graphs, "linear", "cross_entropy") == 1
    assert not untraced(caplog)


@pytest.mark.parametrize("optimizes_last", [True, False])
def test_lora_may_come_before_or_after(torch, twins, build, lora, graphs, caplog, optimizes_last):
    model = twins.optimize(lora(build())) if optimizes_last else lora(twins.optimize(build()))
    eager = lora(build())
    assert_same_step(torch, model, eager, num_items_in_batch=torch.tensor(5))
    # The first block's input needs no gradient, so that block has a graph of its own.
    assert [graph.count("dropout") for graph in graphs if ATTENTION in graph] == [7, 7]
    assert count(graphs, "linear", "cross_entropy") == 1
    with torch.no_grad():
        merged, want = (each.merge_and_unload().eval()(tokens(torch)) for each in (model, eager))
    assert_alike(torch, merged.logits, want.logits)
    assert count(graphs, ATTENTION) == 3
    assert not untraced(caplog)


@pytest.mark.parametrize("optimizes_last", [True, False])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpointed_blocks_are_fused(
    torch, twins, build, graphs, caplog, optimizes_last, is_reentrant
):
    model, eager = build("gpt2"), build("gpt2")
    if not optimizes_last:
        twins.optimize(model)
    for each in model, eager:
        each.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    twins.optimize(model)
    assert_same_step(torch, model, eager)
    assert count(graphs, ATTENTION) == 1 + is_reentrant  # whose first pass has no gradients

    with torch.profiler.profile() as profile:
        step(torch, model)
    assert sum(event.name == "aten::addmm" for event in profile.events()) > 3 * 4  # run twice
    assert not untraced(caplog)


def test_a_second_pass_finds_its_graph_after_other_lengths_have_run(torch, twins, build, graphs):
    found = []
    for model in twins.optimize(build()), build():
        model.activation_checkpointing_enable({"use_reentrant": False})
        batches = tokens(torch, length=6), tokens(torch, length=9)
        sum(model(each, labels=each).loss for each in batches).backward()
        found.append([weight.grad for weight in model.parameters()])
    assert_alike(torch, *found)


def test_changing_batches_evaluation_and_generation_settle(torch, twins, build, graphs, caplog):
    def run(model, length, padding):
        given = tokens(torch, length=length)
        mask = (torch.arange(length) >= torch.tensor([[padding], [0]])).long()
        trained = step(torch, model.train(), given, attention_mask=mask)
        with torch.no_grad():
            evaluated = model.eval()(given, attention_mask=mask, labels=given).loss
        return trained, evaluated, model.generate(given, attention_mask=mask, max_new_tokens=3)

    model, eager, counts = twins.optimize(build(depth=9)), build(depth=9), []
    for batch in (5, 0), (6, 2), (7, 0), (9, 3), (12, 0), (4, 1):
        assert_alike(torch, run(model, *batch), run(eager, *batch))
        counts.append(len(graphs))
    assert counts[3] == counts[-1]
    # Three modes, with and without a mask, first at fixed sizes and then at any.
    assert count(graphs, ATTENTION) <= 3 * 2 * 2
    assert not untraced(caplog)
    assert torch._dynamo.config.recompile_limit == 8
    assert not torch.compiler.config.dynamic_sources


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_each_block_fills_its_own_entry_of_the_cache(torch, twins, build, graphs, name):
    found, given = [], tokens(torch)
    for model in twins.optimize(build(name)), build(name):
        with torch.no_grad():
            cache = model.eval()(given, labels=given).cache
        assert type(getattr(cache, "self_attention_cache", cache).layers) is list
        found.append([[x for x in entry if torch.is_tensor(x)] for entry in cache])
        found.append(model.generate(given, max_new_tokens=3))
    assert len(found[0]) == 3
    assert_alike(torch, found[:2], found[2:])


def test_steps_of_decoding_and_caches_without_entries_are_not_traced(
    torch, twins, need, build, graphs
):
    model, eager = twins.optimize(build().eval()), build().eval()
    with torch.no_grad():
        model(tokens(torch, length=1))
        assert not graphs
        found = model(tokens(torch), cache=need("transformers").DynamicCache())
        assert_alike(torch, found.logits, eager(tokens(torch)).logits)
    assert len(found.cache) == 3
    assert not count(graphs, ATTENTION)


def test_a_loop_of_the_models_own_leaves_norm_head_and_loss_one_graph(torch, twins, plain, graphs):
    eager = plain.GPT(depth=12)
    model = twins.optimize(copy.deepcopy(eager))
    assert_same_step(torch, model, eager)
    assert len(graphs) == 2
    assert count(graphs, "layer_norm", "linear", "cross_entropy") == 1
    assert_alike(torch, model(tokens(torch))[1], eager(tokens(torch))[1])


def test_many_models_each_get_their_graphs(torch, twins, plain, graphs):
    for width in range(4, 14):
        step(torch, twins.optimize(plain.GPT(width=width)))
    assert len(graphs) == 2 * 10


@pytest.mark.parametrize(
    ("name", "has_tail"),
    [
        ("unassigned", True),
        ("with_while", True),
        ("in_branches", True),
        ("in_contexts", True),
        ("with_comprehension", True),
        ("through_a_method", True),
        ("decorated", True),
        ("with_closure", False),
        ("with_locals", False),
    ],
)
def test_a_forward_is_cut_without_changing_its_meaning(torch, twins, plain, graphs, name, has_tail):
    eager = type("Model", (plain.Stack,), {"forward": getattr(plain, name)})()
    model, x = twins.optimize(copy.deepcopy(eager)), torch.randn(2, 8)
    for flag in True, False:
        assert_alike(torch, model(x, flag), eager(x, flag))
    assert max(graph.count("gelu") for graph in graphs) == 1
    assert bool(count(graphs, "tanh")) == has_tail


@pytest.mark.parametrize(
    "name",
    [
        "ThroughSuper",
        "ThroughTwoParents",
        "ThroughItsClass",
        "ThroughAMethodInAContext",
        "Recursive",
        "InBranches",
        "InABranchThatJoins",
    ],
)
def test_a_head_may_be_in_a_parent_a_method_or_a_branch(torch, twins, plain, graphs, name):
    eager = getattr(plain, name)()
    model, x = twins.optimize(copy.deepcopy(eager)), torch.randn(2, 8)
    for flag in True, False:
        found = [
            (y := each(x, flag), torch.autograd.grad(y.sum(), each.blocks[0].up.weight))
            for each in (model, eager)
        ]
        assert_alike(torch, *found)
    assert max(graph.count("gelu") for graph in graphs) == 1
    assert count(graphs, "linear", "tanh")
    assert not count(graphs, "gelu", "tanh")


def test_a_subclass_of_a_transformers_model_keeps_the_fused_head(torch, twins, build, graphs):
    class Doubled(type(build())):
        def forward(self, *args, **kwargs):
            outputs = super().forward(*args, **kwargs)
            return 2 * outputs.loss, outputs.logits

    eager = Doubled(build().config)
    assert_same_step(torch, twins.optimize(copy.deepcopy(eager)), eager)
    assert count(graphs, "linear", "cross_entropy") == count(graphs, ATTENTION) == 1


def test_a_hooked_blocks_children_are_compiled_with_their_decorators(torch, twins, plain, graphs):
    eager = plain.GPT(block=plain.WithExpert)
    model = twins.optimize(copy.deepcopy(eager))
    for block in model.transformer.h:
        block.up.register_forward_hook(lambda *args: None)
    assert_same_step(torch, model, eager)
    assert count(graphs, "matmul", "silu") == 1


def test_a_traced_step_leaves_nothing_alive(torch, twins, build, graphs):
    """A graph that lived on would also pin the old shapes of the weights that are resized."""
    model, eager = twins.optimize(build()), build()
    outputs = model(tokens(torch), labels=tokens(torch))
    keys = weakref.ref(outputs.cache.layers[0].keys)
    del outputs
    assert keys() is None
    assert gc.isenabled()
    for each in model, eager:
        torch.manual_seed(0)
        each.resize_token_embeddings(57, mean_resizing=False)
    assert_same_step(torch, model, eager)


def test_a_second_call_compiles_a_block_that_is_new(torch, twins, plain, graphs):
    model, eager = twins.optimize(plain.GPT()), plain.GPT()
    eager.transformer.h[1] = plain.WithExpert(8)
    model.transformer.h[1] = plain.WithExpert(8)
    model.load_state_dict(eager.state_dict())
    assert_same_step(torch, twins.optimize(model), eager)
    assert count(graphs, "silu", "gelu") == 1


def test_stages_are_searched_for_blocks(torch, twins, plain, graphs):
    nn = torch.nn
    stages = [nn.Sequential(*(plain.Block(width) for _ in range(3))) for width in (8, 4)]
    eager, x = nn.Sequential(stages[0], nn.Linear(8, 4), stages[1]), torch.randn(2, 8)
    model = twins.optimize(copy.deepcopy(eager)).eval()
    assert_alike(torch, model(x.requires_grad_()), eager.eval()(x))
    assert [graph.count("gelu") for graph in graphs] == [1, 1]


def test_the_convolutions_of_a_bottleneck_stay_in_one_block(torch, twins, need, graphs):
    """Apart, no convolution could recompute the activation before it."""
    library = need("transformers")
    torch.manual_seed(0)
    config = library.ResNetConfig(depths=[3, 3], hidden_sizes=[16, 32], embedding_size=8)
    eager, x = library.ResNetModel(config).train(), torch.randn(2, 3, 32, 32)
    model = twins.optimize(copy.deepcopy(eager))
    assert_alike(torch, model(x).pooler_output, eager(x).pooler_output)
    # The stem, and in each stage a first block with a shortcut and one graph for the other two.
    assert [graph.count("conv2d") for graph in graphs if "conv2d" in graph] == [1, 4, 3, 4, 3]


def test_a_model_without_blocks_is_one_graph(torch, twins, graphs):
    nn = torch.nn
    eager, x = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4)), torch.randn(3, 4)
    assert_alike(torch, twins.optimize(copy.deepcopy(eager))(x), eager(x))
    assert graphs == [["linear", "silu", "linear"]]


def test_double_backward(torch, twins, plain, graphs):
    found, eager = [], plain.GPT()
    for model in twins.optimize(copy.deepcopy(eager)), eager:
        torch.manual_seed(1)
        weights, loss = list(model.parameters()), model(tokens(torch), tokens(torch))[0]
        first = torch.autograd.grad(loss, weights, create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in first), weights))
    assert_alike(torch, *found)
    assert len(graphs) == 2


def test_it_is_the_same_model_and_can_be_reverted(torch, twins, build, graphs):
    model, eager = build(), build()
    before = [set(vars(each)) for each in model.modules()]
    assert twins.optimize(model) is model
    assert [type(each) for each in model.modules()] == [type(each) for each in eager.modules()]
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert list(model.state_dict()) == list(eager.state_dict())
    assert type(model(tokens(torch))) is type(eager(tokens(torch)))
    traced = len(graphs)
    twins.optimize(model)(tokens(torch))
    assert len(graphs) == traced > 0

    assert twins.revert(model) is model
    assert [set(vars(each)) for each in model.modules()] == before
    assert_same_step(torch, model, eager)
    assert len(graphs) == traced


def test_options_reach_the_backend_and_a_later_call_may_change_them(
    torch, twins, plain, graphs, caplog
):
    model = twins.optimize(plain.GPT(), recompute=False)
    step(torch, model)
    assert "fused" in caplog.text
    assert "recomputed" not in caplog.text
    step(torch, twins.optimize(model))
    assert "recomputed" in caplog.text


def test_bad_arguments_are_refused_at_the_call(twins, plain):
    model = plain.GPT()
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got method"):
        twins.optimize(model.forward)
    for options in {"fullgraph": True}, {"recompute": 0}:
        with pytest.raises(ValueError, match="only the option"):
            twins.optimize(model, **options)
    assert "forward" not in vars(model)


def test_copies_use_their_own_weights(torch, twins, plain, graphs):
    model, file = twins.optimize(plain.GPT()), io.BytesIO()
    step(torch, model)
    torch.save(model, file)
    assert b"cudnn_act" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    eager = plain.GPT()
    for each in copy.deepcopy(model), loaded:
        each.load_state_dict(eager.state_dict())
        assert_same_step(torch, each, eager)
    assert len(graphs) == 2
    assert_same_step(torch, twins.optimize(loaded), eager)
    assert len(graphs) == 4

    replica = model.transformer.h[0]._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_model_is_freed(torch, twins, plain, graphs):
    model = twins.optimize(plain.GPT())
    step(torch, model)
    weights = [weakref.ref(each) for each in model.parameters()]
    del model
    gc.collect()
    assert all(each() is None for each in weights)


def test_save_pretrained(torch, twins, build, tmp_path):
    model = twins.optimize(build())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path).state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("place", ["transformer.h.1", "transformer.h.1.up", "head", ""])
def test_hooks_run_though_they_come_after_the_first_step(torch, twins, plain, graphs, place):
    eager = plain.GPT()
    model, seen = twins.optimize(copy.deepcopy(eager)), {}
    step(torch, model)
    for each in model, eager:
        module, calls = each.get_submodule(place), seen.setdefault(each, [])
        module.register_forward_pre_hook(lambda module, args, calls=calls: calls.append(args[0]))
        if place:
            module.register_forward_hook(lambda module, args, output: output * 2)
    for _ in range(3):
        assert_same_step(torch, model, eager)
    assert len(seen[model]) == 3
    assert_alike(torch, seen[model], seen[eager])
    assert len(graphs) == 2


def test_a_hook_may_go_between_the_passes_of_a_checkpoint(torch, twins, build, graphs):
    found = []
    for model in twins.optimize(build()), build():
        model.activation_checkpointing_enable({"use_reentrant": False})
        with model.model.layers[1].mlp.register_forward_hook(lambda *args: None):
            loss = model(tokens(torch), labels=tokens(torch)).loss
        found.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_alike(torch, *found)


def test_hidden_states_and_attentions(torch, twins, build, graphs):
    found = []
    for model in twins.optimize(build(depth=4)), build(depth=4):
        model.set_attn_implementation("eager")
        model(tokens(torch))
        outputs = model(tokens(torch), output_hidden_states=True, output_attentions=True)
        found.append((outputs.hidden_states, outputs.attentions))
    assert [len(each) for each in found[0]] == [5, 4]
    assert_alike(torch, *found)
    assert count(graphs, "softmax") == 2  # the block, and then its attention without the hook


def test_a_part_that_torch_cannot_trace_runs_eagerly(torch, twins, plain, graphs, caplog, capsys):
    eager = plain.GPT(block=plain.Printing)
    model = twins.optimize(copy.deepcopy(eager))
    assert_same_step(torch, model, eager)
    assert capsys.readouterr().out.count("here") == 2 * 3
    assert count(graphs, "gelu") == 1
    assert "Printing" in untraced(caplog)[0]
    with twins.report() as report:
        step(torch, model)
    assert re.search(r"3 x a part of Printing plain_models.py:\d+: torch cannot trace", str(report))
    assert len(untraced(caplog)) == 1


def test_a_bad_input_gives_eager_modes_error_and_spoils_nothing(
    torch, twins, plain, graphs, caplog
):
    model = twins.optimize(plain.GPT())
    with pytest.raises(ValueError, match="batch_size"):
        model(tokens(torch), tokens(torch, length=5))
    step(torch, model)
    assert count(graphs, "linear", "cross_entropy") == 1
    assert not untraced(caplog)


def test_counting_flops_does_not_end_the_compiling(torch, twins, need, plain, graphs):
    model = twins.optimize(plain.GPT())
    with need("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        step(torch, model)
    assert counter.get_total_flops()
    step(torch, model)
    assert len(graphs) == 2


def test_other_tracers_and_transforms_see_the_models_own_code(torch, twins, plain, graphs):
    eager, given = plain.GPT().eval(), tokens(torch)
    model, want = twins.optimize(copy.deepcopy(eager)), eager(given)[1]
    assert_alike(torch, torch.compile(model, backend="eager", fullgraph=True)(given)[1], want)
    assert_alike(torch, torch.export.export(model, (given,)).module()(given)[1], want)
    assert_alike(torch, torch.vmap(lambda row: model(row[None])[1][0])(given), want)
    assert not graphs


@pytest.fixture
def accelerator(need):
    """With bfloat16 autocast. accelerate keeps that setting for the process, until it is reset."""
    accelerate = need("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("optimizes_last", [True, False])
def test_accelerates_mixed_precision(torch, twins, accelerator, plain, graphs, optimizes_last):
    eager = plain.GPT()
    model = copy.deepcopy(eager)
    if not optimizes_last:
        twins.optimize(model)
    model, eager = accelerator.prepare(model, eager)
    found, want = step(torch, twins.optimize(model)), step(torch, eager)
    torch.testing.assert_close(found, want, rtol=0.05, atol=0.05)
    assert count(graphs, "linear", "cross_entropy") == 1

    assert torch.equal(step(torch, twins.revert(model))[1], want[1])
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert not torch.equal(step(torch, model)[1], want[1])
    assert len(graphs) == 2


def test_accelerates_hooks(torch, twins, need, plain, graphs):
    hooks, eager = need("accelerate.hooks"), plain.GPT()
    model = copy.deepcopy(eager)
    for module in model, *model.transformer.h:
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert_same_step(torch, twins.optimize(model), eager)
    assert len(graphs) == 2


def test_trainer_with_lora_saves_and_resumes(torch, twins, need, build, lora, graphs, tmp_path):
    library = need("transformers")
    rows = [tokens(torch, 1, length)[0] for length in (5, 9, 7, 8, 6, 10, 5, 11)]

    def collate(batch):
        given = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], True)
        mask, labels = given != 0, given.masked_fill(given == 0, -100)
        return {"input_ids": given, "attention_mask": mask.long(), "labels": labels}

    def train(model, folder, **resume):
        arguments = library.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "no argument of forward": 0} for row in rows]
        library.Trainer(model, arguments, collate, data, data).train(**resume)
        return model.state_dict()

    want = train(lora(build()), "eager")
    assert not all(torch.equal(want[name], x) for name, x in lora(build()).state_dict().items())
    model = twins.optimize(lora(build()))
    assert_alike(torch, train(model, "ours"), want)
    assert count(graphs, "linear", "cross_entropy") == count(graphs, "cross_entropy") > 0

    model.load_state_dict(lora(build()).state_dict())
    checkpoint = str(tmp_path / "ours" / "checkpoint-2")
    assert_alike(torch, train(model, "resumed", resume_from_checkpoint=checkpoint), want)


WORKER = """
import copy, os, sys, torch, transformers
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
import cudnn_act.torch as cat
from cudnn_act.torch.compiler import cost_model
from tests.torch.test_optimize import SIZES

def replicated(model):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)

def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    model.activation_checkpointing_enable({"use_reentrant": False})
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    return model

def train(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    torch.manual_seed(rank)
    for _ in range(2):
        tokens = torch.randint(50, (2, 8))
        optimizer.zero_grad()
        with torch.profiler.profile() as profile:
            model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    passes = sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events())
    return passes, [x.to_local() if isinstance(x, DTensor) else x for x in model.parameters()]

def work(rank, folder):
    cost_model._OURS_WITH_AUTOGRAD = 0
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for wrap in replicated, sharded:
        want = train(wrap(copy.deepcopy(MODEL)), rank)
        for first, second in (wrap, cat.optimize), (cat.optimize, wrap):
            counters.clear()
            found = train(second(first(copy.deepcopy(MODEL))), rank)
            torch.testing.assert_close(found, want)
            assert counters["stats"]["unique_graphs"] == 3, counters  # block, norm and head
    # torch's teardown can deadlock: it joins gloo's threads and holds the GIL, which they need.
    store = torch.distributed.FileStore(f"{folder}/done")
    store.set(str(rank), "done")
    store.wait(["0", "1"])
    os._exit(0)

torch.set_num_threads(1)
MODEL = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_hidden_layers=3))
torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
"""


def test_ddp_and_fsdp2_in_two_processes_before_and_after(torch, twins, need, tmp_path):
    need("transformers")
    if not torch.distributed.is_available() or not torch.distributed.is_gloo_available():
        pytest.skip("torch has no gloo")
    python(f"import sys; sys.argv[1:] = [{str(tmp_path)!r}]\n{WORKER}", GLOO_SOCKET_IFNAME="lo")
