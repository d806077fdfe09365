"""A model is what it does: edits are refused, twins are white-box, and siblings are not."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import carom
import tiny
from carom import CaromError
from carom.runs import identity
from carom.store.summary import transfer_victims
from runs.support import CNN, OTHER, THIRD, snapshot


@pytest.fixture
def run(photos, tmp_path):
    def start(surrogates, victims=(), out="out", **options):
        return carom.run("FGSM", surrogates, victims, data=photos, out=tmp_path / out, precision="full", **options)

    return start


class Wrapped(nn.Module):
    """The same class and weights, whatever is done before and after the network."""

    def __init__(self, network, before=None, after=None):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, images):
        logits = self.network(self.before(images) if self.before else images)
        return self.after(logits) if self.after else logits


class Mean(nn.Module):
    def __init__(self, *members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images):
        return sum(member(images) for member in self.members) / len(self.members)


def blur(images):
    return nn.functional.avg_pool2d(images, 3, 1, 1)


def marks(results):
    return {name: "white" if v.white_box else "grey" if v.grey_box else "black" for name, v in results.victims.items()}


def tuned(model, steps=3):
    model = copy.deepcopy(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tiny.images(8, seed=5)), torch.arange(8) % 2).backward()
        optimiser.step()
    return model


def rounded_to_int8(model):
    for weight in model.parameters():
        step = weight.abs().max() / 127
        weight.data = (weight / step).round() * step if step else weight
    return model


def statically_quantised(model):
    settings = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(model, settings, (tiny.images(1),))
    observed(tiny.images(32, seed=7))
    return quantize_fx.convert_fx(observed)


EDITS = {
    "mean": {"before": lambda images: images - 0.01},
    "channel order": {"before": lambda images: images.flip(1)},
    "class order": {"after": lambda logits: logits.roll(1, 1)},
    "one class's threshold": {"after": lambda logits: logits + 0.1 * (torch.arange(logits.shape[1]) == 1)},
}


@pytest.mark.parametrize(("edit", "classes"), [*((edit, 10) for edit in EDITS), ("mean", 2), ("class order", 1000)])
def test_an_edited_model_is_refused_as_surrogate_and_as_victim(run, tmp_path, edit, classes):
    first, edited = Wrapped(tiny.cnn(classes=classes)), Wrapped(tiny.cnn(classes=classes), **EDITS[edit])
    run(first, {"mine": first})
    before = snapshot(tmp_path / "out")
    with pytest.raises(CaromError, match="same weights, but other outputs"):
        run(edited)
    with pytest.raises(CaromError, match="mine with other preprocessing or code"):
        run(first, {"mine": edited})
    run(first, {"mine": first}, batch_size=3)
    assert snapshot(tmp_path / "out") == before
    assert len(before["results.json"]) < 8000


def test_an_edit_shows_though_outputs_barely_move_or_are_only_labels(run):
    def faint(before):
        return Wrapped(tiny.cnn(1), before, lambda logits: logits / 100 + torch.arange(10.0))

    def hard(before):
        return Wrapped(tiny.cnn(1), before, lambda logits: 9.0 * (logits == logits.amax(1, keepdim=True)))

    run(CNN, {"faint": faint(None), "hard": hard(None)})
    for victim in ({"faint": faint(blur)}, {"hard": hard(lambda images: images.flip(1))}):
        with pytest.raises(CaromError, match="left untouched"):
            run(CNN, victim)


def test_other_rounding_and_other_draws_on_another_machine_are_no_edit(run, monkeypatch):
    def noisy(skip, scale=1.0):
        return Wrapped(tiny.cnn(1), after=lambda z: scale * z + 0.05 * torch.randn(skip + 1, *z.shape)[skip])

    first = run(CNN, {"plain": Wrapped(tiny.cnn(2)), "noisy": noisy(0)})
    with pytest.raises(CaromError, match="noisy with other"):
        run(CNN, {"noisy": noisy(0, scale=1.05)})
    monkeypatch.setattr(identity, "_machine", lambda device: "another")
    assert run(CNN, {"plain": Wrapped(tiny.cnn(2), after=lambda z: z * (1 + 1e-5)), "noisy": noisy(3)}) == first
    with pytest.raises(CaromError, match="noisy with other"):
        run(CNN, {"noisy": noisy(3, scale=-1)})


@pytest.mark.parametrize("classes", [2, 100])
def test_twins_are_white_box_and_siblings_are_not(run, tmp_path, classes):
    def model():
        return tiny.cnn(classes=classes)

    example = tiny.images(2)
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(model(), (example,)), tmp_path / "twin.pt2")
        twins = {
            "fp16": model().half(),
            "bf16 and back": model().bfloat16().float(),
            "fp64": model().double(),
            "export": str(tmp_path / "twin.pt2"),
            "frozen": torch.jit.freeze(torch.jit.trace(model(), example)),
            "dynamic int8": quantization.quantize_dynamic(model()),
            "static int8": statically_quantised(model()),
            "int8 and back": rounded_to_int8(model()),
        }
        other_head = model()
        other_head[-1] = tiny.cnn(1, classes=classes)[-1]
        strangers = {
            "tuned": tuned(model()),
            "tuned, fp16": tuned(model(), steps=20).half(),
            "other head": other_head,
            "other head, int8": quantization.quantize_dynamic(other_head),
            "other, frozen": torch.jit.freeze(torch.jit.trace(tiny.cnn(1, classes=classes), example)),
        }
        results = run(model(), twins | strangers)
    assert marks(results) == dict.fromkeys(twins, "white") | dict.fromkeys(strangers, "black")
    assert results.transfer_mean == pytest.approx(sum(results.victims[name].success for name in strangers) / 5)


def test_a_defence_that_the_attack_did_not_see_makes_a_grey_box(run):
    victims = {
        "renamed": carom.Model(tiny.cnn(seed=1)),
        "both": carom.Ensemble([tiny.cnn(), tiny.cnn(1)]),
        "seen": f"rp(seed=4)+{CNN}",
        "unseen": f"jpeg+{CNN}",
        "twin behind": carom.defend("jpeg", tiny.cnn().half()),
        "own defence": Wrapped(tiny.cnn(), blur),
        "own ensemble": Mean(tiny.cnn(), tiny.cnn(1)),
        "with a stranger": carom.Ensemble([tiny.cnn(), tiny.cnn(2)]),
        "stranger": THIRD,
    }
    results = run([f"rp(samples=2)+{CNN}", OTHER], victims)
    assert list(marks(results).values()) == ["white"] * 3 + ["grey"] * 5 + ["black"]
    assert results.transfer_mean == results.victims["stranger"].success


def test_the_members_of_the_users_own_ensemble_are_white_box(run):
    results = run(Mean(tiny.cnn(), tiny.cnn(1)), [CNN, OTHER, THIRD])
    assert list(marks(results).values()) == ["white", "white", "black"]


def test_a_model_named_twice_counts_once(run):
    results = run(CNN, {"by name": OTHER, "module": tiny.other_cnn(), "blurred": Wrapped(tiny.other_cnn(), blur)})
    counted = transfer_victims(results.victims.values())
    assert [victim.name for victim in counted] == ["by name", "blurred"]


def test_unfinished_scores_of_an_edited_victim_are_dropped(tmp_path):
    def interrupt(stage, done, total):
        if stage.startswith("Scoring") and done:
            raise KeyboardInterrupt

    options = {"data": list(tiny.images(40, 8, 8)), "out": tmp_path / "out"}
    with pytest.raises(KeyboardInterrupt):
        carom.run("FGSM", CNN, {"v": Wrapped(tiny.cnn(), after=torch.neg)}, progress=interrupt, **options)
    assert carom.run("FGSM", CNN, {"v": Wrapped(tiny.cnn())}, **options).victims["v"].clean_correct == 40


def test_results_record_which_weights_a_name_stood_for(run, tmp_path):
    model = carom.Model(tiny.cnn())
    model.origin = "timm/resnet18.a1_in1k"
    run(model, {"victim": carom.defend("jpeg", model)})
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert stored["surrogates"][0]["origins"] == stored["victims"]["victim"]["origins"] == [model.origin]
