"""`--cpu-offload-gb` on packed weights. On a GPU the engine compiles the model and captures CUDA graphs."""

import pytest
import torch

import welter.torch as wt
from support import save_and_pack, small_model
from vllm_support import assert_same_logits, engine, weights_of

pytestmark = pytest.mark.usefixtures("private_vllm")


@pytest.mark.parametrize(("architecture", "share"), [("llama", 0.6), ("llama", 0.1), ("qwen3_moe", 2)])
def test_the_gpu_keeps_no_more_than_it_would_of_bf16_and_the_rest_is_streamed(architecture, share, tmp_path):
    # The ring holds about a layer, so with fewer layers it would take all the room that packing saves.
    first, second = (small_model(architecture, num_hidden_layers=6) for _ in range(2))
    bundles = [save_and_pack(model, tmp_path / name)[1] for name, model in [("first", first), ("second", second)]]
    original_bytes = wt.weight_bytes(first)
    options = {"cpu_offload_gb": share * original_bytes / 2**30, "enforce_eager": not torch.cuda.is_available()}
    with engine(bundles[0], **options) as llm:
        ((_, packed_bytes),), (streamed_bytes,) = weights_of(llm, tmp_path), llm.collective_rpc("streamed_bytes")
        assert packed_bytes - streamed_bytes <= max(1 - share, 0.02) * original_bytes
        assert (streamed_bytes > 0) == (share > 0.3) and streamed_bytes < share * original_bytes
        assert_same_logits(llm, first)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(bundles[1])})
        llm.reset_prefix_cache()
        assert_same_logits(llm, second)
        assert llm.collective_rpc("streamed_bytes") == [pytest.approx(streamed_bytes, rel=0.02)]
