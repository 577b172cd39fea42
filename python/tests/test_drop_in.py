"""Bundles in the hands of other libraries' loaders, savers and trainers."""

import json
import shutil

import accelerate
import peft
import pytest
import safetensors
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import welter
import welter.torch as wt
from support import (
    assert_near,
    assert_same_bits,
    assert_same_weights,
    logits_of,
    packed_names,
    random_tokens,
    save_and_pack,
    small_model,
)
from welter import _core

load = AutoModelForCausalLM.from_pretrained
EXACT = {"quantization_config": wt.WelterConfig(exact=True)}
ROWS = [{"input_ids": row, "labels": row} for row in random_tokens()]


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def trainer_of(model, folder, **options):
    arguments = TrainingArguments(folder, report_to=[], use_cpu=True, disable_tqdm=True, learning_rate=0.01, **options)
    return Trainer(model, arguments, train_dataset=ROWS)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}, {"disable_mmap": True}], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_bundle_loads_rightly_under_another_config(architecture, options, tmp_path):
    original, bundle = save_and_pack(small_model(architecture), tmp_path, max_shard_size="1MB")
    assert_same_weights(load(bundle, config=AutoConfig.from_pretrained(original), **options), load(original))


def test_safe_open_reads_as_safetensors_does(device, tmp_path):
    tensors = {"matrix": torch.randn(300, 256).bfloat16(), "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    safetensors.torch.save_file(tensors, tmp_path / "plain.safetensors", {"note": "kept"})
    welter.pack(tmp_path / "plain.safetensors", packed := tmp_path / "packed.safetensors")
    with (
        wt.safe_open(packed, "pt", device) as ours,
        safetensors.safe_open(tmp_path / "plain.safetensors", "pt") as theirs,
    ):
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        part, expected = ours.get_slice("matrix"), theirs.get_slice("matrix")
        assert (part.get_shape(), part.get_dtype()) == (expected.get_shape(), expected.get_dtype())
        for index in (..., 7, slice(100, 130), (slice(None), slice(3, 9)), slice(5, 5)):
            assert part[index].device.type == device
            assert_same_bits(part[index], tensors["matrix"][index])
        with pytest.raises(safetensors.SafetensorError, match="absent"):
            ours.get_tensor("absent")
    for loaded in (safetensors.torch.load_file(packed, device), safetensors.torch.load(packed.read_bytes())):
        assert loaded.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert_same_bits(loaded[name], tensor)


def test_a_delta_loads_from_where_its_base_was_or_is(llama, tmp_path):
    base, tuned = shutil.copytree(llama[1], tmp_path / "base"), load(llama[0])
    tuned.model.layers[0].mlp.up_proj.weight.data[0] += 1
    tuned.save_pretrained(tmp_path / "tuned")
    welter.pack(tmp_path / "tuned", delta := tmp_path / "delta", base=base)
    assert_same_weights(load(delta), tuned)
    assert_same_weights(load(delta, config=tuned.config), tuned)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(welter.Error, match="base"):
        load(delta)
    model = load(delta, quantization_config=wt.WelterConfig(base=moved))
    assert_same_weights(model, tuned)
    with wt.safe_open(delta / "model.safetensors", base=moved) as file:
        assert_same_bits(file.get_tensor("model.embed_tokens.weight"), tuned.lm_head.weight)
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in config_in(tmp_path / "saved")


def test_a_pipeline_that_shares_files_is_saved_over(llama, tmp_path):
    for part in ("first", "second"):
        shutil.copytree(llama[0], tmp_path / "both" / part)
    (tmp_path / "both/third").symlink_to("second")
    welter.pack(tmp_path / "both", bundle := tmp_path / "bundle", share=True)
    (new := small_model()).save_pretrained(bundle / "first")
    assert welter.verify(bundle)
    assert_same_weights(load(bundle / "first"), new)
    for part in ("second", "third"):
        assert _core.is_bundle(bundle / part / "model.safetensors")
        assert_same_weights(load(bundle / part), load(llama[0]))


def test_trainer_evaluates_a_bundle(llama, tmp_path):
    trainer = trainer_of(load(llama[1], **EXACT), tmp_path)
    expected = trainer_of(load(llama[0]), tmp_path).evaluate(ROWS)["eval_loss"]
    assert trainer.evaluate(ROWS)["eval_loss"] == trainer.predict(ROWS).metrics["test_loss"] == expected


UNPACKINGS = {
    "float": lambda bundle: load(bundle).float(),
    "half": lambda bundle: load(bundle).half(),
    "to": lambda bundle: load(bundle).to(torch.float32),
    "compress": lambda bundle: wt.compress(load(bundle, quantization_config=wt.WelterConfig(merge=True)), "dense"),
    "config": lambda bundle: load(bundle, quantization_config=wt.WelterConfig("dense")),
    "dequantize": lambda bundle: load(bundle).dequantize(),
}


@pytest.mark.parametrize("way", UNPACKINGS)
def test_an_unpacked_model_saves_as_an_ordinary_one(way, llama, tmp_path):
    model = UNPACKINGS[way](llama[1])
    model.save_pretrained(tmp_path)
    assert not packed_names(model) and "quantization_config" not in config_in(tmp_path)
    assert_same_weights(load(tmp_path), load(llama[0]).to(model.dtype))


@pytest.mark.parametrize("way", ["compress", "config", "dequantize"])
def test_a_dense_model_trains_as_an_ordinary_one(way, llama, tmp_path):
    models = UNPACKINGS[way](llama[1]), load(llama[0])
    for model in models:
        trainer_of(model, tmp_path, max_steps=1, save_strategy="no").train()
    assert_same_weights(*models)


def test_a_checkpoint_in_a_bundles_folder_leaves_the_bundle_packed(llama, tmp_path):
    folder = shutil.copytree(llama[1], tmp_path / "bundle")
    (folder / "checkpoint-1").mkdir()
    load(folder).save_pretrained(folder / "checkpoint-1")
    assert _core.is_bundle(folder / "model.safetensors") and welter.verify(folder)


def test_save_pretrained_saves_the_state_that_it_is_given(llama, tmp_path):
    model = load(llama[1])
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"model.norm.weight": torch.zeros(256)})
    assert not load(tmp_path).model.norm.weight.any()


@pytest.mark.parametrize("from_bundle", [True, False])
def test_preparing_for_kbit_training_keeps_the_weights_packed(from_bundle, llama):
    model = load(llama[1]) if from_bundle else wt.compress(load(llama[0]))
    packed = packed_names(model)
    assert packed_names(peft.prepare_model_for_kbit_training(model)) == packed
    tuned = with_lora(model).train()
    tuned(random_tokens(), labels=random_tokens()).loss.backward()
    assert all(weight.grad.any() for weight in tuned.parameters() if weight.requires_grad)
    assert peft.prepare_model_for_kbit_training(load(llama[0])).dtype == torch.float32


def test_a_packed_adapter_loads_in_each_way(llama, tmp_path):
    tuned = with_lora(load(llama[0]))
    tuned.save_pretrained(tmp_path / "adapter", bundle=True)
    assert _core.is_bundle(tmp_path / "adapter" / "adapter_model.safetensors")
    injected = load(llama[1])
    injected.load_adapter(tmp_path / "adapter")
    assert_near(logits_of(injected), logits_of(tuned))
    assert_near(logits_of(load(tmp_path / "adapter")), logits_of(tuned))
    assert_same_weights(peft.PeftModel.from_pretrained(load(llama[1]), tmp_path / "adapter"), tuned)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_training_resumes_from_a_packed_checkpoint(adapt, llama, tmp_path):
    first, second = adapt(load(llama[0])), adapt(load(llama[0]))
    trainer_of(first, tmp_path / "run", max_steps=2, save_steps=1).train()
    welter.pack(tmp_path / "run" / "checkpoint-1", tmp_path / "bundle")
    trainer_of(second, tmp_path / "again", max_steps=2, save_strategy="no").train(str(tmp_path / "bundle"))
    assert_same_weights(second, first)


def test_weights_that_torch_saved_load_from_a_bundle(llama, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load(llama[0]).state_dict(), folder / "pytorch_model.bin")
    welter.pack(folder, tmp_path / "bundle")
    assert (tmp_path / "bundle/pytorch_model.bin").stat().st_size < 0.9 * (folder / "pytorch_model.bin").stat().st_size
    assert_same_weights(load(tmp_path / "bundle"), load(llama[0]))


def test_a_sentence_transformer_loads(tmp_path):
    library = pytest.importorskip("sentence_transformers", reason="`make test-versions` installs it")
    from sentence_transformers import models
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    small_model(vocab_size=len(tokenizer)).model.save_pretrained(tmp_path / "base")
    modules = [models.Transformer(str(tmp_path / "base")), models.Pooling(256), models.Dense(256, 256)]
    library.SentenceTransformer(modules=modules).bfloat16().save(str(tmp_path / "model"))
    welter.pack(tmp_path / "model", tmp_path / "bundle")
    reference, packed = (
        library.SentenceTransformer(str(tmp_path / name), device="cpu") for name in ("model", "bundle")
    )
    assert packed_names(packed)
    assert_same_weights(packed, reference)
    assert_near(*(model.encode(["one", "and two"], convert_to_tensor=True) for model in (packed, reference)))


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_layers_on_disk_are_read_from_the_bundle(device, architecture, tmp_path):
    original, bundle = save_and_pack(small_model(architecture, num_hidden_layers=2), tmp_path)
    here = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], here)
    places |= dict.fromkeys(["model.layers.1", "lm_head"], "disk")
    model = load(bundle, device_map=places, offload_folder=tmp_path / "offload", **EXACT)
    assert model.lm_head.weight.is_meta and "model.layers.0.self_attn.q_proj.weight" in packed_names(model)
    # Experts that are stored one by one are stacked, and written out as they are for any checkpoint.
    assert all("experts" in file.name for file in (tmp_path / "offload").iterdir())
    tokens = random_tokens(device=device)
    assert_near(logits_of(model, tokens), logits_of(load(original, device_map=device), tokens))
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(load(tmp_path / "saved"), load(original))


def test_accelerate_offloads_a_packed_model_and_loads_a_bundle(device, llama, tmp_path):
    tokens = random_tokens(device=device)
    expected = logits_of(load(llama[0], device_map=device), tokens)
    model = accelerate.disk_offload(load(llama[1]), tmp_path, torch.device(device))
    assert_near(logits_of(model, tokens), expected)
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama[0]))
    accelerate.load_checkpoint_in_model(fresh, str(llama[1] / "model.safetensors"))
    assert_same_weights(fresh, load(llama[0]))
