import pytest
import torch

import welter
import welter.torch as wt
from support import assert_same_weights, packed_names

diffusers = pytest.importorskip("diffusers")


@pytest.mark.parametrize("max_shard_size", ["1GB", "1MB"])
def test_a_pipeline_loads_with_its_transformer_packed(device, max_shard_size, tmp_path):
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=4, attention_head_dim=64, out_channels=4, num_layers=1, sample_size=8
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler()).to(torch.bfloat16)
    pipeline.save_pretrained(tmp_path / "model", max_shard_size=max_shard_size)
    welter.pack(tmp_path / "model", tmp_path / "bundle")

    reference, packed = (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / name, torch_dtype=torch.bfloat16).to(device)
        for name in ("model", "bundle")
    )
    assert "transformer_blocks.0.attn1.to_q.weight" in packed_names(packed.transformer)
    assert_same_weights(packed.transformer, reference.transformer)
    assert_same_weights(packed.vae, reference.vae)

    def image(pipeline):
        return pipeline([1], num_inference_steps=2, output_type="np", generator=torch.Generator().manual_seed(0)).images

    assert abs(image(packed) - image(reference)).mean() < 0.01
    wt.compress(packed.transformer, exact=True)
    assert (image(packed) == image(reference)).all()
