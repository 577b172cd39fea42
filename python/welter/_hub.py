"""Models named by their repository on the Hugging Face Hub."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from welter import _core
from welter._core import Error

_REPOSITORY_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@.+)?", re.ASCII)
_WEIGHTS_IN_OTHER_FORMATS = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite"]
_EXPORTS = ["*.onnx", "*.onnx_data", "onnx/*", "openvino/*", "coreml/*"]
# Where the Hub's client keeps a revision.
_SNAPSHOT = re.compile(
    r"/models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})(?P<rest>/.*)?$"
)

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
    """The bases that were given, and those further down their chain, or that of `paths`, that had to be downloaded."""
    bases, seen = resolve_bases(given), set()
    waiting = bases[-1:] or list(paths)
    while waiting:
        places: tuple[Path, ...] = ()
        with contextlib.suppress(Error):  # Whatever opens a damaged file next says more.
            places = tuple(_core.base_places(waiting.pop()))
        if not places or places in seen:
            continue
        seen.add(places)
        # The cache may hold a revision's configuration without its weights.
        waiting = [place for place in places if place.is_file() or any(place.rglob("*.safetensors"))][:1]
        if not waiting and (snapshot := _SNAPSHOT.search(str(places[-1]))):
            folder = _download(f"{snapshot['owner']}/{snapshot['name']}", snapshot["commit"])
            bases.append(Path(f"{folder}{snapshot['rest'] or ''}"))
            waiting = bases[-1:]
    return bases


def fetch_file(file: Path) -> None:
    """Downloads a file that is missing from a revision in the Hub's cache. Any other path is left as it is."""
    snapshot = _SNAPSHOT.search(str(file))
    if snapshot is None or file.exists():
        return
    from huggingface_hub import hf_hub_download

    cache, name = snapshot.string[: snapshot.start()], f"{snapshot['owner']}/{snapshot['name']}"
    try:
        hf_hub_download(name, snapshot["rest"][1:], revision=snapshot["commit"], cache_dir=cache)
    except Exception as error:
        raise Error(f"{file} is needed, and downloading it failed: {_cause_of(error, snapshot['commit'])}") from error


def _download(name: str, revision: str | None) -> Path:
    """Leaves out the weights in other formats, unless the repository is a bundle, whose manifest lists them."""
    from huggingface_hub import constants, snapshot_download

    # Given a commit, some clients ask the Hub for its files even when they are offline.
    download = functools.partial(snapshot_download, name, revision=revision, local_files_only=constants.HF_HUB_OFFLINE)
    try:
        folder = Path(download(ignore_patterns=_WEIGHTS_IN_OTHER_FORMATS + _EXPORTS))
        if _core.is_bundle(folder):
            return Path(download())
    except Exception as error:  # The Hub's client lets its HTTP library's own exceptions through.
        failed = f"{name}: no such file or folder, and downloading it from the Hub failed"
        raise Error(f"{failed}: {_cause_of(error, revision)}") from error
    if not any(folder.rglob("*.safetensors")):
        raise Error(
            f"{name} has no safetensors weights: fetch its other files with `hf download`, and name that folder"
        )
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
