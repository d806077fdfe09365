import html
import shutil

import pytest

import carom
import tiny
from carom.runs.folder import RunFolder
from carom.studies.folder import StudyFolder


def test_a_study_has_a_row_for_each_cell_and_victim(budgets):
    frame = budgets.to_frame()
    assert list(frame.columns[:5]) == ["attack", "surrogate", "victim", "seed", "success"]
    names = {victim.specs[0]: victim.name for victim in budgets.index().victims}
    expected = {
        (cell.attack, "Own", names[spec], cell.seed): score.fooled / 20
        for cell, results in budgets.results()
        for spec, score in results.victims.items()
    }
    assert len(frame) == 2 * 3 * 2 * 4
    assert frame.set_index(["attack", "surrogate", "victim", "seed"]).success.to_dict() == expected
    assert set(frame[frame.white_box].victim) == {"Own"}
    assert set(frame[frame.grey_box].victim) == {"jpeg+Own"}
    assert frame.groupby("swept_eps").eps.first().to_dict() == {f"{n}/255": n / 255 for n in (1, 4, 32)}
    assert frame.groupby("series").gradients.mean().to_dict() == {"Noise": 0, "MI": 2}

    means = frame[frame.in_transfer_mean].groupby(["attack", "seed"]).success.mean().to_dict()
    assert means == pytest.approx({(cell.attack, cell.seed): one.transfer_mean for cell, one in budgets.results()})


def test_the_rows_of_images_add_up_to_the_rates(budgets):
    keys = ["attack", "seed", "victim"]
    images = budgets.to_frame(per_image=True)
    assert len(images) == 48 * 20
    assert (images.success == (images.adversarial_prediction != images.label)).all()
    rates = budgets.to_frame().set_index(keys).success.to_dict()
    assert images.groupby(keys).success.mean().to_dict() == pytest.approx(rates)


def test_a_run_and_its_folder_give_the_same_rows(photos, tmp_path):
    victims = {"same": tiny.cnn(), "<i>other": tiny.other_cnn()}
    results = carom.run("FGSM", tiny.cnn(), victims, data=photos, out=tmp_path / "out", limit=3, seed=7)
    folder = RunFolder(tmp_path / "out")
    rows = results.to_frame()[["attack", "victim", "seed", "success"]].to_numpy().tolist()
    assert rows == [["FGSM", name, 7, results.victims[name].success] for name in victims]
    assert list(results.to_frame(per_image=True).image) == ["00", "01", "02"] * 2
    assert folder.to_frame(per_image=True).equals(results.to_frame(per_image=True))
    assert folder._repr_html_() == results._repr_html_()
    assert "<td>same*</td>" in results._repr_html_()
    assert "<td>&lt;i&gt;other</td>" in results._repr_html_()

    theirs = carom.evaluate_images(
        folder.path / "adversarial", victims, clean=folder.path / "clean", out=tmp_path / "b"
    )
    assert theirs.to_frame().gradients.dtype == float
    assert theirs.to_frame()[["gradients", "steps", "seconds_per_image"]].isna().all(axis=None)


def test_a_notebook_shows_a_study_as_a_table(budgets, tmp_path):
    shown = budgets._repr_html_()
    frame = budgets.to_frame().query("attack == 'MI (eps=1/255)'")
    means = 100 * frame.groupby("victim").success.mean()
    cells = ["MI (eps=1/255)", f"{means['Own']:.1f}*", f"{means['jpeg+Own']:.1f}†", f"{means['<b>Other']:.1f}"]
    assert "".join(f"<td>{cell}</td>" for cell in cells) in "".join(map(str.strip, shown.splitlines()))
    assert f"<th>{html.escape('<b>Other')}</th>" in shown

    unstarted = StudyFolder(tmp_path)
    shutil.copy(budgets.index_file, tmp_path)
    assert "0 of 12 runs" in unstarted._repr_html_()
    assert list(unstarted.to_frame().success) == []
