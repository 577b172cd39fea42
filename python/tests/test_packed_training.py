"""A packed model trains, is saved and resumes as the model that it stands in for does."""

import copy
import io

import accelerate
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import welter.torch as wt
from support import assert_same_weights, logits_of, packed_names, random_tokens, save_and_pack, small_model

ROWS = [{"input_ids": row, "labels": row} for row in random_tokens()]


def trainable_names(model):
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}


def saved_and_loaded(model, **options):
    torch.save(model, file := io.BytesIO(), **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


def assigned(model):
    model.load_state_dict({name: weight.contiguous() for name, weight in model.state_dict().items()}, assign=True)
    return model


def resized(model):
    model.resize_token_embeddings(300, mean_resizing=False)
    assert not trainable_names(model) & packed_names(model)
    return wt.compress(model, "dense")


UNPACKINGS = {
    "float": lambda model: model.float(),
    "there and back": lambda model: model.half().bfloat16(),
    "dense": lambda model: wt.compress(wt.compress(model, "huffman"), "dense"),
    "a copy": lambda model: copy.deepcopy(model).double(),
    "a pickle": lambda model: saved_and_loaded(model).float(),
    "moved": lambda model: model.to("cpu").float(),
    "assigned": assigned,
    "resized": resized,
}


@pytest.mark.parametrize("way", UNPACKINGS)
@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("mixtral", False), ("gpt2", False)])
def test_an_unpacked_model_trains_what_its_original_would(architecture, tied, way):
    reference = small_model(architecture, tie_word_embeddings=tied)
    matrices = [name for name, weight in reference.named_parameters() if weight.dim() > 1]
    reference.get_parameter(matrices[-2]).requires_grad_(False)
    model = wt.compress(copy.deepcopy(reference), merge=True)
    for each in (model, reference):  # In a Llama these are two of the three projections of one merged matrix.
        each.get_parameter(matrices[1]).requires_grad = False
        each.get_parameter(matrices[2]).requires_grad_(False)
    assert not trainable_names(model) & packed_names(model)
    model = UNPACKINGS[way](model)
    assert not packed_names(model) and trainable_names(model) == trainable_names(reference)


def test_a_cast_bundle_trains_everything_unless_it_has_an_adapter(llama):
    model = AutoModelForCausalLM.from_pretrained(llama[1]).float()
    assert all(weight.requires_grad for weight in model.parameters())
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama[1]), peft.LoraConfig()).float()
    assert trainable_names(tuned) and all("lora" in name for name in trainable_names(tuned))


def test_a_model_saved_in_pytorchs_legacy_format_comes_back_unpacked():
    reference = small_model()
    model = saved_and_loaded(wt.compress(copy.deepcopy(reference), merge=True), _use_new_zipfile_serialization=False)
    assert_same_weights(model, reference)
    assert torch.equal(logits_of(model), logits_of(reference)) and trainable_names(model) == trainable_names(reference)


def test_a_cast_keeps_a_packed_weights_gradient():
    layer = wt.compress(nn.Linear(256, 256, dtype=torch.bfloat16)).requires_grad_()
    layer(torch.ones(1, 256, dtype=torch.bfloat16)).sum().backward()
    assert torch.equal(layer.float().weight.grad, torch.ones(256, 256))


def trainer_of(model, folder, **options):
    options |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, "learning_rate": 0.01, "max_steps": 2}
    return Trainer(model, TrainingArguments(folder, save_steps=1, **options), train_dataset=ROWS)


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2"])
def test_trainer_trains_a_bundle_as_its_original_and_resumes(architecture, tmp_path):
    original, bundle = save_and_pack(small_model(architecture), tmp_path)
    load, exact = AutoModelForCausalLM.from_pretrained, {"quantization_config": wt.WelterConfig(exact=True)}
    for checkpoint in (None, "checkpoint-1"):
        reference, model = load(original), load(bundle, **exact)
        packed = packed_names(model)
        for name, each in {"reference": reference, "packed": model}.items():
            each.get_input_embeddings().requires_grad_(False)
            trainer_of(each, tmp_path / name).train(checkpoint and str(tmp_path / name / checkpoint))
        assert_same_weights(model, reference)
        assert packed_names(model) == packed and not trainable_names(model) & packed


def test_trainer_changes_every_weight_of_a_merged_model(tmp_path):
    reference = small_model()
    model = wt.compress(copy.deepcopy(reference), merge=True)
    trainer_of(model, tmp_path).train()
    assert not any(map(torch.equal, model.parameters(), reference.parameters()))


class Wrapper(nn.Module):
    """`Trainer` saves a model that is not transformers' own with `safetensors.torch.save_file`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        return self.model(input_ids, labels=labels)


def test_trainer_resumes_a_model_of_the_users_own(tmp_path):
    first, second = (Wrapper(wt.compress(small_model())) for _ in range(2))
    trainer_of(first, tmp_path / "run").train()
    trainer_of(second, tmp_path / "again").train(str(tmp_path / "run" / "checkpoint-1"))
    assert_same_weights(second, first)


def with_accelerate(model, other, folder):
    accelerators = [accelerate.Accelerator(cpu=True) for _ in range(2)]
    for accelerator, each in zip(accelerators, (model, other), strict=True):
        accelerator.prepare(each)
    accelerators[0].save_state(folder)
    accelerators[1].load_state(folder)


def with_safetensors(model, other, folder):
    safetensors.torch.save_model(model, folder / "model.safetensors")
    safetensors.torch.load_model(other, folder / "model.safetensors")


def with_the_hub(model, other, folder):
    huggingface_hub.save_torch_model(model, folder, max_shard_size="300KB")
    huggingface_hub.load_torch_model(other, folder)


@pytest.mark.parametrize("saver", [with_accelerate, with_safetensors, with_the_hub])
@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("qwen3_moe", False), ("gpt2", True)])
def test_savers_that_look_for_shared_storage_write_the_files_of_bf16(architecture, tied, saver, tmp_path):
    reference, blank = (small_model(architecture, tie_word_embeddings=tied) for _ in range(2))
    model, other = (wt.compress(copy.deepcopy(each), merge=True) for each in (reference, blank))
    files = []
    for name, pair in {"packed": (model, other), "ordinary": (reference, blank)}.items():
        (tmp_path / name).mkdir()
        saver(*pair, tmp_path / name)
        files.append({file.name: file.stat().st_size for file in (tmp_path / name).glob("*.safetensors*")})
    assert files[0] and files[0] == files[1]
    assert_same_weights(other, reference)
    assert packed_names(other) == packed_names(model)
