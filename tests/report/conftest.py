import pytest

import tiny
from carom.data.images import encode_png
from carom.studies.schema import StudyFile
from carom.studies.study import study


@pytest.fixture(scope="session")
def budgets(tmp_path_factory):
    """A study of two attacks at three budgets and two seeds, against a white box, a grey one and two black ones."""
    root = tmp_path_factory.mktemp("budgets")
    (root / "photos").mkdir()
    for number, image in enumerate(tiny.images(20, 16, 16)):
        (root / f"photos/{number:02}.png").write_bytes(encode_png((image * 255).round().byte()))
    models = {"Own": "cnn", "<b>Other": "other_cnn", "Third": "third_cnn"}
    file = StudyFile(
        attacks=["Noise", {"name": "MI", "baseline": "Noise"}],
        sweep={"eps": ["1/255", "4/255", "32/255"]},
        surrogates="Own",
        victims=["Own", "jpeg+Own", "<b>Other", "Third"],
        models={role: f"{tiny.__file__}:{name}" for role, name in models.items()},
        seeds=[0, 1],
        steps=2,
    )
    return study(file, data=root / "photos", out=root / "out")
