"""Whether a command is the one that made a folder, and the refusal if it is not."""

from typing import Any

from carom.errors import CaromError
from carom.store.folder import RunFolder
from carom.store.identity import difference
from carom.store.schema import FORMAT, Manifest

_STILL_OPENS = "`carom evaluate` still adds victims to it, and `carom report` still reads it."


def _settings(manifest: Manifest) -> dict[str, Any]:
    """What decides a run's images besides its surrogates, by the words that a refusal uses."""
    attack = manifest.attack
    return {
        "eps": manifest.eps,
        "norm": manifest.norm,
        "attack": attack and attack.recipe,
        "steps": attack and attack.steps,
        **{f"attack {key}": value for key, value in (attack.settings if attack else {}).items()},
        "mask": manifest.mask and manifest.mask.digest,
        "steps to score": manifest.score_steps,
        "seed": manifest.seed,
        "target": manifest.target,
        "number of surrogates": len(manifest.surrogates),
        "ensemble weights": [member.weight for member in manifest.surrogates],
        "number of classes": manifest.classes,
        "size": manifest.size,
        "resizing": manifest.resize,
        "precision": manifest.precision,
        "number of images": manifest.data.count,
    }


def refusal(
    folder: RunFolder, problem: str, fix: str = "Give another folder, or repeat the original command."
) -> CaromError:
    return CaromError(f"{folder.path} holds a run {problem}, and was left untouched. {fix}")


def unconfirmed(folder: RunFolder) -> CaromError:
    """For a folder of format 1 whose images the surrogate does not give again."""
    return refusal(
        folder,
        "of format 1 whose first images come out differently now",
        f"The surrogate was edited, or this machine or version rounds differently. Give another folder. {_STILL_OPENS}",
    )


def check_settings(folder: RunFolder, stored: Manifest, now: Manifest) -> None:
    there = _settings(stored)
    here = _settings(now)
    for key in here | there:
        if here.get(key) == there.get(key):
            continue
        if key == "attack code" and key in there:
            raise refusal(
                folder, "with different attack code: the source of your own part, loss or function has changed"
            )
        problem = f"with different {key} ({there.get(key, 'none')} there, {here.get(key, 'none')} now)"
        is_older = stored.format < FORMAT or stored.versions.get("carom") != now.versions["carom"]
        if key.startswith("attack") and is_older:
            cause = "An earlier carom made it. If the command is the same, the method has changed since."
            raise refusal(folder, problem, f"{cause} Give another folder. {_STILL_OPENS}")
        raise refusal(folder, problem)


def check_surrogates(folder: RunFolder, stored: Manifest, now: Manifest) -> None:
    for there, here in zip(stored.surrogates, now.surrogates, strict=True):
        changed = difference(there, here)
        if changed == "weights":
            raise refusal(folder, f"with different surrogate weights than {here.name} has now")
        if changed == "preprocessing":
            raise refusal(folder, f"with different preprocessing ({there.behaviour} there, {here.behaviour} now)")
        if changed:
            raise refusal(folder, f"with different {changed}: {here.name} has the same weights, but other outputs")
