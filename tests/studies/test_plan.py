import tomllib

import pytest

from carom import CaromError
from carom.studies.file import read_study
from carom.studies.plan import plan_study

PAPER = """
surrogates = ["A", {name = "Both", members = ["A", "B"], weights = [2, 1]}]
victims = ["A", "B", "Rare", "jpeg+B", "Guarded", "plain"]
attacks = ["MI"]
[models]
A = {spec = "paper-a", stand_in = "small-a"}
B = {stand_in = "B"}
Rare = {spec = "unobtainable"}
Guarded = {spec = "rp+A", stand_in = "rp+A"}
[paper.A]
MI = [100, 40.5, 13, nan, 7, 1]
"""


def plan(text, **options):
    return plan_study(read_study({"surrogates": "s", "victims": "v"} | tomllib.loads(text)), **options)


def attacks(planned):
    recipes = {folder: recipe for runs in planned.runs.values() for folder, recipe in runs.items()}
    return {cell.attack: recipes[cell.folder].variant.attack for cell in planned.index.cells}


def test_sweeps_fill_names_and_settings_and_find_their_baselines():
    planned = plan("""
        seeds = [0, 1]
        sweep.eps = ["4/255", "8/255"]
        attacks = ["MI", {name = "NGI(k={k})-MI", sweep.k = [2, 3], baseline = "MI"}, {name = "PGD", eps = 0.1}]
    """)
    made = attacks(planned)
    assert len(planned.index.cells) == 2 * len(made) == 14
    assert (made["NGI(k=3)-MI (eps=4/255)"].cost, made["NGI(k=3)-MI (eps=4/255)"].eps) == (17, 4 / 255)
    assert made["PGD"].eps == 0.1
    cell = next(cell for cell in planned.index.cells if cell.point == {"eps": "8/255", "k": 2})
    assert (cell.series, cell.baseline) == ("NGI(k={k})-MI", "MI (eps=8/255)")


def test_equal_gradients():
    made = attacks(plan('gradients = 60\nattacks = ["MI", "NGI-MI", "SI-MI", "Noise", {name = "I-FGSM", steps = 3}]'))
    assert [attack.cost for attack in made.values()] == [60, 60, 60, 0, 3]


@pytest.mark.parametrize(
    ("text", "levels"),
    [
        ("gradients = 50", [1.6, 4, 1]),
        ("gradients = 50\nkeep_step = false", [16 / 50, 40 / 50, 1]),
        ("gradients = 5", [16 / 5, 4, 1]),  # five steps of 1.6 would leave half of the budget unused
    ],
)
def test_equal_gradients_keep_each_attacks_own_step(text, levels):
    made = attacks(plan(f'{text}\nattacks = ["MI", "PGD", {{name = "NI", alpha = "1/255"}}]'))
    assert [attack.alpha * 255 for attack in made.values()] == pytest.approx(levels)


def test_a_protocol_gives_its_models_and_settings_to_other_attacks():
    study = read_study({"protocol": "transferattack-targeted", "attacks": ["MI"], "models": {"PiT-B": "mine"}})
    planned = plan_study(study)
    ((key, runs),) = planned.runs.items()
    ((variant, _),) = runs.values()
    assert key.specs == ("torchvision:resnet50.IMAGENET1K_V2",)
    assert [victim.specs[0] for victim in planned.index.victims][5:7] == ["mine", "visformer_small.in1k"]
    assert (variant.settings.size, variant.settings.resize, variant.settings.target) == ((224, 224), "bicubic", "data")
    assert (variant.attack.eps, variant.attack.steps, variant.attack.alpha) == (16 / 255, 300, 2 / 255)
    stand_ins = plan_study(read_study("transferattack"), stand_ins=True).index
    assert (stand_ins.surrogates[0].name, stand_ins.left_out) == ("resnet50.a1_in1k", ["PiT-B", "Visformer-S"])


def test_entries_with_the_same_settings_share_a_folder():
    cells = plan('attacks = ["MI", "mi-fgsm", {name = "MI", steps = 10, label = "ten"}, "NI"]').index.cells
    assert [cell.folder == cells[0].folder for cell in cells] == [True, True, True, False]


def test_the_papers_models_keep_their_names():
    index = plan(PAPER).index
    assert [(one.name, one.specs) for one in index.surrogates] == [("A", ["paper-a"]), ("Both", ["paper-a", "B"])]
    assert index.victims[4].specs == ["rp+paper-a"]
    assert index.cells[0].paper == {"A": 100, "B": 40.5, "Rare": 13, "Guarded": 7, "plain": 1}


def test_stand_ins_bear_their_own_names():
    index = plan(PAPER, stand_ins=True).index
    assert [one.name for one in index.surrogates] == ["small-a", "small-a + B (2:1)"]
    assert [one.name for one in index.victims] == ["small-a", "B", "jpeg+B", "rp+small-a", "plain"]
    assert [one.stand_in for one in index.victims] == [True, False, False, True, False]
    assert index.left_out == ["Rare"]
    assert index.cells[0].paper["small-a"] == 100


def test_a_replacement_wins_over_a_stand_in():
    index = plan(PAPER, stand_ins=True, models={"Rare": "found(weights=x.npy)", "B": "mine"}).index
    assert [one.name for one in index.victims][1:4] == ["mine", "found(weights=x.npy)", "jpeg+mine"]
    with pytest.raises(CaromError, match="Did you mean Rare"):
        plan(PAPER, models={"rar": "x"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('attacks = "MI"\nstep = 3', "Did you mean steps"),
        ("seeds = [1]", "attacks is missing"),
        ('[[attacks]]\nname = "MI"\nseeds = [1]', "above the first"),
        ('attacks = "MI"\neps = 16', "16/255"),
        ('attacks = "MI"\neps = "0,03"', "not a number"),
        ('attacks = "MI"\neps = 0.001', "grey level"),
        ('attacks = "MI"\nsteps = true', "steps"),
        ('attacks = "NGI-MI"\nsweep.k = [1]', "changes nothing"),
        ('attacks = "NGI(k={k})"', "no values"),
        ('attacks = ["MI", {name = "MI", steps = 3}]', "both called MI"),
        ('attacks = {name = "NI", baseline = "MI"}', "not in the study"),
        ('attacks = {name = "MI", images = "x"}', "one of name, function and images"),
        ('attacks = {images = "x", steps = 3}', "would change nothing"),
        ('attacks = {images = "x", surrogate = "t"}', "is not in the study"),
        ('attacks = {images = "x"}\nsurrogates = ["s", "t"]', "say which one"),
        ('attacks = {function = "craft"}', "file.py:craft"),
        ('attacks = {function = "math:sqrt"}', "cannot be called"),
        ('attacks = "MI"\nprotocol = "transferatack"', "Did you mean transferattack"),
        ('attacks = "MI"\nscore_steps = [0]', "from 1 up"),
        ('attacks = "MI"\nscore_steps = "all"\nsteps = 300', "limit is 100"),
        ('attacks = "MI"\nmask = "lost.png"', "no mask file"),
        ('attacks = "MI"\npaper.s.MI = [1, 2]', "one figure for each"),
        ('attacks = "MI"\npaper.s.NI = [1]', "not in the study"),
        (f'attacks = "MI"\nseeds = {list(range(200))}\nsweep.steps = {list(range(1, 200))}', "limit is 10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(CaromError, match=message):
        plan(text)


def test_a_file_as_notepad_saves_it(tmp_path):
    text = 'title = "Größe"\nattacks = ["MI"]\nsurrogates = ["s"]\nvictims = [\'C:\\models\\v\']\neps = "8/255"\n'
    (tmp_path / "study.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    study = read_study(tmp_path / "study.toml")
    assert (study.title, study.victims, study.eps) == ("Größe", ["C:\\models\\v"], 8 / 255)
    (tmp_path / "study.toml").write_bytes(text.encode("utf-16"))
    assert read_study(tmp_path / "study.toml") == study


def test_an_attack_can_run_on_one_surrogate_alone():
    attacks = ["MI", {"name": "TGR", "surrogate": "b"}]
    cells = plan_study(read_study({"surrogates": ["a", "b"], "victims": ["c"], "attacks": attacks})).index.cells
    assert [(cell.surrogate, cell.attack) for cell in cells] == [("a", "MI"), ("b", "MI"), ("b", "TGR")]
