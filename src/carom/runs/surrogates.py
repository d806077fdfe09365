"""The models that a run's images are crafted on."""

from collections.abc import Sequence

from carom.distributed import Worker
from carom.models.ensemble import Ensemble
from carom.runs.classifiers import Classifier
from carom.runs.identity import identify
from carom.runs.probes import Probes
from carom.runs.sources import NamedModel
from carom.store.schema import SurrogateInfo


class LoadedSurrogate:
    """One model, or the ensemble of several."""

    def __init__(self, named: Sequence[NamedModel], weights: Sequence[float] | None, worker: Worker) -> None:
        self._named = named
        self._weights = weights or [1.0] * len(named)
        self._members = [Classifier(each.name, each.load(), worker) for each in named]
        self._infos: dict[str, list[SurrogateInfo]] = {}
        if len(named) == 1:
            self.classifier = self._members[0]
        else:
            ensemble = Ensemble([member.model for member in self._members], weights)
            self.classifier = Classifier(" + ".join(each.name for each in named), ensemble, worker)
        self.model = self.classifier.model

    def infos(self, probes: Probes) -> list[SurrogateInfo]:
        """What a run folder stores about each member."""
        if probes.digest not in self._infos:
            self._infos[probes.digest] = [
                SurrogateInfo(**dict(identify(named, member, probes)), weight=weight)
                for named, member, weight in zip(self._named, self._members, self._weights, strict=True)
            ]
        return self._infos[probes.digest]
