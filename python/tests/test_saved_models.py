"""A model that an earlier release saved with `torch.save` names modules that have moved since."""

import copy
import pickle

import pytest

import welter.torch as wt
from support import assert_near, assert_same_weights, logits_of, packed_names, small_model
from welter.torch import _pickled

OLD_NAMES = [(f"welter.torch.{module}", name) for module, names in _pickled._MOVED.items() for name in names]


@pytest.mark.parametrize(("module", "name"), OLD_NAMES)
def test_every_old_name_is_found(module, name):
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


@pytest.mark.parametrize("options", [{"exact": True}, {"merge": True, "decode_ahead": True}])
def test_a_model_saved_under_the_old_names_loads_packed(options):
    original = small_model()
    model = wt.compress(copy.deepcopy(original), **options)
    saved = today = pickle.dumps(model, protocol=2)  # As in `torch.save`. This protocol spells names out as lines.
    for module in ("tensor", "linear", "merge", "plans"):
        saved = saved.replace(f"cwelter.torch.{module}\n".encode(), f"cwelter.torch._{module}\n".encode())
    assert saved != today
    loaded = pickle.loads(saved)
    assert packed_names(loaded) == packed_names(model)
    assert_same_weights(loaded, original)
    assert_near(logits_of(loaded), logits_of(original))
