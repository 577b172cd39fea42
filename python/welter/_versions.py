"""The releases of other libraries that Welter works with. `make test-versions` tests both ends of each range."""

from importlib import import_module

from packaging.version import Version

# For each module, the lowest release and the first that is too new.
RANGES = {
    "torch": ("2.8", "3"),
    "transformers": ("5.17", "6"),
    "accelerate": ("1.10", "2"),
    "diffusers": ("0.40", "1"),
    "peft": ("0.21", "1"),
    "vllm": ("0.32", "0.37"),
}


def complaint(name: str, version: str) -> str | None:
    """One sentence, if this release is out of range. A development build counts as the release that it leads to."""
    lowest, too_new = RANGES[name]
    if Version(lowest) <= Version(Version(version).base_version) < Version(too_new):
        return None
    return f"Welter does not work with {name} {version}: run `pip install '{name}>={lowest},<{too_new}'`."


def require(name: str) -> None:
    """Raises an `ImportError` unless the library is installed and in range."""
    if sentence := complaint(name, import_module(name).__version__):
        raise ImportError(sentence)
