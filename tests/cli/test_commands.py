import shutil
import subprocess
import sys

import pytest
from PIL import Image

import carom
import tiny
from carom.runs.sources import normalised
from carom.store.folder import RunFolder
from runs.support import CNN, OTHER, odd, pixels


@pytest.fixture
def run(cli, photos, tmp_path):
    return lambda *options: cli("run", "--surrogate", CNN, "--data", photos, "--out", tmp_path / "out", *options)


@pytest.mark.parametrize("command", ["--help", "list"])
def test_quick_commands_do_not_import_torch(command):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "carom", command], capture_output=True, text=True)
    assert done.returncode == 0
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_table_shows_each_victim_as_typed(run, cli, tmp_path):
    strange = tmp_path / "[bold red]:smile:.py"
    shutil.copy(tiny.__file__, strange)
    outcome = run("--steps", 2, "--victim", CNN, "--victim", f"{strange}:other_cnn")
    assert f"{CNN} *" in outcome.out
    assert f"{strange}:other_cnn" in outcome.out
    assert "Transfer mean" in outcome.out
    assert "carom audit" in outcome.out
    assert "model-labelled" in outcome.out
    assert RunFolder(tmp_path / "out").results().attack.name == "fast"
    assert "jpeg(quality=" in cli("evaluate", tmp_path / "out", "--victim", f"jpeg+{OTHER}").out


def test_options_reach_the_run(run, tmp_path):
    outcome = run(
        *("--attack", "PGD", "--eps", "0.5", "--norm", "L2", "--alpha", "1/8", "--steps", 3, "--loss", "logit"),
        *("--surrogate", OTHER, "--weights", "2,1", "--mean", "0.4,0.5,0.6", "--std", "0.25"),
        *("--size", "16x24", "--limit", 5, "--seed", 3, "--target", "random", "--precision", "full"),
    )
    assert not outcome.failed, outcome.error
    results = RunFolder(tmp_path / "out").results()
    assert (results.eps, results.norm, results.attack.alpha, results.attack.steps) == (0.5, "l2", 0.125, 3)
    assert (results.n, results.seed, results.target, results.precision) == (5, 3, "random", "full")
    assert [(one.name, one.weight) for one in results.surrogates] == [(CNN, 2), (OTHER, 1)]
    assert "mean=(0.4, 0.5, 0.6) std=(0.25,)" in results.surrogates[1].behaviour
    assert "logit" in str(results.attack.settings).lower()
    assert pixels(tmp_path / "out/adversarial/00.png").shape == (16, 24, 3)


def test_evaluate_remembers_mean_and_std(run, cli, tmp_path):
    run("--attack", "FGSM", "--mean", "0.4,0.5,0.6", "--std", "0.25", "--victim", f"{CNN}(std=2)")
    cli("evaluate", tmp_path / "out", "--victim", CNN, "--victim", f"jpeg(quality=50)+{OTHER}")
    cli("evaluate", tmp_path / "out", "--victim", OTHER, "--mean", "0.1")
    victims = RunFolder(tmp_path / "out").results().victims
    assert (victims[CNN].clean_accuracy, victims[CNN].white_box) == (1, True)
    assert victims[f"jpeg(quality=50)+{OTHER}"].behaviour.endswith("mean=(0.4, 0.5, 0.6) std=(0.25,)")
    assert victims[OTHER].behaviour.endswith("mean=(0.1,) std=(0.25,)")
    theirs = ["--clean", tmp_path / "out/clean", "--out", tmp_path / "theirs"]
    cli("evaluate", tmp_path / "out/adversarial", "--victim", CNN, *theirs)
    assert RunFolder(tmp_path / "theirs").results().victims[CNN].clean_accuracy == 1


def test_labels_can_be_ignored(run, labelled, tmp_path):
    run("--attack", "Noise", "--labels", "model")
    assert RunFolder(tmp_path / "out").results().data.labels == "model"


def test_images_without_a_gradient_are_named_above_the_table(cli, photos, tmp_path):
    Image.new("RGB", (32, 32)).save(photos / "black.png")
    options = ["--attack", "FGSM", "--victim", OTHER, "--data", photos, "--out", tmp_path / "out"]
    printed = cli("run", "--surrogate", odd("blind_in_the_dark"), *options).out
    assert printed.index("No usable gradient for 1 of 13") < printed.index("Transfer mean")


def test_verbose_shows_the_log_before_or_after_the_command(run, cli, tmp_path):
    run("--attack", "FGSM", "--victim", OTHER)
    command = ["evaluate", tmp_path / "out", "--victim", OTHER]
    for arguments in (["-v", *command], [*command, "-v"], command):
        RunFolder(tmp_path / "out").victim_file(OTHER).unlink()
        assert ("is scored again" in cli(*arguments).error) == ("-v" in arguments)


def test_running_out_of_memory_on_mps_names_the_batch_size(run, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")

    monkeypatch.setattr(carom.Attack, "craft", fail)
    assert "smaller --batch-size" in run().error


def test_mean_and_std_go_only_to_the_users_own_models():
    specs = ["resnet18", "jpeg(quality=9)+resnet18(weights=a.pt)", "m.py:f(std=[1,1,1])", "Inc-v3(weights=a.npy)"]
    assert list(normalised([specs], mean=(0.5,), std=(0.25,))[0].values()) == [
        "resnet18",
        "jpeg(quality=9)+resnet18(weights=a.pt,mean=[0.5],std=[0.25])",
        "m.py:f(std=[1,1,1],mean=[0.5])",
        "Inc-v3(weights=a.npy)",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--attack", "NGO-MI"], "NGI"),
        (["--eps", "16"], "16/255"),
        (["--eps", "lots"], "--eps"),
        (["--eps", "0.5/255"], "grey level"),
        (["--victim", f"{CNN}n"], "Did you mean cnn"),
        (["--target", "10"], "0..9"),
        (["--target", "data"], "no target"),
        (["--weights", "1,2"], "2 weights for 1"),
        (["--size", "0"], "size"),
        (["--limit", "0"], "limit"),
        (["--device", "abacus"], "abacus"),
        (["--data", "nowhere"], "nowhere"),
        (["--import", "no_such_module"], "no_such_module"),
    ],
)
def test_mistakes_are_named_on_stderr_before_anything_is_written(run, tmp_path, options, message):
    outcome = run(*options)
    assert outcome.failed
    assert message in outcome.error
    assert not outcome.out
    assert not (tmp_path / "out").exists()


def test_evaluate_takes_another_tools_images(run, cli, photos, tmp_path):
    run("--attack", "FGSM")
    command = ["evaluate", tmp_path / "out/adversarial", "--victim", OTHER]
    assert "give --clean" in cli(*command).error
    outcome = cli(*command, "--clean", photos, "--out", tmp_path / "theirs", "--eps", "8/255")
    assert "12 of 12 images break the linf budget of 8/255" in outcome.out


def test_a_study_says_what_stands_in_and_what_is_left_out(cli, photos, tmp_path):
    (tmp_path / "s.toml").write_text(
        "attacks = ['FGSM']\nsurrogates = ['A']\nvictims = ['B', 'C']\n"
        f"models = {{A.stand_in = '{CNN}', B = {{}}, C = {{}}}}"
    )
    options = ["--data", photos, "--out", tmp_path / "out", "--stand-ins", "--model", f"B={OTHER}", "--dry-run"]
    printed = cli("study", tmp_path / "s.toml", *options).out
    assert f"{OTHER} is used in place of B" in printed
    assert "no stand-in: C" in printed
    assert "Gradients: 12" in printed


def test_import_runs_the_users_file_before_the_attack_is_read(run, tmp_path):
    (tmp_path / "parts.py").write_text("raise RuntimeError('the file was run')")
    assert "the file was run" in run("--import", tmp_path / "parts.py", "--attack", "Mine-MI").error
