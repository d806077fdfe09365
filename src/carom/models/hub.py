"""Files from the Hugging Face hub or from a local folder laid out the same way."""

import json
from pathlib import Path
from typing import Any

from carom.errors import CaromError


class Unavailable(CaromError):
    """A model's files could not be had."""


def fetch(source: str | Path, *filenames: str) -> Path | None:
    """The first of `filenames` that the folder or hub id has. A file in the cache is used without asking the hub."""
    if isinstance(source, Path):
        return next((source / name for name in filenames if (source / name).is_file()), None)

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = source.partition("@")
    try:
        for name in filenames:
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision or None), str):
                return Path(cached)
        for name in filenames:
            try:
                return Path(hf_hub_download(repository, name, revision=revision or None))
            except errors.RemoteEntryNotFoundError:
                continue
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise Unavailable(
            f"{source} is neither a folder here nor a model that huggingface.co will serve. "
            "Check the spelling. For a private or gated model, run `hf auth login`."
        ) from None
    except Exception as error:  # the HTTP library's own errors come through unwrapped
        raise Unavailable(
            f"{source} is not in the cache, and could not be downloaded from huggingface.co ({type(error).__name__}). "
            "Check the name and the network, or give a local folder or NAME(weights=FILE)."
        ) from error
    return None


def require(source: str | Path, *filenames: str) -> Path:
    """`fetch`, where having none of the files is an error."""
    if (path := fetch(source, *filenames)) is None:
        raise CaromError(
            f"{source} has no {' or '.join(filenames)}. Give a model that timm or transformers saved, "
            "or an architecture with a checkpoint: resnet18(weights=FILE)."
        )
    return path


def origin(source: str | Path, file: Path) -> str | None:
    """The hub id with the commit that `file` came from. The cache keeps each commit's files in a folder of its name."""
    return None if isinstance(source, Path) else f"{source.partition('@')[0]}@{file.parent.name}"


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's settings files."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CaromError(f"{path} is not a JSON object ({error}). Save or download the model again.") from None
