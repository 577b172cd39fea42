"""Models named by their repository on the Hugging Face Hub."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from welter import _core
from welter._core import Error

_REPOSITORY_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@.+)?", re.ASCII)
_WEIGHTS_IN_OTHER_FORMATS = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite"]
_EXPORTS = ["*.onnx", "*.onnx_data", "onnx/*", "openvino/*", "coreml/*"]
# Where the Hub's client keeps a revision.
_SNAPSHOT = re.compile(r"/models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})(/|$)")

_Path = str | os.PathLike[str]
BaseArgument = _Path | Iterable[_Path] | None


def is_repository_name(source: _Path) -> bool:
    """Whether `source` has the form `owner/name` and cannot be a local path, not even a mistyped one."""
    match = _REPOSITORY_NAME.fullmatch(source) if isinstance(source, str) else None
    return match is not None and not Path(match["owner"]).exists()


def resolve(source: _Path, revision: str | None = None) -> Path:
    """A local path as it is, or a repository downloaded to the Hub's cache.

    A revision may also follow the name, as in `owner/name@v2`.
    """
    if not is_repository_name(source):
        if revision is not None:
            raise Error(f"{source} is a local path, and only a name on the Hub has a revision")
        return Path(source)
    name, _, suffix = str(source).partition("@")
    return _download(name, revision or suffix or None)


def resolve_bases(given: BaseArgument) -> list[Path]:
    return [resolve(base) for base in ([given] if isinstance(given, str | os.PathLike) else given or ())]


def fetch_bases(given: BaseArgument, paths: Iterable[Path]) -> list[Path]:
    """The bases that were given, once the rest of their chain, or that of a delta among `paths`, is downloaded."""
    bases, seen = resolve_bases(given), set()
    waiting = bases[-1:] or list(paths)
    while waiting:
        places: tuple[Path, ...] = ()
        with contextlib.suppress(Error):  # Whatever opens a damaged file next says more.
            places = tuple(_core.base_places(waiting.pop()))
        if places and places not in seen:
            seen.add(places)
            waiting = [next(filter(_has_weights, places), None) or fetch(places[-1])]
            bases += (place for place in waiting if place not in places)
    return bases


def fetch(place: Path, into_same_cache: bool = False) -> Path:
    """Downloads the revision that a missing file or folder belongs to, and says where that is now.

    A path outside a cache of the Hub is left as it is. The path of a base comes from a delta, which must not choose
    where files are written, so by default they go to this user's cache.
    """
    if _has_weights(place) or not (snapshot := _SNAPSHOT.search(str(place))):
        return place
    cache, rest = snapshot.string[: snapshot.start()], snapshot.string[snapshot.end() :]
    name = f"{snapshot['owner']}/{snapshot['name']}"
    return _download(name, snapshot["commit"], cache if into_same_cache else None) / rest


def _has_weights(place: Path) -> bool:
    """The cache may hold a revision's configuration alone."""
    return place.is_file() or any(place.rglob("*.safetensors"))


def _download(name: str, revision: str | None, cache: str | None = None) -> Path:
    """Leaves out the weights in other formats, unless the repository is a bundle, whose manifest lists them."""
    from huggingface_hub import constants, snapshot_download

    # Given a commit, some clients ask the Hub for its files even when they are offline.
    options: dict[str, Any] = {"revision": revision, "cache_dir": cache, "local_files_only": constants.HF_HUB_OFFLINE}
    try:
        folder = Path(snapshot_download(name, ignore_patterns=_WEIGHTS_IN_OTHER_FORMATS + _EXPORTS, **options))
        if _core.is_bundle(folder):
            return Path(snapshot_download(name, **options))
    except Exception as error:  # The Hub's client lets its HTTP library's own exceptions through.
        failed = f"{name}: no such file or folder, and downloading it from the Hub failed"
        raise Error(f"{failed}: {_cause_of(error, revision)}") from error
    if not _has_weights(folder):
        raise Error(f"{name} has no safetensors weights: fetch its files with `hf download`, and name that folder")
    return folder


def _cause_of(error: BaseException, revision: str | None) -> str:
    """The client reports many causes as a file that is not in its cache, and chains the real one to that."""
    from huggingface_hub import constants, errors

    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    causes = {
        errors.GatedRepoError: "it is gated: accept its terms on its page, and log in with `hf auth login`",
        errors.RevisionNotFoundError: f"it has no revision {revision!r}",
        errors.RepositoryNotFoundError: "there is no such model, or it is private and needs `hf auth login`",
    }
    for kind, cause in causes.items():
        if any(isinstance(link, kind) for link in chain):
            return cause
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    detail = next((link for link in chain if not isinstance(link, errors.LocalEntryNotFoundError)), error)
    first_line = str(detail).strip().partition("\n")[0] or type(detail).__name__
    is_unreachable = detail is not error and not isinstance(detail, errors.HfHubHTTPError)
    return f"the Hub cannot be reached: {first_line}" if is_unreachable else first_line
