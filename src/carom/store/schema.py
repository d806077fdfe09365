"""What a run folder stores. Rates are fractions, and distances are on the [0,1] pixel scale."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator

ABSTAINED = -1

Interval = tuple[float, float]
Norm = Literal["linf", "l2"]
# A file's name may hold bytes that are not UTF-8, which JSON cannot.
FileText = Annotated[str, BeforeValidator(lambda text: text.encode(errors="backslashreplace").decode())]


class AttackInfo(BaseModel):
    name: str  # as typed
    recipe: str  # canonical, with every argument
    steps: int
    alpha: float
    cost: int  # gradients per image, per surrogate
    settings: dict[str, Any]


class SurrogateInfo(BaseModel):
    name: str  # as typed
    spec: str | None = None  # loads it again, with any --mean and --std; None for a module given from Python
    digest: str  # of the weights alone
    behaviour: str  # what else decides its output: preprocessing and defences
    weight: float = 1.0  # within an ensemble


class DataInfo(BaseModel):
    source: FileText
    layout: str
    digest: str
    count: int  # including images that turn out to be broken
    labels: Literal["data", "model"]  # "model": the labels are a model's clean predictions


class Manifest(BaseModel):
    """run.json: written before any image, and compared when a run resumes."""

    format: Literal[1] = 1
    attack: AttackInfo | None  # None for another tool's images
    eps: float
    norm: Norm
    seed: int = 0
    target: Literal["data", "random"] | int | None = None  # None: untargeted
    surrogates: list[SurrogateInfo]
    data: DataInfo
    labeller: str | None = None  # the model that labelled the data, if one did
    classes: int
    size: tuple[int, int] | None  # None: each image keeps its own
    channels: int
    precision: str  # of crafting; victims are always scored in full precision
    unit: int  # images per unit of work
    device: str
    versions: dict[str, str]


class Distortion(BaseModel):
    linf: float
    l2: float
    rms: float
    psnr: float | None  # dB; None where nothing changed
    ssim: float | None  # None for images under 7 pixels a side


class ImageRecord(BaseModel, validate_assignment=True):
    """A line of images.jsonl. An image that was skipped has only `id` and `skipped`."""

    id: FileText
    skipped: FileText | None = None  # why: broken, or already of the target class
    label: int = -1
    target: int | None = None
    digest: str = ""  # of the clean and adversarial pixels
    distortion: Distortion | None = None
    flagged: bool = False  # its gradient was zero or not finite, so the attack on it means nothing
    over_budget: bool = False  # only another tool's images can be
    gradients: int = 0
    precision: str = ""
    seconds: float = 0.0


class VictimRecord(BaseModel):
    """A line of a victim's file under victims/. A prediction of ABSTAINED is never correct and never the target."""

    id: str
    clean: int
    adversarial: int
    clean_correct: bool
    fooled: bool  # the prediction is not the label or, in a targeted run, is the target


class VictimInfo(BaseModel):
    name: str  # as typed
    spec: str | None = None  # as for a surrogate
    digest: str
    behaviour: str
    defences: str | None  # every defence with all its arguments
    white_box: bool  # it has the weights of a surrogate


class VictimResult(VictimInfo):
    records: str  # path within the run folder
    n: int
    fooled: int
    clean_correct: int
    fooled_of_correct: int
    misclassified: int  # equals `fooled` unless the run is targeted
    abstained: int
    clean_accuracy: float
    success: float
    success_interval: Interval  # Wilson, 95%
    success_of_correct: float | None  # None where no clean image was classified correctly
    success_of_correct_interval: Interval | None


class Results(Manifest):
    """results.json: the manifest, and summaries derived from the records."""

    n: int  # images attacked
    skipped: dict[str, str]  # id: why
    flagged: list[str]
    over_budget: list[str]
    gradients: float  # counted, per image
    seconds: float  # crafting, summed over images and workers
    distortion: Distortion  # the largest L∞ and L2; the mean RMS, PSNR and SSIM
    victims: dict[str, VictimResult]
    transfer_mean: float | None  # mean success over victims that are not white-box
    notes: list[str]  # sentences that a reader of the figures must see
