"""docs/guides/checkpoints.md runs as it is written, and its packed checkpoints resume as ordinary ones do."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import welter
from manual import blocks
from support import assert_same_weights, small_model

PAGE = "docs/guides/checkpoints.md"
KEPT = [f"checkpoint-{step}" for step in range(26, 31)]

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def resumed(page, checkpoint):
    trainer = page["make_trainer"]("resumed", [])
    trainer.args.save_strategy = "no"
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return trainer


def test_the_last_five_of_thirty_checkpoints_are_deltas_and_each_resumes(no_plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Dropout makes the result depend on the random state too.
    small_model(attention_dropout=0.1, num_attention_heads=2, intermediate_size=64).save_pretrained("smollm2")
    page = {}
    for block in blocks(PAGE, "python"):
        exec(compile(block, PAGE, "exec"), page)
    control = page["make_trainer"]("plain", [])
    control.train()

    assert sorted(path.name for path in Path("run").iterdir()) == KEPT
    for name in KEPT:
        report = welter.verify(Path("run", name))
        shares = {file["path"]: file["stored_bytes"] / file["original_bytes"] for file in report["files"]}
        assert report["base_sha256"] and shares["model.safetensors"] < 0.5 and shares["optimizer.pt"] < 0.8
        ours, theirs = resumed(page, Path("run", name)), resumed(page, Path("plain", name))
        assert_same_weights(ours.model, theirs.model)
        states = (trainer.optimizer.state_dict()["state"] for trainer in (ours, theirs))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert_same_weights(ours.model, control.model)
        shutil.rmtree(Path("run", name))  # The later ones do not need it.

    shutil.rmtree("smollm2")
    assert_same_weights(AutoModelForCausalLM.from_pretrained("tuned.welter"), control.model)
    saved = AutoModelForCausalLM.from_pretrained("plain/checkpoint-28")
    assert_same_weights(AutoModelForCausalLM.from_pretrained("checkpoint-28.welter"), saved)
