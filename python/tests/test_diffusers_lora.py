"""A pipeline's LoRAs, on packed denoisers and text encoders, do at each step what they do on the originals."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

import welter
import welter.torch as wt
from support import assert_near, assert_same_bits, assert_same_weights, packed_names

diffusers = pytest.importorskip("diffusers")


def small_clip():
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(**sizes, vocab_size=4, bos_token_id=1, eos_token_id=2)
    return transformers.CLIPTextModel(config)


def small_flux():
    sizes = {"num_layers": 1, "num_single_layers": 0, "attention_head_dim": 64, "num_attention_heads": 4}
    sizes |= {"in_channels": 256, "joint_attention_dim": 256, "pooled_projection_dim": 256}
    transformer = diffusers.FluxTransformer2DModel(**sizes, axes_dims_rope=(16, 24, 24))
    return diffusers.FluxPipeline(None, None, small_clip(), None, None, None, transformer)


def small_sd():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(**blocks, block_out_channels=[128], cross_attention_dim=256, sample_size=64)
    return diffusers.StableDiffusionPipeline(None, small_clip(), None, unet, None, None, None, None, False)


def parts_of(pipeline):
    return {name: each for name, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}


@torch.no_grad()
def output_of(pipeline):
    device = pipeline.text_encoder.device
    text = pipeline.text_encoder(torch.tensor([[1, 3, 0, 2]], device=device))
    noise = torch.randn(2048, generator=torch.Generator().manual_seed(0)).to(text[0])
    if isinstance(pipeline, diffusers.StableDiffusionPipeline):
        return pipeline.unet(noise[:64].view(1, 4, 4, 4), 3, text[0]).sample
    x, places = noise[: 4 * pipeline.transformer.config.in_channels].view(1, 4, -1), noise[:12].view(4, 3)
    return pipeline.transformer(x, text[0], text.pooler_output, noise[:1], places, places).sample


def random_lora(pipeline, **options):
    lora = {}
    for part, model in parts_of(pipeline).items():
        targets = ["to_q", "to_v", "to_out.0", "conv1", "x_embedder", "q_proj", "fc1"]
        config = LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False, **options)
        tuned = inject_adapter_in_model(config, copy.deepcopy(model))
        lora |= {f"{part}.{name}": weight for name, weight in get_peft_model_state_dict(tuned).items()}
    return lora


def with_packed_twin(build, folder, device, dtype=torch.bfloat16, **options):
    """The original pipeline, and one whose models are loaded from bundles."""
    original, packed = build().to(dtype), {}
    for name, model in parts_of(original).items():
        model.eval().save_pretrained(folder / name)
        welter.pack(folder / name, folder / f"{name}.welter")
        config = wt.WelterConfig(**options)
        packed[name] = type(model).from_pretrained(
            folder / f"{name}.welter", torch_dtype=dtype, quantization_config=config
        )
    return original.to(device), type(original)(**original.components | packed).to(device)


def packed_layers(pipeline):
    return {
        part: {n.replace(".base_layer", "") for n in packed_names(each)} for part, each in parts_of(pipeline).items()
    }


@pytest.mark.parametrize(
    ("build", "options"),
    [
        pytest.param(small_flux, {"exact": True}, id="flux-exact"),
        pytest.param(small_flux, {"layout": "huffman", "merge": True}, id="flux-merged"),
        pytest.param(small_flux, {"exact": True, "offload": True}, id="flux-streamed"),
        pytest.param(small_sd, {"exact": True, "all_weights": True, "dtype": torch.float16}, id="unet-fp16"),
    ],
)
def test_loras_are_loaded_scaled_fused_and_unloaded(device, build, options, tmp_path):
    original, packed = with_packed_twin(build, tmp_path, device, **options)
    first, second, layers = random_lora(original), random_lora(original), packed_layers(packed)
    assert all(layers.values())
    steps = [  # Each, and whether it changes the output by more than a rounding.
        (lambda pipeline: pipeline.load_lora_weights(dict(first), adapter_name="first"), True),
        (lambda pipeline: pipeline.load_lora_weights(dict(second), adapter_name="second"), True),
        (lambda pipeline: pipeline.set_adapters(["first", "second"], [0.5, -1.0]), True),
        (lambda pipeline: pipeline.fuse_lora(list(layers)), False),
        (lambda pipeline: pipeline.unfuse_lora(list(layers)), False),
        (lambda pipeline: pipeline.delete_adapters("second"), True),
        (lambda pipeline: pipeline.unload_lora_weights(), True),
        (lambda pipeline: pipeline.load_lora_weights(dict(second)), True),
        (lambda pipeline: pipeline.fuse_lora(list(layers), safe_fusing=True), False),
        (lambda pipeline: pipeline.unload_lora_weights(), False),
    ]
    before = output_of(original).float()
    for step, changes in steps:
        step(original), step(packed)
        expected = output_of(original)
        (assert_same_bits if "exact" in options else assert_near)(output_of(packed), expected)
        assert ((expected - before).norm() > 0.03 * before.norm()) == changes
        assert packed_layers(packed) == layers
        for name, model in parts_of(packed).items():
            assert_same_weights(model, getattr(original, name))
        before = expected.float()


def test_a_dora_is_fused_and_unfused(device, tmp_path):
    original, packed = with_packed_twin(small_flux, tmp_path, device, exact=True)
    layers, config = packed_layers(packed), LoraConfig(target_modules=["to_q"], init_lora_weights=False, use_dora=True)
    for step in (
        lambda model: model.add_adapter(config),
        lambda model: model.fuse_lora(),
        lambda model: model.unfuse_lora(),
    ):
        for pipeline in (original, packed):
            torch.manual_seed(0)
            step(pipeline.transformer)
        assert_same_bits(output_of(packed), output_of(original))
        assert packed_layers(packed) == layers


def test_a_control_lora_widens_a_packed_layer_and_narrows_it_again(device, tmp_path):
    original, packed = with_packed_twin(small_flux, tmp_path, device, exact=True)
    assert "x_embedder.weight" in packed_names(packed.transformer)
    lora = {"lora_A.weight": torch.randn(4, 512) / 20, "lora_B.weight": torch.randn(256, 4)}
    for pipeline in (original, packed):
        pipeline.load_lora_weights({f"transformer.x_embedder.{name}": weight for name, weight in lora.items()})
    assert packed.transformer.config.in_channels == 512
    assert_same_bits(output_of(packed), output_of(original))
    for pipeline in (original, packed):
        pipeline.unload_lora_weights(reset_to_overwritten_params=True)
    assert_same_weights(packed.transformer, original.transformer)
    assert_same_bits(output_of(packed), output_of(original))
