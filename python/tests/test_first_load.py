"""Tuning at the first load. Without a GPU, a stand-in takes the place of the search, and all around it is real."""

import json
import threading
import types

import pytest
import torch
from filelock import FileLock

import welter.torch as wt
from support import assert_near, logits_of, small_model
from welter import _core
from welter.torch import first_load, plans

GPU = "NVIDIA L40S"
ENTRY = {"layout": "palette", "in_features": 256, "pipeline": "full-decode", "decode_multiprocessors": 0}


class Card:
    """Takes a model's matrices for those of a GPU, and notes which shapes are searched."""

    def __init__(self, monkeypatch):
        self.capability, self.searches, self.plan = 89, [], _core.cached_plan_path(GPU)
        self.scheduler, self.while_searching = types.SimpleNamespace(plan=None), lambda: None
        monkeypatch.setattr(_core, "gpu_name", lambda index: GPU)
        monkeypatch.setattr(_core, "gpu_capability", lambda index: self.capability)
        monkeypatch.setattr(_core, "load_plan", lambda *_: _core.read_plan(self.plan) if self.plan.exists() else None)
        monkeypatch.setattr(first_load, "scheduler_on", lambda index: self.scheduler)
        monkeypatch.setattr(first_load, "_is_on_gpu", lambda storage: True)
        monkeypatch.setattr(first_load, "_search", self.search)

    def search(self, index, matrices, seconds, room_bytes):
        assert 10 <= seconds < 30
        self.searches.append({(matrix.info.out_features, matrix.info.in_features) for matrix in matrices})
        self.while_searching()
        if not self.plan.exists():
            self.write_plan(128)

    def write_plan(self, *heights):
        self.plan.parent.mkdir(parents=True, exist_ok=True)
        bucket = {"tokens": 256, "matrices": [ENTRY | {"out_features": height} for height in heights]}
        self.plan.write_text(json.dumps({"version": 1, "gpu": GPU, "buckets": [bucket]}))


@pytest.fixture
def tuning_on(no_plan, monkeypatch):
    monkeypatch.delenv("WELTER_TUNE")
    monkeypatch.setattr(plans, "chosen_by_caller", set())


@pytest.fixture
def card(tuning_on, monkeypatch):
    return Card(monkeypatch)


def test_only_the_first_load_of_a_shape_tunes_and_every_load_follows_the_plan(card, capsys):
    wt.compress(small_model(vocab_size=320))
    assert card.searches == [{(256, 256), (128, 256), (320, 256)}] and len(card.scheduler.plan) == 1
    assert "at most 30 s. WELTER_TUNE=0" in capsys.readouterr().err
    card.scheduler.plan = None
    wt.compress(small_model(vocab_size=320))
    assert len(card.searches) == 1 and len(card.scheduler.plan) == 1 and not capsys.readouterr().err
    wt.compress(small_model(intermediate_size=512))
    assert card.searches[1] == {(512, 256), (256, 512)}
    wt.compress(small_model(), layout="huffman")
    card.plan.unlink()
    wt.compress(small_model())
    wt.compress(small_model(intermediate_size=512))
    assert len(card.searches) == 5


def test_shapes_from_a_longer_tuning_are_left_alone(card):
    card.write_plan(128)
    wt.compress(small_model())
    assert card.searches == [{(256, 256)}]


@pytest.mark.parametrize("reason", ["variable", "hopper", "own plan", "exact", "batch_invariant", "embedding"])
def test_nothing_is_tuned(reason, card, monkeypatch):
    if reason == "variable":
        monkeypatch.setenv("WELTER_TUNE", "0")
    elif reason == "hopper":
        card.capability = 90
    elif reason == "own plan":
        plans.chosen_by_caller.add(-1)
    options = {"only": "*embed*"} if reason == "embedding" else {reason: True} if reason[0] in "eb" else {}
    wt.compress(small_model(), **options)
    assert not card.searches and not card.plan.parent.exists() and card.scheduler.plan is None


def test_of_several_ranks_one_tunes_and_the_others_wait_for_its_plan(card, monkeypatch):
    monkeypatch.setenv("WELTER_TUNE", "0")
    model, plans_seen = wt.compress(small_model()), []
    monkeypatch.delenv("WELTER_TUNE")

    def other_rank():
        first_load.tune_first_load(model)
        plans_seen.append(card.plan.exists())

    others = [threading.Thread(target=other_rank) for _ in range(3)]

    def start_the_others():
        for rank in others:
            rank.start()
        others[0].join(0.3)

    card.while_searching = start_the_others
    first_load.tune_first_load(model)
    for rank in others:
        rank.join()
    assert len(card.searches) == 1 and plans_seen == [True] * 3


def test_a_process_that_holds_the_lock_too_long_does_not_stop_a_load(card, monkeypatch):
    monkeypatch.setattr(first_load, "_MOST_SECONDS", 0.1)
    card.write_plan(128)
    with FileLock(card.plan.with_suffix(".lock")):
        wt.compress(small_model())
    assert not card.searches and len(card.scheduler.plan) == 1


def test_a_cache_that_cannot_be_written_is_a_warning_only_if_shapes_are_new(card, recwarn):
    card.plan.with_suffix(".lock").mkdir(parents=True)  # Permissions would not stop root.
    with pytest.warns(UserWarning, match="could not tune for NVIDIA L40S, and WELTER_TUNE=0"):
        wt.compress(small_model())
    card.write_plan(128, 256)
    wt.compress(small_model())
    assert not card.searches and len(card.scheduler.plan) == 2
    assert not [each for each in recwarn if "tune" in str(each.message)]


def test_a_search_that_fails_leaves_a_working_model_and_is_tried_again(card):
    def fail():
        raise torch.OutOfMemoryError("out of memory")

    reference, card.while_searching = small_model(), fail
    expected = logits_of(reference)
    with pytest.warns(UserWarning, match="out of memory"):
        assert_near(logits_of(wt.compress(reference)), expected)
    card.while_searching = lambda: None
    wt.compress(small_model())
    assert len(card.searches) == 2


def test_the_timed_step_has_enough_matrices_of_each_shape_and_leaves_the_random_state(card, capsys):
    model = wt.compress(small_model(num_hidden_layers=3))  # It owns the bytes, and its matrices only point at them.
    matrices = first_load._matrices_by_gpu(model, set())[-1]
    sample = first_load._sample(matrices, least_bytes=150_000)
    assert sorted(matrix.info.out_features for matrix in sample) == [128, 128, 128, 256, 256]
    state, products = torch.get_rng_state(), []
    with first_load._tune.hooked(lambda matrix, tokens, linear: products.append((matrix.info, tokens))):
        first_load._step_over(sample)(8)
    assert len(products) == 5 and {tokens for _, tokens in products} == {8}
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
def test_a_first_load_really_tunes(tuning_on, monkeypatch, capsys):
    monkeypatch.setattr(first_load, "_FITTED_CAPABILITY", 0)
    monkeypatch.setattr(first_load, "_MOST_SECONDS", 16)
    with torch.device("cuda"):
        models = [small_model(hidden_size=2048, intermediate_size=4096) for _ in range(2)]
    expected = logits_of(models[0])
    assert_near(logits_of(wt.compress(models[0])), expected)
    shown = capsys.readouterr().err
    assert "step 1 of 10" in shown and "has tuned" in shown
    wt.compress(models[1])
    assert "tun" not in capsys.readouterr().err
