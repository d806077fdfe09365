"""From what the attack found on each image to whether the model masks its gradients."""

from collections import Counter
from collections.abc import Sequence

from carom.attacks.whitebox import audit
from carom.attacks.whitebox.signs import RANDOM
from carom.attacks.whitebox.square import Square
from carom.audits.schema import Attempt, AuditRecord, Masking

_OWN_GRADIENT = (audit.MARGIN, audit.AVERAGED)
_WORKAROUNDS = (audit.STRAIGHT_THROUGH, audit.SMOOTHED, audit.GRADIENT_FREE, Square.name)
_STRAY_SIGNS = 0.05  # A smooth model can show a sign on up to this share of the tested images.
_STRAY_BREAKS = 0.002  # AutoAttack warns when its stage without gradients breaks more than this share of all images.


def assess(images: Sequence[AuditRecord]) -> Masking:
    tested = [image for image in images if any(map(_was_tested, image.attempts))]
    signs = Counter(sign for image in images for sign in _signs(image))
    # Square by itself follows no gradient that could have failed first.
    follows_gradients = any(attempt.gradients or attempt.signs for image in images for attempt in image.attempts)
    worked_around = sum(image.breaking.stage in _WORKAROUNDS for image in images if image.breaking)
    if not follows_gradients:
        worked_around = 0
    most_common = max(signs.values(), default=0)
    has_signs = most_common > _STRAY_SIGNS * len(tested) and most_common >= min(2, len(tested))
    return Masking(
        found=has_signs or worked_around > _STRAY_BREAKS * len(images),
        tested=len(tested),
        signs=dict(signs.most_common()),
        worked_around=worked_around,
    )


def _was_tested(attempt: Attempt) -> bool:
    """The tests are made only where the model's own gradient has failed."""
    return attempt.signs is not None and attempt.stage not in _OWN_GRADIENT


def _signs(image: AuditRecord) -> list[str]:
    """Each sign once. Randomness is a property of the model, and `draws` records it."""
    signs = (sign for attempt in image.attempts for sign in attempt.signs or ())
    return [sign for sign in dict.fromkeys(signs) if sign != RANDOM]
