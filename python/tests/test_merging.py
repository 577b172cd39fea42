"""A merged model follows whatever is done to it afterwards."""

import copy
import io

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import welter.torch as wt
from support import activations, assert_near, assert_same_bits, bf16_linear, logits_of, random_tokens, small_model
from welter.torch.matrix import Matrix
from welter.torch.tracing import find_swiglu

MODES = [torch.no_grad, torch.inference_mode]


def scale_output(module, inputs, output):
    return 8 * output


def scale_input_in_place(module, inputs):
    inputs[0].mul_(4)


def swap_weights(left, right):
    left.weight, right.weight = right.weight, left.weight


CHANGES = {
    "gate's hook": lambda first, _: first.mlp.gate_proj.register_forward_hook(scale_output),
    "activation's hook": lambda first, _: first.mlp.act_fn.register_forward_hook(scale_output),
    "hook that writes": lambda first, _: first.self_attn.v_proj.register_forward_pre_hook(scale_input_in_place),
    "forward": lambda first, _: setattr(first.mlp.up_proj, "forward", torch.ones_like),
    "activation": lambda first, _: setattr(first.mlp, "act_fn", nn.Sigmoid()),
    "another layer's weight": lambda first, second: swap_weights(first.self_attn.v_proj, second.self_attn.v_proj),
    "a sibling's weight": lambda first, _: swap_weights(first.self_attn.k_proj, first.self_attn.v_proj),
    "data": lambda first, second: setattr(first.mlp.up_proj.weight, "data", second.mlp.up_proj.weight.data),
    "transposed": lambda first, _: setattr(first.mlp.up_proj, "weight", nn.Parameter(first.mlp.up_proj.weight.t())),
    "projection": lambda first, second: setattr(first.mlp, "gate_proj", second.mlp.gate_proj),
    "bias": lambda first, _: setattr(first.self_attn.v_proj, "bias", nn.Parameter(torch.ones(128).bfloat16())),
    "one row": lambda first, _: first.self_attn.v_proj.weight.data[3].fill_(1),
}


@pytest.fixture(scope="module")
def models():
    reference = small_model(num_hidden_layers=2, initializer_range=0.05)
    return reference, wt.compress(copy.deepcopy(reference), merge=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_its_effect(models, change, mode):
    reference, merged = map(copy.deepcopy, models)
    before = logits_of(reference)
    for model in (reference, merged):
        CHANGES[change](*model.model.layers)
    with mode():
        expected = logits_of(reference)
        assert_near(logits_of(merged), expected, 0.03)
    assert (expected - before).norm() > 0.06 * before.norm()


def test_a_hook_on_all_modules_sees_every_projection(models):
    seen = [[], []]
    for model, outputs in zip(models, seen, strict=True):
        with nn.modules.module.register_module_forward_hook(lambda *call, outputs=outputs: outputs.append(call[2])):
            logits_of(model)
    assert len(seen[0]) == len(seen[1])


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (bf16_linear() for _ in range(3))

    def forward(self, x):
        return self.q_proj(x) + self.k_proj(x) + self.v_proj(x)


class Reshaping(Projections):
    """As attention is commonly written."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64, dtype=torch.bfloat16)

    def forward(self, x, mask=None):
        shape = (*x.shape[:-1], -1, 64)
        q = self.norm(self.q_proj(x).view(shape))
        k = self.k_proj(x).view(x.size(0), -1, 64)
        return (q + k + self.v_proj(x).view(shape)).flatten(1)


def negate_first(values):
    values[0].neg_()


def augment(x):
    x *= -1


def meddling(write):
    class Meddling(Projections):
        is_on = False

        def forward(self, x, flag=None):
            alias, held = x.view(-1), [x]
            q = self.q_proj(x)
            write(self, flag, x, alias, held)
            return q + self.k_proj(x) + self.v_proj(x)

    return Meddling


class Repeating(Projections):
    def forward(self, x):
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q.neg_()
        return 2 * self.q_proj(x) + q + k + v + self.k_proj(x.neg_())


PARENTS = {
    "plain": (Projections, True),
    "reshaping": (Reshaping, True),
    "repeating": (Repeating, True),
    "out": (meddling(lambda self, flag, x, alias, held: torch.neg(x, out=x)), False),
    "augmented": (meddling(lambda self, flag, x, alias, held: augment(x)), False),
    "alias": (meddling(lambda self, flag, x, alias, held: alias.neg_()), False),
    "helper": (meddling(lambda self, flag, x, alias, held: negate_first(held)), False),
    "data": (meddling(lambda self, flag, x, alias, held: x.data.neg_()), False),
    "by default": (meddling(lambda self, flag, x, alias, held: flag is None and x.neg_()), False),
    "in evaluation": (meddling(lambda self, flag, x, alias, held: self.training or x.neg_()), False),
    "without gradients": (meddling(lambda self, flag, x, alias, held: torch.is_grad_enabled() or x.neg_()), False),
    "switched on later": (meddling(lambda self, flag, x, alias, held: self.is_on and x.neg_()), True),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", PARENTS)
def test_an_input_that_changes_between_projections_is_read_again(kind, mode):
    parent, merges = PARENTS[kind]
    reference = parent()
    merged = wt.compress(copy.deepcopy(reference), merge=True)
    assert (merged.q_proj.weight._storage is merged.v_proj.weight._storage) == merges
    for model in (reference, merged):
        model.eval().is_on = True
    with mode():
        x = activations(2, 256)
        assert_near(merged(x.clone()), reference(x.clone()))
        merged.q_proj(x)
        assert_near(merged.k_proj(x.neg_()), reference.k_proj(x))


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_a_traced_parent_without_source_runs_one_product(is_compiled, monkeypatch):
    scope = {"Reshaping": Reshaping}
    exec("class Made(Reshaping):\n def forward(self, x): return Reshaping.forward(self, x)", scope)
    reference, x = scope["Made"](), activations(2, 256)
    merged, products, multiply = wt.compress(copy.deepcopy(reference), merge=True), [], Matrix.multiply
    monkeypatch.setattr(Matrix, "multiply", lambda *call: products.append(1) or multiply(*call))
    if is_compiled:
        merged.compile(fullgraph=True, backend="aot_eager")
    assert_near(merged.eval()(x), reference(x))
    assert len(products) == 1


@torch.inference_mode()
def test_a_diffusers_processor_of_the_users_own_is_not_trusted(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def processor(attention, x, **others):
        q = attention.to_q(x)
        return q + attention.to_k(x.neg_()) + attention.to_v(x)

    options = {"num_attention_heads": 4, "attention_head_dim": 64, "num_layers": 1, "sample_size": 8}
    reference = diffusers.DiTTransformer2DModel(**options).bfloat16()
    reference.save_pretrained(tmp_path)
    config = wt.WelterConfig(merge=True)
    merged = type(reference).from_pretrained(tmp_path, torch_dtype=torch.bfloat16, quantization_config=config)
    attentions, x = [model.transformer_blocks[0].attn1 for model in (merged, reference)], activations(1, 2, 256)
    assert attentions[0].to_q.weight._storage is attentions[0].to_v.weight._storage
    assert_near(*(attention(x) for attention in attentions))
    for attention in attentions:
        attention.processor = processor
    assert_near(*(attention(x.clone()) for attention in attentions))


class Mlp(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = bf16_linear(), bf16_linear(), bf16_linear(384, 256)
        self.finish, self.scale, self.seen = finish, 1, []

    def forward(self, x):
        self.seen.append(x)
        return self.down_proj(self.finish(self, nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)))


@pytest.mark.parametrize(
    "finish", [lambda self, y: y if self.scale == 1 else y * self.scale, lambda self, y: y if self.training else -y]
)
@torch.no_grad()
def test_a_path_that_the_trace_did_not_take_is_not_fused_away(finish):
    reference, x = Mlp(finish), activations(2, 256)
    merged = wt.compress(copy.deepcopy(reference), merge=True)
    assert not merged.seen
    for model in (reference, merged):
        model.eval().scale = 3
    assert_near(merged(x), reference(x))


class Halves(nn.Module):
    def forward(self, y):
        gate, up = y.chunk(2, dim=-1)
        return nn.functional.silu(gate) * up


class WithBias(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


@pytest.mark.parametrize(
    ("finish", "is_found"),
    [
        (lambda self, y: self.act(y), True),
        (lambda self, y: self.act(y) * 2, True),
        (lambda self, y: self.act(y * 2), False),
        (lambda self, y: self.act(y) + y.sum(), False),
        (lambda self, y: self.act(y) + self.gate_up_proj.weight.sum(), False),
        (lambda self, y: self.act(y) if len(y) > 1 else y, False),
    ],
)
def test_swiglu_is_found_behind_one_layer_for_gate_and_up(finish, is_found):
    mlp = nn.ModuleDict({"gate_up_proj": WithBias(4, 8), "act": Halves()})

    def forward(x):
        y, _ = mlp.gate_up_proj(x)
        return finish(mlp, y)

    mlp.forward = forward
    step = find_swiglu(mlp, ["gate_up_proj"], activations=(Halves,))
    assert (step and step.target) == ("act" if is_found else None)


def test_swiglu_is_found_inside_a_wrapper_from_a_forward_that_is_bound_to_the_instance():
    """As in vLLM's backend for transformers' models."""
    mlp = nn.ModuleDict({"gate_up_proj": nn.Linear(4, 8), "act": nn.Sequential(Halves())})
    mlp.forward = (lambda self, x: self.act(self.gate_up_proj(x))).__get__(mlp)
    assert find_swiglu(mlp, ["gate_up_proj"], activations=(Halves,)).target == "act.0"


def test_a_module_that_peft_saves_whole_is_the_one_that_runs(models):
    options = LoraConfig(r=4, target_modules=["o_proj"], modules_to_save=["v_proj", "up_proj"])
    reference, merged = (get_peft_model(copy.deepcopy(model), options) for model in models)
    for model in (reference, merged):
        model(random_tokens(), labels=random_tokens()).loss.backward()
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if "modules_to_save" in name:
                    weight -= weight.grad / weight.grad.abs().max() / 4
    assert_near(logits_of(merged), logits_of(reference), 0.05)
    with merged.disable_adapter():
        assert_near(logits_of(merged), logits_of(models[0]), 0.03)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_shares_nothing(models, duplicate):
    source = copy.deepcopy(models[1])
    twin = duplicate(source)
    expected = logits_of(twin)
    assert_near(expected, logits_of(source))
    for weight in source.parameters():
        weight.data.zero_()
    source.model.layers[0].mlp.down_proj = None
    assert_same_bits(logits_of(twin), expected)


def test_unpacking_leaves_nothing_of_the_merge(models):
    model = wt.compress(copy.deepcopy(models[1]), "dense")
    assert not any("forward" in vars(module) or "group" in vars(module) for module in model.modules())
    assert_same_bits(logits_of(model), logits_of(models[0]))
