"""The plugin in the real vLLM, judged by transformers' BF16 model. `make test-vllm` runs this."""

import gc
import inspect
import json
import logging
import shutil

import pytest
import safetensors.torch
import torch

import welter
import welter.torch as wt
from support import (
    assert_near,
    assert_same_bits,
    edit_config,
    flip_bit,
    save_and_pack,
    small_model,
)
from vllm_support import assert_same_logits, centred_logits, engine, load, weights_of, with_outliers

pytestmark = pytest.mark.usefixtures("private_vllm")


@pytest.fixture(scope="module")
def real_cut(real_model, tmp_path_factory):
    """SmolLM2's sizes, but heads that two ranks can share, filled with runs of the real model's values."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 6, "num_key_value_heads": 1}
    cut = small_model(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    matrices = [weight.data for weight in cut.parameters() if weight.dim() == 2]
    values = torch.cat([weight.data.flatten() for weight in load(real_model).parameters() if weight.dim() == 2])
    for matrix, run in zip(matrices, values.split(max(map(torch.numel, matrices))), strict=False):
        scale = 2 ** (0.02 / run.float().std()).log2().round()  # Only the exponents change.
        matrix.copy_(run[-matrix.numel() :].view_as(matrix) * scale)
    return save_and_pack(cut, tmp_path_factory.mktemp("cut"), max_shard_size="2MB")


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_packs_its_merged_slices_of_real_weights(real_cut, ranks, tmp_path):
    reference = load(real_cut[0])
    with engine(real_cut[1], tensor_parallel_size=ranks) as llm:
        assert_same_logits(llm, reference)
        held = weights_of(llm, tmp_path)

    assert len(held) == ranks
    attention, mlp = reference.model.layers[1].self_attn, reference.model.layers[1].mlp
    for rank, (packed, weight_bytes) in enumerate(held):
        rows, columns = (lambda layer, dim=dim, rank=rank: layer.weight.chunk(ranks, dim)[rank] for dim in (0, 1))
        expected = {
            "embed_tokens": [rows(reference.lm_head)],
            "layers.1.self_attn.qkv_proj": [rows(attention.q_proj), attention.k_proj.weight, attention.v_proj.weight],
            "layers.1.mlp.gate_up_proj": [rows(mlp.gate_proj), rows(mlp.up_proj)],
            "layers.1.mlp.down_proj": [columns(mlp.down_proj)],
        }
        for name, parts in expected.items():
            assert_same_bits(packed[f"model.{name}.weight"][0], torch.cat(parts))
        assert weight_bytes < 0.87 * wt.weight_bytes(reference) / ranks  # Layouts pad 576 columns to 640.


@pytest.mark.parametrize(
    "architecture", [pytest.param("qwen2", marks=pytest.mark.vllm_ci), "gemma3_text", "phi3", "gpt2"]
)
def test_other_architectures(architecture, tmp_path):
    reference = small_model(architecture, **({"n_positions": 128} if architecture == "gpt2" else {}))
    with engine(save_and_pack(reference, tmp_path)[1]) as llm:
        assert_same_logits(llm, reference)
        assert weights_of(llm, tmp_path)[0][1] < 0.82 * wt.weight_bytes(reference)


def test_compiled_graphs_from_the_cache_serve_other_weights(tmp_path, monkeypatch):
    """The second model has the first one's configuration and path, but other sizes when packed."""
    from vllm.compilation.counter import compilation_counter
    from vllm.config import CompilationMode
    from vllm.platforms import current_platform

    def keep_the_gpus_compiler(config):
        """On a CPU vLLM would choose a plainer one, which does not cut the graph into pieces."""
        update_config(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.post_init_cudagraph_sizes()

    update_config = current_platform.check_and_update_config
    monkeypatch.setattr(current_platform, "check_and_update_config", keep_the_gpus_compiler)
    pieces_before = compilation_counter.num_piecewise_capturable_graphs_seen
    for outliers in (0, 0.015):
        reference = small_model("qwen3", num_hidden_layers=2)
        for weight in reference.parameters():
            weight.data[torch.rand(weight.shape) < outliers] *= 2**-20
        shutil.rmtree(tmp_path / "bundle", ignore_errors=True)
        torch.compiler.reset()
        loaded_before = compilation_counter.num_aot_artifacts_loaded
        with engine(save_and_pack(reference, tmp_path)[1], enforce_eager=False) as llm:
            assert_same_logits(llm, reference)
    assert compilation_counter.num_piecewise_capturable_graphs_seen >= pieces_before + 3
    assert compilation_counter.num_aot_artifacts_loaded > loaded_before


@pytest.mark.parametrize("base", ["bundle", "ordinary"])
def test_a_lora_adapter_applies_packed_or_not(base, llama, tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(load(llama[0]), config)
    adapters = save_and_pack(reference, tmp_path)
    options = {"enable_lora": True, "max_lora_rank": 8, "additional_config": {"welter": {}}}
    with engine(llama[base == "bundle"], **options) as llm:
        for number, folder in enumerate(adapters, 1):
            assert_same_logits(llm, reference, lora_request=LoRARequest(folder.name, number, str(folder)))
        assert_same_logits(llm, load(llama[0]))


def test_layers_that_a_model_treats_in_its_own_way(tmp_path, monkeypatch):
    """Qwen3's MLP is given the habits of models that run only on a GPU."""
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    code = inspect.getmodule(Qwen3MLP)

    class OwnLoader(code.RowParallelLinear):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.weight.weight_loader = lambda param, loaded_weight: param.data.copy_(loaded_weight)

    class OwnForward(code.MergedColumnParallelLinear):
        def forward(self, x):
            return super().forward(x)

    monkeypatch.setattr(code, "RowParallelLinear", OwnLoader)
    monkeypatch.setattr(code, "MergedColumnParallelLinear", OwnForward)
    reference = small_model("qwen3")
    with engine(save_and_pack(reference, tmp_path)[1]) as llm:
        assert_same_logits(llm, reference)
        (mlp,) = llm.apply_model(lambda model: model.model.layers[0].mlp)
        assert not isinstance(mlp.gate_up_proj.weight, wt.PackedTensor)
        with pytest.raises(welter.Error, match="reads a weight's memory"):
            mlp.down_proj.weight.data_ptr()


def test_a_bf16_model_is_packed_a_layer_at_a_time(llama, tmp_path, monkeypatch):
    from welter.torch.packer import Packer

    most_alive = []

    def counting(*args, pack=Packer.pack):
        gc.collect()
        most_alive.append(
            sum(
                type(found).__name__ == "ModelWeightParameter" and not found.is_meta and id(found) not in earlier
                for found in gc.get_objects()
            )
        )
        return pack(*args)

    earlier = {id(found) for found in gc.get_objects() if type(found).__name__ == "ModelWeightParameter"}
    monkeypatch.setattr(Packer, "pack", counting)
    with engine(llama[0], "huffman", quantization="welter") as llm:
        assert_same_logits(llm, load(llama[0]))
        ((packed, _),) = weights_of(llm, tmp_path)
    assert [layout for _, layout in packed.values()] == ["huffman"] * 9
    assert max(most_alive) == 1


@pytest.mark.parametrize("head", ["duplicate", "different"])
def test_a_tied_head_is_held_once_unless_it_differs(head, llama, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "model")
    tensors = safetensors.torch.load_file(llama[0] / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if head == "duplicate" else -1)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    welter.pack(folder, tmp_path / "bundle")
    with engine(tmp_path / "bundle") as llm:
        assert_same_logits(llm, load(folder))
        ((packed, weight_bytes),) = weights_of(llm, tmp_path)
    assert ("lm_head.weight" in packed) == (head == "different")
    with engine(tmp_path / "bundle", welter={"memory": int(1.03 * weight_bytes)}) as llm:  # No room for a copy.
        assert_same_logits(llm, load(folder))
        assert weights_of(llm, tmp_path)[0][1] == weight_bytes


def test_another_models_table_of_the_same_size_does_not_untie_a_head(llama, tmp_path):
    """As when a draft model loads after its target."""
    negated = load(llama[0])
    negated.lm_head.weight.data.neg_()
    tables = []
    for bundle in (llama[1], save_and_pack(negated, tmp_path)[1]):
        with engine(bundle) as llm:
            tables += llm.apply_model(lambda model: (model.lm_head.weight, model.model.embed_tokens.weight))
    assert all(head is embedding for head, embedding in tables)
    assert_same_bits(tables[1][0], -tables[0][0])


@pytest.mark.parametrize("case", ["dense_layout", "float16_bundle", "ordinary_model"])
def test_what_stays_dense_runs_on_vllms_own_kernels(case, llama, tmp_path):
    original, bundle = save_and_pack(small_model(dtype=torch.float16), tmp_path) if case == "float16_bundle" else llama
    with engine(original if case == "ordinary_model" else bundle, "dense" if case == "dense_layout" else None) as llm:
        assert_same_logits(llm, load(original))
        assert not weights_of(llm, tmp_path)[0][0]


def test_our_norm_replaces_the_compilers_without_a_warning(tmp_path, monkeypatch):
    from welter import _core

    calls, logged = [], []
    monkeypatch.setattr(_core, "add_rms_norm", lambda *args, run=_core.add_rms_norm: calls.append(run(*args)))
    monkeypatch.setattr("welter.integrations.vllm.model._has_pdl", lambda _: True)
    monkeypatch.setattr(logging.getLogger("vllm.ir.op"), "filters", [logged.append])
    reference, native = small_model("qwen3"), {"fused_add_rms_norm": ["native"]}
    options = {"welter": {"exact": False}, "enforce_eager": False, "ir_op_priority": native}
    with engine(save_and_pack(reference, tmp_path)[1], **options) as llm:
        assert_same_logits(llm, reference)
    assert calls and not [record.getMessage() for record in logged if record.levelno >= logging.WARNING]


@pytest.mark.gpu
def test_our_norm_reaches_a_model_on_transformers_code(llama, monkeypatch):
    """As Llama is from vLLM 0.35 on. In its own process, since vLLM 0.32 changes transformers' classes for good."""
    from welter import _core

    if _core.gpu_capability(0) != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    ungraphed = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "NONE"}}
    with engine(llama[1], welter={"exact": False}, model_impl="transformers", **ungraphed) as llm:
        llm.collective_rpc("watch_norms")
        assert_same_logits(llm, load(llama[0]))
        (norms,) = llm.collective_rpc("norms_run")
    assert norms > 0 and norms % 4 == 0  # Two for each layer.


@pytest.mark.parametrize(
    ("add", "variance_size", "joined"),
    [
        (lambda x, y: x + y, None, 2),
        (lambda x, y: x + y, 8, 0),
        (lambda x, y: x + y[0], None, 0),
        (lambda x, y: x + 1, None, 0),
        (lambda x, y: x.add(y, alpha=2), None, 0),
        (lambda x, y: x * y, None, 0),
    ],
)
def test_only_a_plain_sum_is_joined_to_its_norm(add, variance_size, joined):
    from torch.fx.experimental.proxy_tensor import make_fx

    from welter.integrations.vllm.norm import join_sums_to_norms

    def layers(x, residual, weight):
        for _ in range(2):
            residual = add(residual, x)
            x = 2 * residual + torch.ops.vllm_ir.rms_norm(residual, weight, 0.5, variance_size)
        return x

    # After an engine has run on a GPU, vLLM's norm takes nothing but that GPU's tensors.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = (*torch.randn(2, 3, 64, device=device).bfloat16(), torch.randn(64, device=device).bfloat16())
    traced = make_fx(layers, tracing_mode="symbolic")(*inputs)
    join_sums_to_norms(traced.graph)
    traced.graph.lint()
    traced.recompile()
    assert traced.code.count("welter.add_rms_norm") == joined
    assert_near(traced(*inputs), layers(*inputs))


def test_dummy_weights_load(llama, tmp_path):
    with engine(llama[1], load_format="dummy") as llm:
        assert len(weights_of(llm, tmp_path)[0][0]) == 9


def test_swiglu_moves_into_the_product_only_where_it_is_all_that_follows(llama, monkeypatch):
    from welter.integrations.vllm.model import ModelPacker

    def forward(self, x):
        both = self.gate_up_proj(x)
        both = both[0] if self.gate_up_proj.return_bias else both
        activation = getattr(self.act_fn, "act", self.act_fn)  # From 0.36 on it is wrapped.
        y = self.down_proj(activation(both) + 0 * both[..., :256])
        return y[0] if self.down_proj.return_bias else y

    def with_one_changed(packer, config, model, initialise=ModelPacker.__init__):
        mlp = model.model.layers[1].mlp
        mlp.forward = forward.__get__(mlp)
        initialise(packer, config, model)

    monkeypatch.setattr(ModelPacker, "__init__", with_one_changed)
    with engine(llama[1]) as llm:
        (layers,) = llm.apply_model(lambda model: model.model.layers)
        assert [layer.mlp.gate_up_proj.weight._storage.packing.paired for layer in layers] == [True, False]
        assert_same_logits(llm, load(llama[0]))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_reloaded_weights_answer_as_a_fresh_engine_does(architecture, tmp_path):
    """From dummy weights, as a trainer starts, to larger ones, and then to ones that fit where those were."""
    from welter.integrations.vllm.graphs import Watch

    model = with_outliers(small_model(architecture, initializer_range=0.05, tie_word_embeddings=False), 0.01)
    first = save_and_pack(model, tmp_path / "first")
    for weight in model.parameters():
        weight.data.neg_()
    second = save_and_pack(model, tmp_path / "second")
    with engine(second[1]) as llm:
        fresh = centred_logits(llm)
    with engine(first[1], load_format="dummy") as llm:
        watch = Watch()
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        for folder, reference, moves in [(first[1], first[0], True), (second[0], second[0], False)]:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
            llm.reset_prefix_cache()
            assert watch.has_moved(ranks_share_graphs=False) == moves
            assert_same_logits(llm, load(reference))
        assert_same_bits(centred_logits(llm), fresh)


def test_weights_that_grow_a_little_stay_in_their_slab(tmp_path):
    """As a few steps of training would leave them. This is the first reload, so only the load can have left room."""

    def places_of(model):
        storages = [weight._storage for weight in model.parameters() if isinstance(weight, wt.PackedTensor)]
        return torch.tensor([(storage.matrix.address, storage.nbytes) for storage in storages]).unbind(1)

    model = with_outliers(small_model(hidden_size=1024, intermediate_size=2048, num_attention_heads=16), 0.01)
    with engine(save_and_pack(model, tmp_path / "first")[1]) as llm:
        ((addresses, sizes),) = llm.apply_model(places_of)
        second = save_and_pack(with_outliers(model, 0.0007), tmp_path / "second")[1]
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert_same_logits(llm, model)
        ((new_addresses, new_sizes),) = llm.apply_model(places_of)
    assert (new_sizes - sizes).max() > 512  # More than alignment alone leaves free.
    assert torch.equal(new_addresses, addresses)


CHANGES = {
    "row": lambda layer: layer.weight.data[3].copy_(torch.randint(1 << 14, (256,)).short().view(torch.bfloat16)),
    "data": lambda layer: setattr(layer.weight, "data", torch.ones(256, 256, dtype=torch.bfloat16)),
    "parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.unpack() * 2, False)),
}


def test_no_change_to_a_weight_goes_unseen_by_graphs(llama):
    from welter.integrations.vllm.graphs import Watch

    with engine(llama[1]) as llm:
        (layer,) = llm.apply_model(lambda model: model.model.layers[0].mlp.down_proj)
        watch, x = Watch(), torch.eye(256, dtype=torch.bfloat16, device=layer.weight.device)
        assert not watch.has_moved(ranks_share_graphs=False)
        for change in CHANGES.values():
            with torch.device(x.device):
                change(layer)
            assert watch.has_moved(ranks_share_graphs=False)
            assert_near(layer.quant_method.apply(layer, x), layer.weight.detach().contiguous().t())


@pytest.mark.gpu
@pytest.mark.parametrize(("level", "architecture"), [(1, "llama"), (2, "qwen3_moe")])
def test_graphs_follow_reloads_between_sleeps(level, architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # Sleep mode serves one engine in a process.
    # With every expert chosen, no rounding can tip a router.
    settings = {"num_experts_per_tok": 4} if architecture == "qwen3_moe" else {"tie_word_embeddings": True}
    models = [with_outliers(small_model(architecture, initializer_range=0.05, **settings), s) for s in (0, 0.015)]
    bundles = [save_and_pack(model, tmp_path / str(index))[1] for index, model in enumerate(models)]
    # vLLM checks that sleeping frees memory on the whole GPU. A large cache outweighs what other tests take meanwhile.
    with engine(bundles[0], enable_sleep_mode=True, enforce_eager=False, kv_cache_memory_bytes=4 << 30) as llm:
        for index in (1, 0, 1):
            llm.sleep(level)
            llm.wake_up(["weights"])
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(bundles[index])})
            llm.wake_up(["kv_cache"])
            assert_same_logits(llm, models[index])


def test_a_budget_is_met_with_as_little_huffman_as_will_do(llama, tmp_path):
    sizes = []
    for layout in ("palette", "huffman"):
        with engine(llama[1], layout) as llm:
            sizes.append(weights_of(llm, tmp_path)[0][1])
    with engine(llama[1], welter={"memory": sum(sizes) // 2}) as llm:
        assert_same_logits(llm, load(llama[0]))
        ((packed, weight_bytes),) = weights_of(llm, tmp_path)
    assert {layout for _, layout in packed.values()} == {"palette", "huffman"}
    assert sizes[1] < weight_bytes <= sum(sizes) // 2


@pytest.mark.parametrize("mode", ["exact", "batch_invariant"])
def test_a_mode_reaches_every_product(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "batch_invariant")))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # That variable makes vLLM patch PyTorch for good.
    reference = small_model()
    with engine(save_and_pack(reference, tmp_path)[1], welter={"exact": mode == "exact"}) as llm:
        if mode == "exact" or torch.cuda.is_available():  # vLLM's own batch-invariant kernels need a GPU.
            assert_same_logits(llm, reference)
        assert llm.collective_rpc("products_that_agree", args=(mode,)) == [[True] * 6]


def test_a_delta_is_served_with_a_base_that_has_moved(llama, tmp_path):
    tuned = load(llama[0])
    tuned.model.layers[0].mlp.down_proj.weight.data[::2] *= 1.5
    tuned.save_pretrained(tmp_path / "tuned")
    welter.pack(tmp_path / "tuned", tmp_path / "delta", base=shutil.copytree(llama[1], tmp_path / "base"))
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with engine(tmp_path / "delta", welter={"base": str(moved)}) as llm:
        assert_same_logits(llm, tuned)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("damaged", r"model\.safetensors"),
        ("model.layers.0.mlp.down_proj.weight", r"no weights .*0\.mlp\.down_proj"),
        ("model.norm.weight", r"not initialized .*model\.norm"),
    ],
)
def test_bad_bundles_are_refused(fault, message, llama, tmp_path):
    folder, bundle = shutil.copytree(llama[0], tmp_path / "model"), tmp_path / "bundle"
    if fault.endswith(".weight"):
        tensors = safetensors.torch.load_file(llama[0] / "model.safetensors")
        del tensors[fault]
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    welter.pack(folder, bundle)
    if fault == "damaged":
        flip_bit(bundle / "model.safetensors")
    with pytest.raises((ValueError, welter.Error), match=message), engine(bundle):
        pass


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bundle_whose_config_names_no_dtype_has_that_of_its_tensors(dtype, tmp_path):
    from vllm import EngineArgs

    small_model(dtype=dtype).save_pretrained(tmp_path / "model")
    edit_config(tmp_path / "model", dtype=None)
    welter.pack(tmp_path / "model", tmp_path / "bundle")
    assert EngineArgs(str(tmp_path / "bundle"), skip_tokenizer_init=True).create_model_config().dtype == dtype


def test_a_bundle_in_mistrals_format_is_recognised_and_has_its_dtype(tmp_path):
    from vllm import EngineArgs

    folder = tmp_path / "model"
    small_model("mistral", dtype=torch.float16).save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    sizes = {"dim": 256, "hidden_dim": 256, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "head_dim": 64}
    (folder / "params.json").write_text(json.dumps(sizes | {"vocab_size": 256, "norm_eps": 1e-5}))
    welter.pack(folder, tmp_path / "bundle")
    config = EngineArgs(str(tmp_path / "bundle"), skip_tokenizer_init=True).create_model_config()
    assert (config.quantization, config.dtype) == ("welter", torch.float16)


def quantised_weight(method, out_features, in_features):
    """Random tensors in the method's format, by the ending of their names."""

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    groups = in_features // 128
    if method == "fp8":
        weight = (100 * torch.randn(out_features, in_features)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": weight, "weight_scale_inv": torch.rand(out_features // 128, groups) / 3000}
    tensors = {
        "qzeros": torch.full((groups, out_features // 8), 0x77777777, dtype=torch.int32),
        "scales": (torch.rand(groups, out_features) / 100).bfloat16(),
    }
    if method == "awq":
        return tensors | {"qweight": words(in_features, out_features // 8)}
    return tensors | {"qweight": words(in_features // 8, out_features), "g_idx": torch.arange(in_features).int() // 128}


QUANTISERS = {
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "gptq": {"bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "awq": {"bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}


@pytest.mark.parametrize("method", QUANTISERS)
def test_a_quantised_bundle_gives_the_same_logits_as_its_original(method, tmp_path):
    if method == "fp8" and not (torch.cuda.is_available() or torch.cpu._is_amx_tile_supported()):
        pytest.skip("vLLM's FP8 needs a GPU, or a CPU with AMX")
    if not (torch.cuda.is_available() or torch.cpu._is_avx512_supported()):
        pytest.skip("vLLM's GPTQ and AWQ need a GPU, or a CPU with AVX-512")
    folder = tmp_path / "model"
    small_model(hidden_size=256, intermediate_size=512, num_attention_heads=2, num_key_value_heads=2).save_pretrained(
        folder
    )
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    # GPTQ and AWQ are not told that attention stays BF16, and have to find that out from the files.
    for name in [name for name in tensors if ".mlp." in name or (method == "fp8" and "_proj." in name)]:
        parts = quantised_weight(method, *tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + ending: tensor for ending, tensor in parts.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": method} | QUANTISERS[method])
    welter.pack(folder, tmp_path / "bundle")
    with engine(folder) as llm:
        expected = centred_logits(llm)
    with engine(tmp_path / "bundle") as llm:
        assert torch.equal(centred_logits(llm), expected)
    if method == "fp8":
        with pytest.raises(welter.Error, match="cannot read a bundle"), engine(tmp_path / "bundle", load_format="pt"):
            pass
