from types import SimpleNamespace

import pytest
import transformers

from tests.adapters.support import EIGHT, save_adapter


@pytest.fixture(scope="package")
def eight(tiny_model, tmp_path_factory):
    """Eight unlike adapters of the tiny model: their folders, and peft's models. The base's is under None."""
    base, folder = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path_factory.mktemp("adapters")
    oracles = {name: save_adapter(base, folder / name, seed, **EIGHT[name]) for seed, name in enumerate(EIGHT)}
    return SimpleNamespace(paths={name: folder / name for name in EIGHT}, oracles={None: base, **oracles})
