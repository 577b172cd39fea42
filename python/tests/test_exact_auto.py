"""`exact="auto"`, the orders that are kept on disk, and the roundings that follow an engine's own kernels."""

import copy
import logging
import os
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import welter.torch as wt
from support import (
    WIDE_MODELS,
    activations,
    assert_near,
    assert_same_bits,
    bf16_linear,
    logits_of,
    save_and_pack,
    small_model,
)
from welter import _core
from welter.torch import _exact, matrix, ops
from welter.torch._orders import KeptOrders
from welter.torch.routing import Routing
from welter.torch.swiglu import rounding_of
from welter.torch.tensor import pack

COUNTS = 12


@pytest.fixture(autouse=True)
def new_process(monkeypatch, tmp_path):
    """Returns a function that makes Welter forget all that is not on disk."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def forget():
        monkeypatch.setattr(matrix, "_has_noted_fast_order", False)
        matrix._exact_schedules.clear()

    forget()
    yield forget
    forget()


def notes(caplog):
    return [record.getMessage() for record in caplog.records if "BF16's order" in record.getMessage()]


def matrix_of(layer):
    return layer.weight._storage.matrix


def test_where_no_kernel_follows_bf16_auto_looks_for_no_order_and_says_so_once(caplog, monkeypatch):
    linear, x = bf16_linear(), activations(5, 256)
    auto, fast = (wt.PackedLinear.from_linear(linear, exact=exact) for exact in ("auto", False))
    monkeypatch.setattr(matrix.Matrix, "exact_schedules", lambda self: pytest.fail("auto looked for an order"))
    with torch.no_grad():
        for tokens in (5, 3):
            assert_same_bits(auto(x[:tokens]), fast(x[:tokens]))
    (note,) = notes(caplog)
    assert "products on cpu" in note


def test_auto_takes_a_known_order_in_silence_and_any_other_fast_and_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr(matrix, "follows_bf16", lambda _: True)
    linear = bf16_linear()
    auto, fast = (wt.PackedLinear.from_linear(linear, exact=exact) for exact in ("auto", False))
    matrix_of(auto).exact_schedules().set(5, True, 1)
    monkeypatch.setattr(matrix.Matrix, "decode", lambda self: pytest.fail("auto decoded a weight"))
    modes = []
    with torch.no_grad(), matrix.hooked(lambda held, tokens, native: modes.append(native is held.linear)):
        x = torch.empty(8 * 256 + 128, dtype=torch.bfloat16)
        x = x[-x.data_ptr() % 256 // 2 :][: 8 * 256].view(8, 256).normal_()
        bias = torch.empty(384 + 128, dtype=torch.bfloat16)
        auto.bias.data = bias[-bias.data_ptr() % 256 // 2 :][:384].copy_(auto.bias)
        auto(x[:5])
        assert modes == [True] and not notes(caplog)
        outputs = [auto(x[:3]), auto(x[:7]), auto(x[0]), auto(x[::2])]
        assert modes[1:] == [False] * 4
        for y, given in zip(outputs, [x[:3], x[:7], x[0], x[::2]], strict=True):
            assert_same_bits(y, fast(given))
    (note,) = notes(caplog)
    assert "3 tokens times a 384x256 matrix on cpu" in note


def test_auto_keeps_plain_order_past_the_checked_counts_but_not_where_a_check_failed(caplog, monkeypatch):
    monkeypatch.setattr(matrix, "follows_bf16", lambda _: True)
    monkeypatch.setattr(matrix, "_PROBED_ALIGNMENT_BYTES", 64)  # PyTorch aligns no more than this on a CPU.
    auto = wt.PackedLinear.from_linear(bf16_linear())
    held, used = matrix_of(auto), []
    held.exact_schedules().set(matrix.LARGER_COUNTS, True, 1)
    held.exact_schedules().set(3, True, 0)
    with torch.no_grad(), matrix.hooked(lambda _, tokens, native: used.append(native)):
        auto(activations(9, 256))
        assert not notes(caplog)
        auto(activations(3, 256))
    assert used == [held._linear("batch_invariant", "none"), held._linear("fast", "none")] and notes(caplog)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2"])
def test_auto_loads_generates_and_packs_experts(device, architecture, tmp_path):
    reference = small_model(architecture).to(device)
    bundle = save_and_pack(reference, tmp_path)[1]
    auto, fast = (
        AutoModelForCausalLM.from_pretrained(bundle, device_map=device, quantization_config=wt.WelterConfig(exact=each))
        for each in ("auto", False)
    )
    assert wt.weight_bytes(auto) == wt.weight_bytes(fast)
    assert {weight._storage.packing.mode for weight in auto.parameters() if type(weight) is wt.PackedTensor} == {"auto"}
    assert_near(logits_of(auto), logits_of(reference), 0.03)
    assert auto.generate(torch.tensor([[3, 4]], device=device), max_new_tokens=3).shape == (1, 5)


def test_auto_reaches_a_diffusers_model(device, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 4, "attention_head_dim": 64, "num_layers": 1, "sample_size": 8}
    reference = diffusers.DiTTransformer2DModel(**sizes).to(device, torch.bfloat16).eval()
    reference.save_pretrained(tmp_path)
    options = {"quantization_config": wt.WelterConfig(exact="auto"), "torch_dtype": torch.bfloat16}
    model = diffusers.DiTTransformer2DModel.from_pretrained(tmp_path, **options).to(device)
    assert matrix_of(model.transformer_blocks[0].attn1.to_q).mode == "auto"
    inputs = activations(2, 4, 8, 8, device=device), *torch.tensor([[1, 2], [3, 4]], device=device)
    with torch.no_grad():
        assert_near(model(*inputs).sample, reference(*inputs).sample, 0.03)


def test_auto_is_the_default_and_gives_way_to_options_that_need_the_fastest_order(tmp_path):
    assert matrix_of(wt.compress(small_model()).lm_head).mode == "auto"
    (tmp_path / "plan.json").write_text('{"version": 1, "gpu": "any", "buckets": []}')
    options = {"merge": True, "decode_ahead": True, "host_experts": True, "plan": tmp_path / "plan.json"}
    assert [wt.WelterConfig(**{name: value}).mode for name, value in options.items()] == ["fast"] * 4
    assert wt.WelterConfig(batch_invariant=True).mode == "batch_invariant"
    assert [wt.WelterConfig(exact=each).mode for each in (False, True)] == ["fast", "exact"]


@pytest.mark.parametrize("other", ["merge", "decode_ahead", "batch_invariant"])
def test_auto_by_name_refuses_what_rules_it_out(other):
    with pytest.raises(ValueError, match=f"exact='auto' rules out {other}=True"):
        wt.WelterConfig(exact="auto", **{other: True})


def test_any_other_word_is_refused():
    with pytest.raises(ValueError, match=r"exact must be .*'false'"):
        wt.WelterConfig(exact="false")


def assert_generates_the_same_logits(original, bundle):
    if _core.gpu_capability(0) != 90:
        pytest.skip("only Hopper's kernel is known to follow cuBLAS")
    reference, model = (AutoModelForCausalLM.from_pretrained(each, device_map="cuda") for each in (original, bundle))
    options = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    longest = min(8000, model.config.max_position_embeddings - 12)
    for batch, length in [(1, 9), (7, 33), (64, 5), (300, 3), (1, longest)]:
        prompt = torch.randint(10, model.config.vocab_size, (batch, length), device="cuda")
        ours, theirs = (each.generate(prompt, attention_mask=prompt > 0, **options) for each in (model, reference))
        assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits)), (batch, length)


@pytest.mark.gpu
def test_by_default_a_real_model_generates_the_same_logits(real_model, real_bundle):
    assert_generates_the_same_logits(real_model, real_bundle)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", WIDE_MODELS)
def test_by_default_other_architectures_generate_the_same_logits(architecture, tmp_path):
    with torch.device("cuda"):
        model = small_model(architecture, num_hidden_layers=2, **WIDE_MODELS[architecture])
    assert_generates_the_same_logits(*save_and_pack(model, tmp_path))


def test_a_mixture_runs_on_transformers_code_where_that_gives_bf16s_bits_but_not_in_our_loop(monkeypatch):
    from welter.integrations.transformers import layers

    reference, prompt = small_model("qwen3_moe"), torch.tensor([[3, 4, 5]])
    with monkeypatch.context() as patch:
        patch.setattr(layers, "has_hopper", lambda: True)
        model = wt.compress(copy.deepcopy(reference))
    assert model.config._experts_implementation == reference.config._experts_implementation
    assert_near(logits_of(model), logits_of(reference), 0.03)
    routings = []
    monkeypatch.setattr(layers, "Routing", lambda *given: routings.append(given) or Routing(*given))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model.generate(prompt, max_new_tokens=2)
    assert not routings
    wt.generate(model, prompt, max_new_tokens=2, compile=True)
    assert routings


class FakeBlas:
    """Adds as Welter's CPU product does, but in another order at the counts in `others`. It counts its products."""

    def __init__(self, monkeypatch):
        self.others, self.counts = {3}, set()
        self.layer = wt.PackedLinear.from_linear(bf16_linear(128, 1024, bias=False), exact="auto")
        monkeypatch.setattr(_exact, "F", types.SimpleNamespace(linear=self.linear))
        monkeypatch.setattr(_exact, "_MOST_TOKENS", COUNTS)
        monkeypatch.setattr(_exact, "CHECKED_OUTPUTS", 1000)
        # The probe's inputs must look as aligned as a GPU's do, and on a CPU a token's sums must not depend on others.
        monkeypatch.setattr(matrix.Matrix, "multiply", lambda held, x, bias: self.ours(x, held.decode()))

    @staticmethod
    def ours(x, weight):
        return (x.float().unsqueeze(1) * weight.float()).cumsum(2, dtype=torch.float32)[..., -1].bfloat16()

    def linear(self, x, weight, bias):
        self.counts.add(len(x))
        return (x.float() @ weight.float().T + 1).bfloat16() if len(x) in self.others else self.ours(x, weight)

    def start(self, new_process):
        """The orders that a new process ends up with."""
        new_process()
        self.counts.clear()
        _exact.check(matrix_of(self.layer), has_bias=False)
        return [matrix_of(self.layer).exact_schedules().find(tokens, False) for tokens in range(1, COUNTS + 1)]

    @property
    def expected(self):
        return [int(tokens not in self.others) for tokens in range(1, COUNTS + 1)]

    @property
    def has_searched(self):
        return len(self.counts) == COUNTS


@pytest.fixture
def blas(monkeypatch):
    return FakeBlas(monkeypatch)


def kept_files(tmp_path):
    return list((tmp_path / "cache/welter/orders").iterdir())


def test_a_second_start_tests_only_the_ends_of_each_run(blas, new_process):
    assert blas.start(new_process) == blas.expected and blas.has_searched
    assert blas.start(new_process) == blas.expected and blas.counts == {1, 2, 4, COUNTS}


def test_a_search_goes_from_its_largest_product_down_so_that_memory_is_reused(blas, new_process, monkeypatch):
    counts = []
    watched = types.SimpleNamespace(linear=lambda x, *others: counts.append(len(x)) or blas.linear(x, *others))
    monkeypatch.setattr(_exact, "F", watched)
    assert blas.start(new_process) == blas.expected
    assert counts[:COUNTS] == list(range(COUNTS, 0, -1))


@pytest.mark.gpu
def test_finding_the_orders_of_a_head_reserves_only_a_few_of_its_outputs():
    head = bf16_linear(49152, 576, bias=False).cuda()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    wt.PackedLinear.from_linear(head, exact=True)
    assert torch.cuda.max_memory_reserved() - before < 10 * _exact._MOST_TOKENS * 49152 * 2


def test_orders_that_no_longer_hold_are_found_again_and_replaced(blas, new_process):
    blas.start(new_process)
    blas.others = {4, 5, 6}
    assert blas.start(new_process) == blas.expected and blas.has_searched
    assert blas.start(new_process) == blas.expected and not blas.has_searched


@pytest.mark.parametrize("change", ["torch", "welter", "variable", "setting"])
def test_orders_from_another_setup_are_not_used(change, blas, new_process, monkeypatch, tmp_path):
    blas.start(new_process)
    (foreign,) = kept_files(tmp_path)
    if change == "variable":
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    elif change == "setting":
        monkeypatch.setattr(torch._C, "_get_blas_preferred_backend", lambda: "another")
    else:
        monkeypatch.setattr(torch if change == "torch" else _core, "__version__", "99")
    blas.others = {3, 8}  # This lies inside a run, so testing the ends would miss it.
    assert blas.start(new_process) == blas.expected
    (own,) = set(kept_files(tmp_path)) - {foreign}
    own.write_bytes(foreign.read_bytes())
    assert blas.start(new_process) == blas.expected


def test_no_damage_to_a_file_changes_what_is_read(blas, new_process, tmp_path):
    blas.start(new_process)
    (file,), kept = kept_files(tmp_path), KeptOrders(matrix_of(blas.layer), False, COUNTS)
    whole = file.read_bytes()
    assert list(kept.read().values()) == blas.expected
    flipped = [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in (1, 128)]
    for damaged in (*flipped, *(whole[:end] for end in range(len(whole))), whole + b"1", b"1" * 100_000):
        file.write_bytes(damaged)
        assert kept.read() == {}
    file.unlink()
    os.mkfifo(file)
    assert blas.start(new_process) == blas.expected and kept.read()


@pytest.mark.parametrize("obstacle", ["a file in the folder's place", "no home"])
def test_a_cache_that_cannot_be_written_costs_only_time(obstacle, blas, new_process, monkeypatch, tmp_path, caplog):
    (tmp_path / "cache").write_text("")
    if obstacle == "no home":
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.delenv("HOME")
    with caplog.at_level(logging.INFO, "welter"):
        assert blas.start(new_process) == blas.expected
    assert "cannot keep the orders" in caplog.text


def test_a_reader_among_writers_sees_only_whole_files(blas, tmp_path):
    kept = KeptOrders(matrix_of(blas.layer), False, 4096)
    versions = [dict.fromkeys(range(1, 4097), parts) for parts in (1, 2, 3)]
    kept.write(versions[0])
    writers = [threading.Thread(target=lambda each=each: [kept.write(each) for _ in range(20)]) for each in versions]
    for writer in writers:
        writer.start()
    seen = [kept.read() for _ in range(60)]
    for writer in writers:
        writer.join()
    assert all(each in versions for each in seen) and len(kept_files(tmp_path)) == 1


@pytest.mark.gpu
def test_kept_orders_give_bf16s_bits_without_a_search(new_process, monkeypatch):
    linear = bf16_linear(8192, 2048, bias=False, device="cuda")
    wt.PackedLinear.from_linear(linear, exact=True)
    new_process()
    monkeypatch.setattr(_exact.Probe, "search", lambda self, counts: pytest.fail("it searched") if counts else {})
    layer = wt.PackedLinear.from_linear(linear, exact=True)
    for tokens in range(1, 400, 7):
        x = activations(tokens, 8192, device="cuda")
        with torch.no_grad():
            assert_same_bits(layer(x), linear(x))


def eager_swiglu(both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


def test_a_fused_swiglu_rounds_as_pytorchs_for_all_65536_gates(device):
    assert rounding_of(eager_swiglu, torch.device(device)) == "swiglu_eager"


@pytest.mark.gpu
def test_a_fused_swiglu_rounds_as_inductors_for_all_65536_gates():
    assert rounding_of(torch.compile(eager_swiglu, dynamic=True), torch.device("cuda")) == "swiglu_compiled"


def test_one_wrong_value_among_all_gates_and_ups_rules_a_rounding_out():
    def nearly(both):
        y = eager_swiglu(both)
        y.view(torch.int16)[100, 2**15 + 0x3F80] += 1
        return y

    assert rounding_of(nearly, torch.device("cpu")) is None


def test_the_compiled_rounding_keeps_silu_in_fp32(device):
    packed, x = pack(activations(512, 256, device=device) / 16, "palette"), activations(70, 256, device=device)
    held = packed._storage.matrix
    both, y = held.multiply(x).float(), held.multiply(x, None, True, "swiglu_compiled")
    gate, up = both[:, ::2], both[:, 1::2]
    assert (y == (F.silu(gate) * up).bfloat16()).float().mean() > 0.999
    assert (y == (F.silu(gate).bfloat16() * up).bfloat16()).float().mean() < 0.9


@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_experts_can_weight_each_sum_before_rounding_it(device, tokens):
    if device == "cuda" and _core.gpu_capability(0) != 90:
        pytest.skip("only Hopper's kernel takes scales")
    # Small whole numbers have exact sums in any order, so only the rounding is left to compare.
    stack = torch.randint(-9, 9, (5, 96, 1024), device=device).bfloat16()
    x = torch.randint(-9, 9, (tokens, 1024), device=device).bfloat16()
    choices = torch.rand(tokens, 6, device=device).argsort()[:, :3].int()  # Another rank has the sixth expert.
    weights = torch.rand(tokens, 3, device=device)
    routing = Routing(choices, 5, weights)
    how = 96, False, routing.sources, False, True, routing.scales
    y = routing.combine(ops.grouped_linear(x, pack(stack, "palette")._handle, routing.token_ends, *how), None)

    sums = F.pad(torch.einsum("tk,erk->ter", x.double(), stack.double()).float(), (0, 0, 0, 1))
    rows = (sums[torch.arange(tokens, device=device).unsqueeze(1), choices] * weights.unsqueeze(2)).bfloat16().float()
    assert torch.equal(y, (rows[:, 0] + rows[:, 1] + rows[:, 2]).bfloat16())


def test_scales_that_do_not_fit_are_refused():
    packed = pack(activations(2, 64, 64), "palette")
    held, x = packed._storage.matrix, activations(3, 64)
    ends = torch.tensor([1, 3], dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"scales must be one torch\.float32"):
        held.multiply_grouped(x, ends, unsplit=True, scales=torch.ones(2))
    with pytest.raises(_core.Error, match="only an unsplit"):
        held.multiply_grouped(x, ends, scales=torch.ones(3))
