"""The manual's commands and snippets run, page by page, with tiny models in place of pretrained ones."""

import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

import carom
import tiny
from carom.attacks.names import PARTS
from carom.cli.catalogue import with_tables
from carom.cli.entries import STORED
from carom.data.images import encode_png
from carom.models import sources

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HEREDOC = re.compile(r"^cat > .*<<'(\w+)'\n.*?^\1\n", re.MULTILINE | re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    network = tiny.cnn(classes=1000)

    def stand_in(name, options):
        import timm

        assert timm.is_model(str(name)) or "/" in str(name)
        return lambda: carom.Model(network, size=16, name=str(name), outputs="logits")

    monkeypatch.setattr(sources, "_prepare_timm", stand_in)
    monkeypatch.setattr(sources, "_prepare_saved", stand_in)
    monkeypatch.setattr("carom.attacks.part.PARTS", dict(PARTS))
    monkeypatch.setattr("carom.attacks.names.PARTS", carom.attacks.part.PARTS)
    monkeypatch.chdir(tmp_path)
    images = tiny.images(8, 16, 16)
    for folder in (tmp_path / "photos", tmp_path / "nips2017/images"):
        folder.mkdir(parents=True)
        for number, image in enumerate(images):
            (folder / f"{number}.png").write_bytes(encode_png((image * 255).round().byte()))
    rows = [f"{number},{label + 1},{number + 1}" for number, label in enumerate(network(images).argmax(1).tolist())]
    (tmp_path / "nips2017/images.csv").write_text("\n".join(["ImageId,TrueLabel,TargetClass", *rows]))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, workplace, cli):
    namespace = {"__name__": __name__}
    with torch.random.fork_rng(devices=[]):
        for language, code in BLOCK.findall(page.read_text()):
            if language == "python":
                exec(compile(code, page.name, "exec", dont_inherit=True), namespace)
                continue
            for heredoc in HEREDOC.finditer(code):
                subprocess.run(["sh", "-c", heredoc[0]], check=True)
            for line in HEREDOC.sub("", code).replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "carom", f"put `{line}` in a console block"
                outcome = cli(*arguments)
                assert not outcome.failed, f"{line}\n{outcome.error}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}, target


def test_the_methods_page_has_every_part_as_it_is():
    page, catalogue = (ROOT / "docs/methods.md").read_text(), json.loads(STORED.read_bytes())
    assert with_tables(page, catalogue) == page, "run python -m carom.cli.catalogue"
    assert all(f"\n## {section}\n\n|" in page for section in catalogue if section != "Defences")


def test_the_reference_page_has_every_public_name_as_it_is():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == page, "run python docs/make_reference.py"
    assert all(f"## {name}\n" in page or f"`carom.{name}" in page for name in carom.__all__)
