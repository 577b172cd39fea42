"""Random sequences of what users do to folders of models, some of them killed part of the way through.

After every step, each model must load with the right bytes, unless the user deleted or replaced it or a base that they
named. A model that has lost its base may fail to load, but must not load wrongly.

test_folder_sequences.py runs this file, with kill_switch.c preloaded. It prints how the steps ended, as JSON.
"""

import ctypes
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch
import transformers

import welter
import welter.torch as wt
from support import assert_same_weights, small_model
from welter import _core

STEPS = 30
VERSIONS = 4
SMALL_SHARD_BYTES = 50_000
ROOTS = [Path(name) for name in "abcd"]
PLACES = ROOTS + [root / f"checkpoint-{number}" for root in ROOTS[:2] for number in (1, 2)]
CALLS, FATAL_CALL = (ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("calls", "fatal_call"))


@cache
def model_of(version):
    """Versions are like checkpoints: they share some tensors, and differ a little in the others."""
    torch.manual_seed(0)
    model = small_model(hidden_size=64, intermediate_size=64, head_dim=16, bos_token_id=version).requires_grad_(False)
    for weight in model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight:
        weight[version] += 1
    return model


@cache
def optimizer_state():
    """Large enough to be packed."""
    return torch.randn(270_000, generator=torch.Generator().manual_seed(0))


def is_packed(folder):
    return any(map(_core.is_bundle, folder.glob("*.safetensors")))


def loaded_version(folder):
    """The configuration tells the version, and the weights must be of the same one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same_weights(model, model_of(model.config.bos_token_id))
    return model.config.bos_token_id


def version_in(folder):
    """Chooses the files as transformers does. `from_pretrained` itself is too slow to follow every step."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        names = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    found = {name: tensor for file in names for name, tensor in wt.load_file(folder / file).items()}
    for version in range(VERSIONS):
        expected = model_of(version).state_dict()
        if found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found):
            return version
    raise AssertionError(f"{folder} has weights that were never saved")


@dataclass(frozen=True)
class Model:
    version: int
    bases: frozenset = frozenset()  # The places of the models that the user let it depend on.
    has_lost_base: bool = False


@dataclass
class Step:
    call: partial
    made: dict = field(default_factory=dict)  # The models that it leaves, by place.
    may_be_refused: bool = True
    may_be_killed: bool = True


class Sequence:
    def __init__(self, seed, outcomes, calls_by_kind):
        self.random, self.outcomes, self.calls_by_kind = random.Random(seed), outcomes, calls_by_kind
        self.models, self.notes, self.optimizers, self.log = {}, {}, set(), []

    # ---- What a user does. Each returns a step for Welter, or None if it needs none or does not apply.

    def save(self):
        place, version = self.random.choice(PLACES), self.random.randrange(VERSIONS)
        step = Step(self.saving(place, version), {place: Model(version)}, may_be_refused=False)
        if not is_packed(place):
            # This save is transformers' own. It does not survive a kill, and its shards do not replace a single file.
            step.may_be_killed = False
            if (place / "model.safetensors").exists():
                step.call = partial(save_pretrained, version, place)
        return step

    def save_bundle(self):
        place, version = self.random.choice(PLACES), self.random.randrange(VERSIONS)
        return Step(self.saving(place, version, bundle=True), {place: Model(version)}, may_be_refused=False)

    def save_delta(self):
        place, version, base = self.random.choice(PLACES), self.random.randrange(VERSIONS), self.some_model()
        return Step(self.saving(place, version, bundle=True, base=base), {place: Model(version, frozenset([base]))})

    def pack(self):
        return self.copying(welter.pack, self.some_folder())

    def delta(self):
        source, choices = self.some_folder(), [self.some_model() for _ in range(3)]
        base = next((place for place in choices if not place.is_relative_to(source)), choices[0])
        return self.copying(welter.pack, source, base=base)

    def unpack(self):
        return self.copying(welter.unpack, self.some_folder(rather_packed=True))

    def pack_in_place(self):
        base = self.some_model() if self.random.random() < 0.1 else None
        return Step(partial(welter.pack, self.some_folder(), in_place=True, base=base))

    def unpack_in_place(self):
        return Step(partial(welter.unpack, self.some_folder(rather_packed=True), None, in_place=True))

    def update(self):
        folder = self.some_folder(rather_packed=True)
        self.notes[folder] = f"written after step {len(self.log)}"
        (folder / "notes.txt").write_text(self.notes[folder])
        self.log.append(f"write {folder}/notes.txt")
        return Step(partial(welter.update, folder))

    def add_optimizer(self):
        if (place := self.some_model()) not in self.optimizers:
            self.log.append(f"write {place}/optimizer.pt")
            torch.save(optimizer_state(), place / "optimizer.pt")
            self.optimizers.add(place)

    def delete(self):
        place = self.some_model()
        if self.random.random() < 0.25:
            self.log.append(f"delete {place}/model*")
            for file in place.glob("model*"):
                file.unlink()
            gone = [place]
        else:
            self.log.append(f"delete {place}")
            shutil.rmtree(place)
            gone = self.models_in(place)
            self.notes = {folder: text for folder, text in self.notes.items() if folder.exists()}
            self.optimizers = set(filter(Path.exists, self.optimizers))
        for each in gone:
            del self.models[each]
            self.lose_base(each)

    # ---- Choosing what to do it to

    def some_model(self):
        return self.random.choice(sorted(place for place, model in self.models.items() if not model.has_lost_base))

    def some_folder(self, rather_packed=False):
        choices = [self.some_model() for _ in range(4 if rather_packed else 1)]
        place = next(filter(is_packed, choices), choices[0])
        return Path(place.parts[0]) if self.random.random() < 0.5 else place

    def models_in(self, folder):
        return [place for place in self.models if place.is_relative_to(folder)]

    def saving(self, place, version, **options):
        shard_bytes = self.random.choice([SMALL_SHARD_BYTES, 10**9])
        return partial(save_pretrained, version, place, max_shard_size=shard_bytes, **options)

    def copying(self, function, source, **options):
        choices = PLACES if self.models_in(source) == [source] else ROOTS
        if not (free := [place for place in choices if place.parent.exists() and not place.exists()]):
            return None
        destination, made = self.random.choice(free), {}
        for place in self.models_in(source):
            bases = []
            if base := options.get("base"):
                # A model at the top of the source pairs with the one at the top of the base. Others pair with any.
                bases = [base] if place == source else self.models_in(base)
            made[destination / place.relative_to(source)] = Model(self.models[place].version, frozenset(bases))
        return Step(partial(function, source, destination, **options), made)

    # ---- Running it, and following what must be there

    def run(self, kinds):
        for _ in range(STEPS):
            has_model = any(not model.has_lost_base for model in self.models.values())
            kind = self.random.choice(kinds if has_model else ["save", "save_bundle"])
            if step := getattr(self, kind)():
                self.take(kind, step)
            self.check()
        for place, model in self.models.items():
            if not model.has_lost_base:
                assert loaded_version(place) == model.version

    def take(self, kind, step):
        words = [step.call.func.__name__, *step.call.args, *(f"{k}={v}" for k, v in step.call.keywords.items())]
        self.log.append(" ".join(map(str, words)))
        # The last calls of a step are the ones that replace files, so kills favour them.
        fatal_call = 1 + int(self.calls_by_kind[kind] * self.random.random() ** 0.6)
        if self.random.random() < 0.4 and step.may_be_killed and self.calls_by_kind[kind]:
            outcome = outcome_in_child(step, fatal_call)
        else:
            before = CALLS.value
            if (outcome := outcome_of(step)) == "done":
                self.calls_by_kind[kind] = CALLS.value - before
        self.log[-1] += f": killed before call {fatal_call}" if outcome == "killed" else f": {outcome}"
        self.outcomes[f"{kind} {outcome}"] += 1

        for place, new in step.made.items():
            if outcome == "done":
                self.replace(place, new)
            elif outcome == "killed":
                self.follow_killed_step(place, new)

    def follow_killed_step(self, place, new):
        """The place has its old model or the new one. Where there was no sound one, it may also have none."""
        old = self.models.get(place)
        try:
            version = loaded_version(place)
        except (welter.Error, OSError, ValueError):
            if old and not old.has_lost_base:
                raise
            return
        if old and old.version == version == new.version:  # It may be either.
            self.models[place] = replace(old, bases=old.bases | new.bases)
        elif version == new.version:
            self.replace(place, new)

    def replace(self, place, new):
        if place in self.models and self.models[place].version != new.version:
            self.lose_base(place)
        self.models[place] = new

    def lose_base(self, base):
        for place in list(self.models):
            if base in self.models[place].bases and not self.models[place].has_lost_base:
                self.models[place] = replace(self.models[place], has_lost_base=True)
                self.lose_base(place)

    def check(self):
        for place, model in self.models.items():
            try:
                assert version_in(place) == model.version, f"{place} has another model's weights"
            except welter.Error:
                if not model.has_lost_base:
                    raise
        for folder, text in self.notes.items():
            assert (folder / "notes.txt").read_text() == text
        for folder in self.optimizers:
            assert torch.equal(torch.load(folder / "optimizer.pt"), optimizer_state())


def save_pretrained(version, folder, **options):
    model_of(version).save_pretrained(folder, **options)


def outcome_of(step):
    try:
        step.call()
    except (welter.Error, ValueError):
        if not step.may_be_refused:
            raise
        return "refused"
    return "done"


def outcome_in_child(step, fatal_call):
    statuses = {0: "done", 3: "refused", -signal.SIGKILL: "killed"}
    if (child := os.fork()) == 0:
        try:
            FATAL_CALL.value = CALLS.value + fatal_call
            os._exit(0 if outcome_of(step) == "done" else 3)
        except BaseException:
            FATAL_CALL.value = -1
            traceback.print_exc()
            os._exit(1)
    return statuses[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


def kill_saves_among_their_renames():
    """Sequences seldom kill a save just there. What comes next must see all of that save or none of it."""
    single = partial(save_pretrained, 0, bundle=True)
    sharded = partial(save_pretrained, 1, bundle=True, max_shard_size=SMALL_SHARD_BYTES)

    def folders_after_killing(name, save, earlier_save=lambda folder: None):
        earlier_save(Path(name))
        before = CALLS.value
        save(Path(name))
        calls = CALLS.value - before
        for fatal_call in range(calls - 25, calls):
            folder = Path(f"{name}-killed-before-call-{fatal_call}")
            earlier_save(folder)
            outcome_in_child(Step(partial(save, folder)), fatal_call)
            yield folder

    for folder in folders_after_killing("first", single):
        sharded(folder)
        assert version_in(folder) == 1, folder
    assert set(map(loaded_version, folders_after_killing("second", sharded, single))) == {0, 1}


KINDS = [
    *2 * ["save", "save_bundle", "delta", "pack_in_place", "delete"],
    *["save_delta", "pack", "unpack", "unpack_in_place", "update", "add_optimizer"],
]


def main(first_seed, end_seed):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes, calls_by_kind = Counter(), Counter()
    for seed in range(first_seed, end_seed):
        sequence = Sequence(seed, outcomes, calls_by_kind)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                sequence.run(KINDS)
            except Exception:
                outcomes["failed seeds"] += 1
                print(f"Seed {seed}:", *sequence.log, traceback.format_exc(), sep="\n  ", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        kill_saves_among_their_renames()
    print(json.dumps(dict(sorted(outcomes.items()))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
