"""What an audit's folder stores. Rates are fractions, and distances are on the [0,1] pixel scale."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from carom.errors import CaromError
from carom.store.schema import FORMAT, AttackInfo, DataInfo, FileText, Interval, Location, ModelInfo, Norm, Resize

if TYPE_CHECKING:
    from pandas import DataFrame


class DataSummary(BaseModel):
    """The data before it is fitted to any model's classes."""

    source: FileText
    digest: str


class AuditManifest(BaseModel):
    """audit.json: what all the models share. It is compared when an audit resumes."""

    format: Literal[2] = FORMAT
    attack: AttackInfo  # at the largest budget
    eps: list[float]  # rising
    norm: Norm
    seed: int
    resize: Resize
    data: DataSummary
    versions: dict[str, str]


class ModelManifest(ModelInfo):
    """model.json: one model, and the data as it sees it."""

    data: DataInfo
    classes: int
    size: tuple[int, int] | None  # None: each image keeps its own
    draws: int  # how often it is asked about an image: 1 unless it is random
    unit: int  # images per unit of work
    device: str


class Verdict(BaseModel):
    """What the user's module makes of one image."""

    prediction: int  # the label if `correct`, and else its most frequent other answer; ABSTAINED for none
    right: float  # the share of draws that gave the label
    margin: float | None  # the label's logit less the best other one, as a mean over draws; None if not finite

    @property
    def correct(self) -> bool:
        return self.right > 0.5


class Attempt(Verdict):
    """The attack on one image at one budget, and the verdict on its worst case."""

    eps: float
    eight_bit: bool  # else it was judged and saved as floats
    distance: float  # from the clean image, in the audit's norm
    stage: str | None  # of the attack, if it broke the image
    signs: list[str] | None  # of masked gradients; None if the attack looks for none
    flagged: bool  # its gradient was zero or not finite, and the attack had no answer to that
    gradients: float
    forwards: float
    seconds: float


class AuditRecord(BaseModel, validate_assignment=True):
    """A line of a model's images.jsonl. An image that was skipped has only `id` and `skipped`."""

    id: FileText
    skipped: FileText | None = None  # why
    label: int = -1
    eight_bit: bool = True  # else the clean image lies between grey levels, and is kept as floats
    rounded: bool = False  # it lay between grey levels, but was rounded to be resized or converted
    clean: Verdict | None = None
    attempts: list[Attempt] = []  # one for each budget, up to the first that broke it
    fallbacks: list[str] = []  # the engine's notes; only the first image of each batch has them

    def verdict(self, eps: float) -> Verdict:
        """The verdict that counts at this budget. An image that is broken keeps the one that broke it."""
        assert self.clean is not None
        return [self.clean, *(attempt for attempt in self.attempts if attempt.eps <= eps)][-1]

    @property
    def breaking(self) -> Attempt | None:
        """The attempt that broke an image which was right when clean."""
        return self.attempts[-1] if self.attempts and not self.attempts[-1].correct else None

    @property
    def worst_is_eight_bit(self) -> bool:
        return self.attempts[-1].eight_bit if self.attempts else self.eight_bit


class CurvePoint(BaseModel):
    eps: float
    robust: int  # images that are right when clean, and survive this budget and all smaller ones
    robust_accuracy: float
    robust_interval: Interval  # Wilson, 95%
    single_try_accuracy: float  # the mean share of right draws; the robust accuracy unless the model is random
    attacked: int  # images that still stood
    as_floats: int  # of those, how many were judged as floats and not in 8 bits


class ClassResult(BaseModel):
    label: int
    name: str | None
    n: int
    clean_correct: int
    robust: list[int]  # at each budget


class Push(BaseModel):
    """How many images of one class were broken into another."""

    label: int
    prediction: int
    images: int


class Masking(BaseModel):
    """The evidence that a model's gradients mislead attacks."""

    found: bool  # there is more of it than any model may show
    tested: int  # images that the model's own gradient did not break; 0 for an attack that makes no tests
    signs: dict[str, int]  # images that showed each sign
    worked_around: int  # images that only a stage without that gradient broke


class ModelResult(ModelManifest):
    """A model's figures. Those that name no budget are for the largest."""

    folder: str  # path within the audit's folder
    n: int  # images audited
    skipped: dict[str, str]  # id: why
    clean_correct: int
    clean_accuracy: float
    clean_interval: Interval
    clean_single_try_accuracy: float
    robust: int
    robust_accuracy: float
    robust_interval: Interval
    curve: list[CurvePoint]
    by_class: list[ClassResult]  # the classes that the data has
    pushes: list[Push]  # the most frequent first
    stages: dict[str, int]  # images that each stage broke
    masking: Masking
    flagged: list[str]  # survivors that were not properly attacked
    rounded: int  # images of more than 8 bits that had to be rounded
    abstained: int  # images on which it gave no class, clean or attacked
    gradients: float  # per image, over all budgets
    forwards: float
    seconds: float  # attacking, summed over images and workers
    fallbacks: list[str]  # what the engine tried and dropped, and why

    @property
    def random(self) -> bool:
        return self.draws > 1

    @property
    def model_labelled(self) -> bool:
        return self.data.labels == "model"


class Comparison(BaseModel):
    """One model's accuracy less another's, on the images that both were audited on."""

    model: str
    baseline: str
    eps: float  # 0 for clean accuracy
    n: int
    difference: float
    interval: Interval  # paired, 95%


class AuditResults(AuditManifest):
    """results.json: the manifest, and every figure of the models that the last command named."""

    robust_accuracy: float  # the lowest of any model, at the largest budget
    required: float | None
    passed: bool | None  # whether `robust_accuracy` is at least `required`
    models: dict[str, ModelResult]
    comparisons: list[Comparison]  # of each model with each before it
    notes: list[str]  # sentences that a reader of the figures must see
    _location: Location = Location()

    @property
    def path(self) -> Path:
        """The audit's folder."""
        if self._location.path is None:
            raise CaromError("These results were not read from a folder. Use AuditFolder(path).results().")
        return self._location.path

    def to_frame(self, per_image: bool = False) -> "DataFrame":
        """A pandas table with a row for each model and budget or, with `per_image`, for each of those and image."""
        from carom.audits.frames import audit_frame

        return audit_frame(self, per_image)

    def _repr_html_(self) -> str:
        from carom.audits.frames import audit_html

        return audit_html(self)
