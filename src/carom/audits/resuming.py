"""Whether a command is the one that made an audit's folder, and the refusal if it is not."""

from collections.abc import Mapping
from typing import Any

from carom.audits.budgets import name_budget
from carom.audits.folder import AuditFolder
from carom.audits.schema import AuditManifest, ModelManifest
from carom.errors import CaromError
from carom.store.identity import difference


def _refusal(folder: AuditFolder, problem: str, fix: str = "or repeat the original command") -> CaromError:
    return CaromError(f"{folder.path} holds an audit {problem}, and was left untouched. Give another folder, {fix}.")


def other_data(folder: AuditFolder) -> CaromError:
    return _refusal(folder, "with different data: other files, pixels or labels")


def edited(folder: AuditFolder, name: str, change: str) -> CaromError:
    return _refusal(folder, f"of {name} with other {change} than it has now", "or give the new model another name")


def _compare(folder: AuditFolder, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    for key in {**here, **there}:
        if here.get(key) != there.get(key):
            raise _refusal(
                folder, f"with different {key} ({there.get(key, 'none')} there, {here.get(key, 'none')} now)"
            )


def _settings(manifest: AuditManifest) -> dict[str, Any]:
    """By the words that a refusal uses."""
    return {
        "norm": manifest.norm,
        "budgets": " ".join(name_budget(eps, manifest.norm) for eps in manifest.eps),
        "attack": manifest.attack.recipe,
        **{f"attack {key}": value for key, value in manifest.attack.settings.items()},
        "seed": manifest.seed,
        "resizing": manifest.resize,
    }


def check_settings(folder: AuditFolder, now: AuditManifest) -> None:
    """A folder in which no model has been started takes any settings."""
    if not folder.started_models():
        return
    stored = folder.manifest()
    _compare(folder, _settings(stored), _settings(now))
    if stored.data.digest != now.data.digest:
        raise other_data(folder)


def check_input(folder: AuditFolder, stored: ModelManifest, now: ModelManifest) -> None:
    """Whether the model can be shown the stored probes. They may not be those that `now` was measured on."""
    if stored.digest != now.digest:
        raise edited(folder, now.name, "weights")
    _compare(folder, {"size": stored.size}, {"size": now.size})


def check_model(folder: AuditFolder, stored: ModelManifest, now: ModelManifest) -> None:
    """Both were measured on the same probes."""
    change = difference(stored, now)
    if change:
        raise edited(folder, now.name, change)
    if stored.draws != now.draws:
        raise edited(folder, now.name, "randomness")
    if stored.data.digest != now.data.digest:
        raise other_data(folder)
