"""Measure how well adversarial images crafted on one classifier fool others."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from carom.errors import CaromError

if TYPE_CHECKING:
    from carom import parts as parts
    from carom.attacks.attack import Attack as Attack
    from carom.attacks.attack import attack as attack
    from carom.attacks.backward import Backward as Backward
    from carom.attacks.context import Context as Context
    from carom.attacks.crafting import Crafted as Crafted
    from carom.attacks.estimators.base import Estimator as Estimator
    from carom.attacks.losses import Loss as Loss
    from carom.attacks.names import register as register
    from carom.attacks.part import Part as Part
    from carom.attacks.partners import Partners as Partners
    from carom.attacks.rules.base import Move as Move
    from carom.attacks.rules.base import Update as Update
    from carom.attacks.rules.base import Wrapper as Wrapper
    from carom.attacks.views.base import Copies as Copies
    from carom.attacks.views.base import View as View
    from carom.audits.audit import audit as audit
    from carom.defences.registry import defend as defend
    from carom.draws import Draws as Draws
    from carom.engine.outline import layers as layers
    from carom.engine.query import Edit as Edit
    from carom.engine.query import Passing as Passing
    from carom.engine.query import Reading as Reading
    from carom.loading import load_model as load_model
    from carom.models.ensemble import Ensemble as Ensemble
    from carom.models.model import Model as Model
    from carom.report.page import write_report as write_report
    from carom.report.paper import plot as plot
    from carom.report.paper import to_latex as to_latex
    from carom.runs.run import evaluate as evaluate
    from carom.runs.run import evaluate_images as evaluate_images
    from carom.runs.run import run as run
    from carom.sites.site import Site as Site
    from carom.sites.survey import Survey as Survey
    from carom.studies.export import export as export
    from carom.studies.study import study as study

# Resolved on first use, so that `carom --help` does not wait for torch.
_HOMES = {
    "Attack": "carom.attacks.attack",
    "attack": "carom.attacks.attack",
    "Partners": "carom.attacks.partners",
    "register": "carom.attacks.names",
    "Part": "carom.attacks.part",
    "Draws": "carom.draws",
    "View": "carom.attacks.views.base",
    "Copies": "carom.attacks.views.base",
    "Estimator": "carom.attacks.estimators.base",
    "Update": "carom.attacks.rules.base",
    "Wrapper": "carom.attacks.rules.base",
    "Backward": "carom.attacks.backward",
    "Loss": "carom.attacks.losses",
    "Move": "carom.attacks.rules.base",
    "Reading": "carom.engine.query",
    "Edit": "carom.engine.query",
    "Passing": "carom.engine.query",
    "Site": "carom.sites.site",
    "Survey": "carom.sites.survey",
    "Crafted": "carom.attacks.crafting",
    "Context": "carom.attacks.context",
    "defend": "carom.defences.registry",
    "load_model": "carom.loading",
    "layers": "carom.engine.outline",
    "Ensemble": "carom.models.ensemble",
    "Model": "carom.models.model",
    "audit": "carom.audits.audit",
    "run": "carom.runs.run",
    "evaluate": "carom.runs.run",
    "evaluate_images": "carom.runs.run",
    "export": "carom.studies.export",
    "study": "carom.studies.study",
    "to_latex": "carom.report.paper",
    "plot": "carom.report.paper",
    "write_report": "carom.report.page",
}

__all__ = ["CaromError", "parts", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("carom")
    if name == "parts":
        return import_module("carom.parts")
    if name not in _HOMES:
        raise AttributeError(f"module 'carom' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
