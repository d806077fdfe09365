import json
import re

import pytest

import carom
from carom.attacks.presets import ABLATIONS
from carom.cli.catalogue import describe
from carom.cli.entries import STORED


@pytest.mark.parametrize(
    ("name", "cost"),
    [
        ("FGSM", 1),
        ("I-FGSM", 10),
        ("PGD", 10),
        ("NGI-MI-FGSM(ours)", 15),
        ("NGI(listing=true)", 20),
        ("NGI(branches=clean)", 10),
        ("NGI-NI-FGSM", 15),
        ("VMI-FGSM", 190),
        ("VT-TI-DIM", 190),
        ("NGI(k=3,p=0.8)-VMI-FGSM", 3 * 21 + 2 * (6 * 21 + 1)),
        ("NGI-SGM", 15),
        ("SI-NI-FGSM", 50),
        ("Admix", 150),
        ("Admix-SI-TI-DIM", 150),
        ("NGI-Admix-SI-TI-DIM(ours)", 225),
        ("NGI-SSA-SI-TI-DIM", 1500),
        ("NGI-BSR-MI-FGSM", 300),
        ("SIA-MI-FGSM", 200),
        ("RAP", 2800),
        ("RAP-SI-TI-DIM", 100 * 5 + 300 * 13),
        ("MLFF(q=4,order=2)-BSR-MI", 3200),
        ("MLFF-NGI-DI-MI", 80),
        ("GI-FGSM", 15),
        ("EMI-FGSM", 110),
        ("PGN", 400),
        ("US-MM", 150),
        ("OPS", 9010),
        ("MEF", 400),
        ("DeCoWA", 400),
        ("MUMODIG", 70),
        ("fast", 50),
        ("strong", 200),
        ("max", 1000),
    ],
)
def test_cost(name, cost):
    attack = carom.attack(name)
    assert attack.cost == cost
    assert carom.attack(attack.recipe).settings() == attack.settings()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("si-ti-dim", "DI-TIM-SIM-MI-FGSM"),
        ("VT", "vmi-fgsm"),
        ("VT(n=5)-NI(mu=0.5)", "VNI(MU=1/2, n=5)"),
        ("MI-FGSM(mu=0.9)", " MI ( mu = 0.9 ) "),
        ("Admix-DI", "DI-SI-Admix"),
        ("ai-fgtm-DI", "DI-AIFGTM"),
        ("w/ EB, MM", "NGI-SI-TI-DIM"),
    ],
)
def test_spellings_agree(first, second):
    assert carom.attack(first).recipe == carom.attack(second).recipe


def test_the_ablation_tables_rows_are_names():
    assert len({carom.attack(label).recipe for label in ABLATIONS}) == 6


def test_an_attack_prints_its_order_and_cost():
    text = re.sub(r"\(.*?\)", "", repr(carom.attack("DIM-MLFF-TI-NGI-Admix")))
    assert "MLFF → NGI → MI → TI → Admix → SI → DI → CE" in text
    assert "1200 gradients" in text


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("NGI-Admx", {}, "Did you mean Admix"),
        ("MLFF(beat=1)", {}, "Did you mean beta"),
        ("VMI(bet=1)", {}, "Did you mean beta"),
        ("MI-NI", {}, "one update rule"),
        ("Logit-MI", {"loss": "rce"}, "one loss"),
        ("DI-DI", {}, "named twice"),
        ("NGI-Noise", {}, "cannot be combined"),
        ("NGI(k=10)", {}, "none is left"),
        ("MLFF(q=3)-NGI(k=5)", {}, "only 3 steps"),
        ("NGI(p=9)", {}, "between 0 and 1"),
        ("NGI(3)", {}, "needs a name"),
        ("NGI(k=3", {}, "unmatched"),
        ("SI(m=2.5)", {}, "whole number"),
        ("TI(k=4)", {}, "odd"),
        ("MI--DI", {}, "empty part"),
        ("LFF(order=9)", {}, "limit is 100,000"),
        ("MLFF(order=3,eta=[1,1])", {}, "list of 3"),
        ("fast(q=2)", {}, "takes no arguments"),
        ("MI", {"eps": 16}, "16/255"),
        ("MI", {"eps": -1}, "not negative"),
        ("MI", {"eps": float("nan")}, "not negative"),
        ("MI", {"steps": 0}, "whole number"),
        ("MI", {"norm": "l1"}, "linf"),
        ("MI", {"loss": "DI"}, "not a loss"),
    ],
)
def test_mistakes_are_explained(name, settings, message):
    with pytest.raises(ValueError, match=message):
        carom.attack(name, **settings)


def test_with_cost_fits_as_many_steps_as_it_can():
    assert carom.attack("MI").with_cost(50).steps == 50
    assert carom.attack("NGI").with_cost(50).cost == 50
    assert carom.attack("NGI(k=5)-SI").with_cost(52).cost == 45
    with pytest.raises(ValueError, match="cannot run on 10"):
        carom.attack("BSR").with_cost(10)


def test_the_stored_catalogue_is_current():
    assert json.loads(STORED.read_bytes()) == describe(), "run `python -m carom.cli.catalogue`"
