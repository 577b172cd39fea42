"""Mixtures of experts in the real vLLM. `make test-vllm` runs this."""

import copy
import dataclasses
import json
import multiprocessing
import os
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import welter
from support import ARCHITECTURES, assert_near, assert_same_bits, flip_bit, logits_of, save_and_pack, small_model
from vllm_support import TOKENS, assert_right, assert_same_logits, centred_logits, engine, generate, load, weights_of

pytestmark = pytest.mark.usefixtures("private_vllm")

PLUGIN = "welter.integrations.vllm.experts"
EXPERTS = {
    "mixtral": ("mixtral", {}, {}),
    "stacked_checkpoint": ("qwen3_moe", {"save_original_format": False}, {}),
    "tensor_parallel": ("mixtral", {}, {"tensor_parallel_size": 2}),
    "expert_parallel": ("qwen3_moe", {}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.vllm_ci] * (case in ("mixtral", "expert_parallel"))) for case in EXPERTS],
)
def test_experts(case, tmp_path):
    architecture, save_options, options = EXPERTS[case]
    reference = small_model(architecture, initializer_range=0.05)  # So that the experts weigh in the logits.
    with engine(save_and_pack(reference, tmp_path, **save_options)[1], **options) as llm:
        assert_same_logits(llm, reference)
        held = weights_of(llm, tmp_path)
    parts = [values for packed, _ in held for name, (values, _) in packed.items() if name.endswith("w2_weight")]
    joined = torch.cat(parts, 0 if case == "expert_parallel" else 2)
    assert_same_bits(joined, reference.model.layers[0].mlp.experts.down_proj)


def add_uneven_collectives():
    """vLLM's CPU build lacks these two, which data parallelism needs for any model."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def from_all(communicator, tensor):
        tensors = [None] * communicator.world_size
        torch.distributed.all_gather_object(tensors, tensor, group=communicator.cpu_group)
        return tensors

    def gather(communicator, tensors, dim, sizes):
        return [torch.cat(from_all(communicator, tensor), dim) for tensor in tensors]

    def reduce_and_scatter(communicator, tensor, dim, sizes):
        return sum(from_all(communicator, tensor)).split(sizes, dim)[communicator.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather, reduce_and_scatter


def answer_as_rank(rank, bundle, ports):
    """With the experts cut in two, and then with half of them on each rank. The ranks' batches differ in size."""
    add_uneven_collectives()
    prompts, answers = [TOKENS[0, : 3 + 7 * rank + index].tolist() for index in range(1 + 2 * rank)], []
    for is_expert_parallel, port in enumerate(ports):
        settings = {"RANK": rank, "RANK_LOCAL": rank, "SIZE": 2, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
        os.environ |= {f"VLLM_DP_{name}": str(value) for name, value in settings.items()}
        with engine(bundle, enable_expert_parallel=bool(is_expert_parallel), distributed_executor_backend="uni") as llm:
            answers += generate(llm, prompts, 4)
    return answers


@pytest.mark.vllm_ci
def test_data_parallel_ranks_exchange_their_tokens(tmp_path):
    """With every expert chosen, no rounding can tip a router."""
    from vllm.utils.network_utils import get_open_port

    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs")
    reference = small_model("qwen3_moe", initializer_range=0.05, num_experts_per_tok=4)
    bundle, ports = save_and_pack(reference, tmp_path)[1], [get_open_port(), get_open_port()]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for answers in pool.starmap_async(answer_as_rank, [(rank, bundle, ports) for rank in (0, 1)], 1).get(900):
            assert_right(answers, reference, tokens=4)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_experts_take_a_batch_each_as_low_latency_backends_give_them(architecture, tmp_path, monkeypatch):
    """vLLM has a dispatcher of that format for one rank. Like DeepEP's, this one leaves rubbish in unused slots."""
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate

    class Dispatcher(BatchedPrepareAndFinalize):
        def prepare(self, *args, **kwargs):
            batches, *others = super().prepare(*args, **kwargs)
            return batches.masked_fill((batches == 0).all(-1, keepdim=True), torch.nan), *others

        def finalize(self, *args):
            reductions.append(type(args[-1]))
            super().finalize(*args)

    reductions = []
    monkeypatch.setattr(f"{PLUGIN}.maybe_make_prepare_finalize", lambda *_, **__: Dispatcher(128, 4, 1, 0))
    reference = gpt_oss(choices=4) if architecture == "gpt_oss" else small_model(architecture, initializer_range=0.05)
    with engine(save_and_pack(reference, tmp_path)[1], max_num_batched_tokens=128) as llm:
        assert_same_logits(llm, reference)
    assert set(reductions) == {TopKWeightAndReduceDelegate}


def test_experts_that_a_backend_pads_load_and_reload(tmp_path, monkeypatch):
    """DeepEP takes only some hidden sizes, and vLLM leaves the padding unwritten."""
    from vllm.model_executor.model_loader.reload import meta

    def with_rubbish(tensor, materialise=meta.materialize_meta_tensor):
        tensor = materialise(tensor)
        if tensor.dim() == 3:
            tensor.data.fill_(torch.nan)
        return tensor

    rounding = "vllm.model_executor.layers.fused_moe.all2all_utils.maybe_roundup_layer_hidden_size"
    monkeypatch.setattr(rounding, lambda *_: 384)
    monkeypatch.setattr(meta, "materialize_meta_tensor", with_rubbish)
    first, second = (small_model("mixtral", initializer_range=0.05, num_experts_per_tok=4) for _ in range(2))
    with engine(save_and_pack(first, tmp_path / "first")[1]) as llm:
        assert_same_logits(llm, first)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(save_and_pack(second, tmp_path)[1])})
        llm.reset_prefix_cache()
        assert_same_logits(llm, second)
        ((packed, _),) = weights_of(llm, tmp_path)
    assert [values.shape for name, (values, _) in packed.items() if name.endswith("w2_weight")] == [(4, 384, 256)]


def test_padding_tokens_choose_no_expert_however_a_backend_marks_them():
    from welter.integrations.vllm.experts import local_choices

    choices = local_choices(torch.tensor([[3, 0], [-1, 2], [4, 4]]), torch.tensor([-1, -1, 0, 1]))
    assert choices.tolist() == [[1, -1], [-1, 0], [-1, -1]]


@pytest.mark.parametrize("backend", ["moonep", "mori_low_latency", "one_of_next_year"])
def test_an_all_to_all_backend_that_cannot_work_is_refused_by_name(backend):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

    from welter.integrations.vllm.experts import check_backends

    def moe_of(backend):
        settings = {"dp_size": 2, "ep_size": 2, "use_ep": True, "all2all_backend": backend}
        parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **settings)
        return SimpleNamespace(moe_backend="auto", moe_parallel_config=parallel)

    check_backends(moe_of("deepep_low_latency"))
    with pytest.raises(welter.Error, match=f"--all2all-backend {backend} does not work"):
        check_backends(moe_of(backend))


def test_a_moe_backend_is_refused_only_where_experts_are_packed(llama, tmp_path):
    bundle = save_and_pack(small_model("mixtral"), tmp_path)[1]
    with pytest.raises(welter.Error, match="--moe-backend triton does not work"), engine(bundle, moe_backend="triton"):
        pass
    with engine(llama[1], moe_backend="triton") as llm:
        assert_same_logits(llm, load(llama[0]))


_SHARED = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "initializer_range": 0.05}
# Each has a shared expert. The first has latent attention too, and the second linear attention.
HYBRIDS = {
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "q_lora_rank": 256, "num_key_value_heads": 4},
    "qwen3_next": {"num_experts": 4, "shared_expert_intermediate_size": 128}
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_hybrid_architectures_match_vllms_own_bf16(architecture, tmp_path):
    config = AutoConfig.for_model(architecture, **ARCHITECTURES["llama"] | _SHARED | HYBRIDS[architecture])
    original, bundle = save_and_pack(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tmp_path)
    with engine(original) as llm:
        expected = centred_logits(llm)
    with engine(bundle) as llm:
        assert_near(centred_logits(llm), expected)
        assert any("shared_expert" in name for name in weights_of(llm, tmp_path)[0][0])


def gpt_oss(choices=2):
    """Its gates are large enough to be clamped, and its biases weigh in the logits."""
    sizes = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": choices, "intermediate_size": 192}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **ARCHITECTURES["llama"] | sizes))
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj_bias.data.normal_(std=4)
        layer.mlp.experts.down_proj_bias.data.normal_(std=0.5)
        layer.mlp.experts.gate_up_proj.data *= 4
    return model.bfloat16().eval()


@pytest.mark.parametrize("ranks", [1, 2])
def test_gpt_oss_loads_and_reloads_packed(ranks, tmp_path):
    """With every expert chosen, no rounding can tip a router."""
    first, second = (save_and_pack(gpt_oss(choices=4), tmp_path / name) for name in ("first", "second"))
    with engine(first[1], tensor_parallel_size=ranks) as llm:
        assert_same_logits(llm, load(first[0]))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second[1])})
        llm.reset_prefix_cache()
        assert_same_logits(llm, load(second[0]))
        held = weights_of(llm, tmp_path)
    parts = [packed["model.layers.1.mlp.experts.routed_experts.w13_weight"][0] for packed, _ in held]
    assert_same_bits(torch.cat(parts, 1), load(second[0]).model.layers[1].mlp.experts.gate_up_proj.mT)


def test_damage_among_experts_is_reported_under_its_tensors_name(tmp_path):
    bundle = save_and_pack(small_model("qwen3_moe", num_experts=16), tmp_path)[1]
    flip_bit(bundle / "model.safetensors")
    with pytest.raises(welter.Error, match=r"experts\.\d+\.\w+_proj.* is damaged"), engine(bundle):
        pass


def with_adapted_experts(model, folder, rank=8):
    """Writes a random adapter in the form that vLLM expects for this model, and returns a copy with it merged in."""
    merged, tensors = copy.deepcopy(model), {}
    for index, layer in enumerate(merged.model.layers):
        experts, prefix = layer.mlp.experts, f"base_model.model.model.layers.{index}.mlp.experts"
        if experts.is_transposed:
            stacks = {".base_layer": experts.gate_up_proj.data.mT, "": experts.down_proj.data.mT}
        else:
            gate, up = experts.gate_up_proj.data.chunk(2, dim=1)
            stacks = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data}
        for name, stack in stacks.items():
            count, height, width = stack.shape
            a, b = torch.randn(count, rank, width).bfloat16() / 4, torch.randn(count, height, rank).bfloat16() / 16
            stack += b @ a
            if experts.is_transposed:
                factors = {f"{prefix}{name}": (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))}
            else:
                factors = {f"{prefix}.{expert}.{name}": (a[expert], b[expert]) for expert in range(count)}
            for module, pair in factors.items():
                tensors |= {f"{module}.lora_{side}.weight": each.clone() for side, each in zip("AB", pair, strict=True)}
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": ["experts"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


@pytest.fixture
def lora_kernels(monkeypatch):
    """vLLM's CPU build has none for experts, so there these stand in for them."""
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    def terms(wrapper, x, a_stacks, b_stacks, ids):
        slots = wrapper.token_lora_indices[: len(ids), None].expand_as(ids)
        parts = [b[slots, ids] @ (a[slots, ids] @ x.unsqueeze(-1)) for a, b in zip(a_stacks, b_stacks, strict=True)]
        return torch.cat(parts, dim=2).squeeze(-1) * (slots >= 0).unsqueeze(-1)

    def add_w13(wrapper, y, x, a_stacks, b_stacks, ids, *args, **kwargs):
        y += terms(wrapper, x.unsqueeze(1), a_stacks, b_stacks, ids)
        return None, ids, None, None

    def add_w2(wrapper, y, x, a_stacks, b_stacks, weights, order, ids, *args, **kwargs):
        y += terms(wrapper, x.view(*ids.shape, -1), a_stacks, b_stacks, ids) * weights.unsqueeze(-1)

    monkeypatch.setattr(PunicaWrapperCPU, "add_lora_w13", add_w13)
    monkeypatch.setattr(PunicaWrapperCPU, "add_lora_w2", add_w2)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_adapters_apply_to_packed_experts(architecture, lora_kernels, tmp_path):
    """Two adapters and none, in one batch. On a GPU both models decode in graphs, and the first is compiled."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    base = gpt_oss() if architecture == "gpt_oss" else small_model(architecture, initializer_range=0.05)
    references = [base, *(with_adapted_experts(base, tmp_path / name) for name in "12")]
    requests = [None, *(LoRARequest(name, int(name), str(tmp_path / name)) for name in "12")]
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "enforce_eager": not torch.cuda.is_available()}
    if architecture == "gpt_oss":
        options["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    prompt, sampling = TOKENS[0].tolist(), SamplingParams(max_tokens=16, seed=0, logprobs=-1, detokenize=False)
    with engine(save_and_pack(base, tmp_path)[1], **options) as llm:
        results = llm.generate([{"prompt_token_ids": prompt}] * 3, sampling, lora_request=requests, use_tqdm=False)
        ((packed, _),) = weights_of(llm, tmp_path)
    assert sum(name.endswith(("w13_weight", "w2_weight")) for name in packed) == 2 * len(base.model.layers)

    for result, own in zip(results, references, strict=True):
        (output,) = result.outputs
        actual = torch.tensor([[step[token].logprob for token in range(len(step))] for step in output.logprobs])
        for reference in references:
            expected = logits_of(reference, torch.tensor([prompt + list(output.token_ids)]))[0, len(prompt) - 1 : -1]
            errors = (actual - expected).std(dim=1) / expected.std(dim=1)
            # Not at every step: a rounding can tip a router to another expert.
            assert errors.quantile(0.8) < 0.03 if reference is own else errors.min() > 0.1


def test_experts_reload_under_lora(lora_kernels, tmp_path):
    """From stacks, since under LoRA vLLM 0.32 looks for single experts by other names than a checkpoint's."""
    first, second = (small_model("qwen3_moe", initializer_range=0.05, num_experts_per_tok=4) for _ in range(2))
    bundle = save_and_pack(second, tmp_path, save_original_format=False)[1]
    with engine(save_and_pack(first, tmp_path / "first")[1], enable_lora=True, max_lora_rank=8) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(bundle)})
        assert_same_logits(llm, second)
