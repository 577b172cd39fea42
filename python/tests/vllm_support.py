"""Small vLLM engines, and what the tests of the plugin ask of them."""

import contextlib
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import welter.torch as wt
from support import (
    assert_near,
    logits_of,
    random_tokens,
)
from welter import _core

load = AutoModelForCausalLM.from_pretrained
TOKENS = random_tokens(batch=1, length=12)
SMALL_ENGINE = {"max_model_len": 128, "max_num_seqs": 4, "kv_cache_memory_bytes": 64 << 20}
SMALL_ENGINE["gpu_memory_utilization"] = 0.1  # vLLM would not start beside anything else on the GPU.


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

    def watch_norms(self):
        self._norms = []
        _core.add_rms_norm = lambda *args, run=_core.add_rms_norm: self._norms.append(run(*args))

    def norms_run(self):
        return len(self._norms)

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
    ranks = options.get("tensor_parallel_size", 1)
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    defaults = SMALL_ENGINE | {"enforce_eager": True, "skip_tokenizer_init": True, "max_logprobs": -1}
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
