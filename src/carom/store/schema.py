"""What a run folder stores. Rates are fractions, and distances are on the [0,1] pixel scale."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

from pydantic import BaseModel, BeforeValidator

from carom.errors import CaromError

if TYPE_CHECKING:
    from pandas import DataFrame

ABSTAINED = -1
FORMAT: Final = 2  # A field that it added has a default, which is what format 1 reads as.

Interval = tuple[float, float]
Norm = Literal["linf", "l2"]
Resize = Literal["bilinear", "bicubic", "lanczos", "nearest"]  # Pillow's filters
# A file's name may hold bytes that are not UTF-8, which JSON cannot.
FileText = Annotated[str, BeforeValidator(lambda text: text.encode(errors="backslashreplace").decode())]


class AttackInfo(BaseModel):
    name: str  # as typed
    recipe: str  # canonical, with every argument
    # These three are None for another library's function.
    steps: int | None
    alpha: float | None
    cost: int | None  # gradients per image, per surrogate
    settings: dict[str, Any]


class MaskInfo(BaseModel):
    digest: str
    share: float  # of the pixels, which may change


class Fingerprint(BaseModel):
    """What one classifier does on the run's probe images, without carom's defences."""

    defences: str | None  # those in front of it
    tensors: list[str]  # a short hash of each tensor of weights; stored only for a surrogate
    outputs: str  # centred logits, a row for each probe: little-endian float32 in base64
    columns: int  # many classes are projected on fewer columns
    magnitude: float  # the RMS of the logits
    noise: float  # how far rounding or its own draws move `outputs`; 0 for an ordinary model
    low_precision: bool  # its weights have fewer than 32 bits, or cannot be seen
    saturated: bool  # its outputs hardly tell the probes apart
    machine: str | None  # where the outputs would repeat; None if they repeat nowhere


class ModelInfo(BaseModel):
    name: str  # as typed
    spec: str | None = None  # loads it again, with any --mean and --std; None for a module given from Python
    origins: list[str] = []  # the published weights that the name stood for
    digest: str  # of the weights alone
    behaviour: str  # the preprocessing and defences that carom puts round it
    probes: str | None = None  # the digest of the probe images
    fingerprints: list[Fingerprint] = []  # one for each classifier in it


class SurrogateInfo(ModelInfo):
    weight: float = 1.0  # within an ensemble


class DataInfo(BaseModel):
    source: FileText
    layout: str
    digest: str
    count: int  # including images that turn out to be broken
    labels: Literal["data", "model"]  # "model": the labels are a model's clean predictions


class Manifest(BaseModel):
    """run.json: written before any image, and compared when a run resumes."""

    format: Literal[1, 2] = FORMAT
    attack: AttackInfo | None  # None for another tool's images
    eps: float
    norm: Norm
    mask: MaskInfo | None = None
    score_steps: list[int] = []  # the steps after which images are kept and scored; the last is the run's own
    step: int | None = None  # in a folder under steps/, how far the attack had come
    seed: int = 0
    target: Literal["data", "random", "least-likely"] | int | None = None  # None: untargeted
    surrogates: list[SurrogateInfo]
    data: DataInfo
    labeller: str | None = None  # the model that labelled the data, if one did
    classes: int
    size: tuple[int, int] | None  # None: each image keeps its own
    resize: Resize = "bilinear"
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
    tuning: list[str] = []  # as in `Results`; only the first image of each batch has this and the next
    fallbacks: list[str] = []


class VictimRecord(BaseModel):
    """A line of a victim's file under victims/. A prediction of ABSTAINED is never correct and never the target."""

    id: str
    clean: int
    adversarial: int
    clean_correct: bool
    fooled: bool  # the prediction is not the label or, in a targeted run, is the target


class VictimInfo(ModelInfo):
    defences: str | None  # every defence with all its arguments
    white_box: bool  # it is a surrogate, in any precision or file format, with no defence that the attack did not see
    grey_box: bool = False  # it has a surrogate's weights, behind or beside something that the attack did not see
    random: bool = False  # it makes draws of its own, and got fresh ones for every image
    fallbacks: list[str] = []  # where it could not be run as asked, what ran and why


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


@dataclass(frozen=True)
class Location:
    """The folder that results were read from. It is not stored, and plays no part when results are compared."""

    path: Path | None = field(default=None, compare=False)


class Results(Manifest):
    """results.json: the manifest, and summaries derived from the records."""

    n: int  # images attacked
    skipped: dict[str, str]  # id: why
    flagged: list[str]
    over_budget: list[str]
    gradients: float  # counted, per image
    seconds: float  # crafting, summed over images and workers
    tuning: list[str] = []  # the passes that made the surrogate faster
    fallbacks: list[str] = []  # what the engine tried on the surrogate and dropped, and why
    distortion: Distortion  # the largest L∞ and L2; the mean RMS, PSNR and SSIM
    victims: dict[str, VictimResult]
    transfer_mean: float | None  # mean success over the victims that are neither white-box nor grey-box
    notes: list[str]  # sentences that a reader of the figures must see
    _location: Location = Location()

    @property
    def path(self) -> Path:
        """The run's folder."""
        if self._location.path is None:
            raise CaromError("These results were not read from a folder. Use RunFolder(path).results().")
        return self._location.path

    def to_frame(self, per_image: bool = False, per_step: bool = False) -> "DataFrame":
        """A pandas table with a row for each victim. `per_image` and `per_step` give a row for each of those too."""
        from carom.store.frames import run_frame

        return run_frame(self, per_image, per_step)

    def _repr_html_(self) -> str:
        from carom.store.frames import run_html

        return run_html(self)
