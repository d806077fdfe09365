import re
from pathlib import Path

import pytest
from PIL import Image

import tiny
from carom.errors import CaromError
from carom.models import papers
from carom.report.findings import read_findings
from carom.report.setup import setup_tables
from carom.report.tables import build_tables
from carom.studies import shipped
from carom.studies.file import read_study
from carom.studies.plan import plan_study
from carom.studies.study import study

ROOT = Path(__file__).parents[2]
PAPER = ROOT.parent / "shared/papers/ngi.txt"
FINDINGS = [name for name in shipped.names() if name.startswith("findings-")]
PAPERS = [name for name in shipped.names() if name.startswith(("ngi-", "lff-"))]
STAND_INS = {
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "resnet50.tv_in1k",
    "densenet121.tv_in1k",
    "inception_v3.tv_in1k",
    "google/vit-base-patch16-224",
    "microsoft/swin-tiny-patch4-window7-224",
}


def residual():
    """SGM needs skip connections."""
    import timm
    import torch

    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=10, zero_init_last=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "images").mkdir()
    for index, image in enumerate((tiny.images(2, 12, 12) * 255).byte()):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"images/{index}.png")
    (folder / "images.csv").write_text("ImageId,TrueLabel,TargetClass\n0,1,5\n1,2,6\n")
    return folder


def run_small(name, data, out):
    """Every attack, with few steps, from one tiny model to another."""
    file = read_study(name)
    for entry in file.attacks:
        entry.steps = 8 if name == "ngi-figure-6a" else 2 if name.startswith("ngi") else 1
    members = {member for entry in file.surrogates for member in entry.members}
    surrogate = f"{__file__}:residual" if name == "ngi-table-2" else f"{tiny.__file__}:cnn"
    plain = [role for role, model in file.models.items() if role in members or papers.find(role)]
    models = {role: surrogate if role in members else f"{tiny.__file__}:other_cnn" for role in plain}
    folder = study(file, data=data, out=out, stand_ins=True, models=models, accuracy_check=False)
    return file, read_findings(folder.path)


@pytest.mark.parametrize("name", PAPERS)
def test_runs_on_tiny_models(name, data, tmp_path):
    file, findings = run_small(name, data, tmp_path)
    assert {row.cell.series for row in findings.rows} == {entry.label or entry.name for entry in file.attacks}
    for row in findings.rows:
        assert (len(row.runs), row.results.n, row.gradients) == (len(file.seeds), 2, row.results.attack.cost)
        assert 0 < row.distortion.linf * 255 <= 16.001
    tables = build_tables(findings) | setup_tables(findings)
    assert "differences" in tables
    assert ("paper" in tables) == bool(file.paper)
    extra = {
        "ngi-table-8": ("paper", "paper_deviation", 0.0075),
        "ngi-table-9": ("differences", "paper_p", 0.0057),
        "ngi-timing": ("attacks", "paper_seconds_per_image", 0.138),
    }
    if name in extra:
        table, column, figure = extra[name]
        assert pytest.approx(figure) in [line[column] for line in tables[table].records]


@pytest.mark.parametrize("name", PAPERS)
def test_names_the_papers_models_or_stand_ins_that_download(name):
    file = read_study(name)
    for role, model in file.models.items():
        if paper := papers.find(role):
            assert model.spec == (paper.timm or f"{role}(weights=weights/{paper.file})")
    assert not plan_study(file).index.left_out
    index = plan_study(file, stand_ins=True).index
    assert len(index.surrogates) == len(file.surrogates)
    assert len(index.victims) + len(index.left_out) == len(file.victims)
    for model in index.surrogates + index.victims:
        assert {spec.rpartition("+")[2] for spec in model.specs} <= STAND_INS
        assert not (model.stand_in and papers.find(model.name))


@pytest.mark.skipif(not PAPER.exists(), reason="the paper's text is not beside the checkout")
@pytest.mark.parametrize("number", range(1, 9))
def test_printed_figures_are_the_papers(number):
    file = read_study(f"ngi-table-{number}")
    lines = PAPER.read_text().split(f"\nTable {number}:")[1].split("\n\n")[1].splitlines()[1:]
    cells = [line.split("\t")[1 + (number <= 3) :] for line in lines]
    expected = [[float(re.match(r"[\d.]+", cell)[0]) for cell in row[: len(file.victims)]] for row in cells]
    assert [row for rows in file.paper.values() for row in rows.values()] == expected


def test_the_manual_lists_every_study():
    listed = re.findall(r"^\| `((?:ngi|lff)-[\w-]+)`", (ROOT / "docs/reports.md").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == PAPERS


@pytest.mark.parametrize("name", FINDINGS)
def test_each_study_behind_the_findings_is_valid_and_cited(name):
    file = read_study(name)
    assert len(plan_study(file).index.cells) >= len(file.attacks)
    assert f"`{name}`" in (ROOT / "docs/findings.md").read_text(encoding="utf-8")


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(CaromError, match="Did you mean lff-order"):
        shipped.path("lff-ordr")
