"""Small vLLM engines, and what the tests of the plugin ask of them."""

import contextlib
import importlib.util
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import welter.torch as wt
from support import (
    ARCHITECTURES,
    VOCABULARY,
    assert_near,
    logits_of,
    random_tokens,
)
from welter import _core

load = AutoModelForCausalLM.from_pretrained
TOKENS = random_tokens(batch=1, length=12)
SMALL_ENGINE = {"max_model_len": 128, "max_num_seqs": 4, "kv_cache_memory_bytes": 64 << 20}
SMALL_ENGINE["gpu_memory_utilization"] = 0.1  # vLLM would not start beside anything else on the GPU.
SAMPLING = {"logprobs": -1, "detokenize": False, "ignore_eos": True}


class Probe:
    """Methods that vLLM adds to each of its workers."""

    def save_weights(self, folder):
        model = self.model_runner.get_model()
        packed = {
            name: (weight.unpack().cpu(), weight._storage.info.layout)
            for name, weight in model.named_parameters()
            if isinstance(weight, wt.PackedTensor)
        }
        torch.save((packed, wt.weight_bytes(model)), Path(folder) / f"rank{self.rank}.pt")

    def streamed_bytes(self):
        storages = {getattr(weight, "_storage", None) for weight in self.model_runner.get_model().parameters()}
        return sum(each.nbytes for each in storages if each is not None and each.is_streamed)

    def save_draft_weights(self, file):
        weights = self.get_draft_model().named_parameters()
        torch.save({name: each.unpack().cpu() for name, each in weights if isinstance(each, wt.PackedTensor)}, file)

    def rehearse(self):
        """A CPU's eager worker skips the dummy step in which vLLM makes the buffers of a pipeline."""
        self.model_runner._dummy_run(4)

    def pool_entries_in_use(self):
        return sum(pool.used for pool in self.welter_store.pools.values())

    def watch_norms(self):
        self._norms = []
        _core.add_rms_norm = lambda *args, run=_core.add_rms_norm: self._norms.append(run(*args))

    def norms_run(self):
        return len(self._norms)

    def swiglu_roundings(self):
        methods = (getattr(layer, "quant_method", None) for layer in self.model_runner.get_model().modules())
        return [method.swiglu for method in dict.fromkeys(methods) if getattr(method, "swiglu", None)]

    def products_that_agree(self, mode):
        """For each packed layer: with PyTorch's product if `mode` is "exact", and otherwise with a larger batch."""
        agree = []
        for layer in self.model_runner.get_model().modules():
            if isinstance(weight := getattr(layer, "weight", None), wt.PackedTensor):
                x = torch.randn(70, weight.shape[1], device=weight.device).bfloat16()
                expected = x[:4] @ weight.unpack().t() if mode == "exact" else layer.quant_method.apply(layer, x)[:4]
                agree.append(torch.equal(layer.quant_method.apply(layer, x[:4]), expected))
        return agree


@contextlib.contextmanager
def engine(folder, layout=None, welter=None, **options):
    from vllm import LLM
    from vllm.compilation import monitor
    from vllm.distributed import cleanup_dist_env_and_memory

    monitor.cudagraph_capturing_enabled = True  # Up to 0.33, the older runner leaves it off for the whole process.
    ranks = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    defaults = SMALL_ENGINE | {"enforce_eager": True, "skip_tokenizer_init": True, "max_logprobs": -1}
    if torch.cuda.is_available() and importlib.util.find_spec("flashinfer") is None:
        defaults["gdn_prefill_backend"] = "triton"  # vLLM's default would import it all the same.
    if asked := (welter or {}) | ({} if layout is None else {"layout": layout}):
        options["additional_config"] = {"welter": asked}
    llm = None
    try:
        llm = LLM(str(folder), worker_extension_cls="vllm_support.Probe", **defaults | options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def weights_of(llm, folder):
    """For each rank, its packed weights as {name: (values, layout)}, and the bytes of all its weights."""
    llm.collective_rpc("save_weights", args=(str(folder),))
    return [torch.load(file) for file in sorted(folder.glob("rank*.pt"))]


def centred_logits(llm, **options):
    """After each prefix of the prompt, which meets products of several token counts."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": TOKENS[0, :length].tolist()} for length in range(1, TOKENS.shape[1] + 1)]
    sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=-1, detokenize=False)
    outputs = [result.outputs[0].logprobs[0] for result in llm.generate(prompts, sampling, use_tqdm=False, **options)]
    logprobs = torch.tensor([[output[token].logprob for token in range(len(output))] for output in outputs])
    return logprobs - logprobs.mean(1, keepdim=True)


def assert_same_logits(llm, reference, **options):
    expected = logits_of(reference, TOKENS)[0].float()
    assert_near(centred_logits(llm, **options), expected - expected.mean(1, keepdim=True))


def with_outliers(model, share):
    for weight in model.parameters():
        weight.data[torch.rand(weight.shape) < share] *= 2**-20
    return model


def model_of(architecture="llama", **overrides):
    """Its weights are large enough that attention prefers some tokens, and weighs in the logits."""
    settings = ARCHITECTURES["llama"] | {"num_hidden_layers": 2, "initializer_range": 0.06} | overrides
    config = AutoConfig.for_model(architecture, **settings)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def generate(llm, prompts, tokens=12):
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=tokens, temperature=0, **SAMPLING)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


def logits_in(steps):
    return centred(torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps]))


def assert_right(results, reference, tokens=12, answers=1):
    """The steps' logits are those of a float32 model that is given the same tokens."""
    reference = reference.float()
    for result in results:
        assert len(result.outputs) == answers
        for output in result.outputs:
            assert len(output.token_ids) == tokens
            expected = logits_of(reference, torch.tensor([[*result.prompt_token_ids, *output.token_ids]]))[0]
            assert_near(logits_in(output.logprobs), centred(expected[-tokens - 1 : -1]), tolerance=0.035)


def graphed():
    """On a GPU, with vLLM's compiler and both kinds of graph."""
    sizes = {"compilation_config": {"cudagraph_capture_sizes": [4, 8, 48]}}
    return sizes | {"enforce_eager": False} if torch.cuda.is_available() else {}


def eagle_in(folder):
    head = model_of(num_hidden_layers=1)
    weights = head.model.state_dict() | {"fc.weight": 0.05 * torch.randn(256, 512).bfloat16()}
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    head.config.architectures = ["LlamaForCausalLM"]
    head.config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def drafts_of(llm):
    """How many tokens were drafted, and how many of those were accepted."""
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return tuple(counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
