from scipy import stats

from carom.report.findings import read_findings
from carom.report.setup import setup_tables
from carom.report.summary import summarise


def test_a_run_is_summed_up_in_its_own_figures(budgets):
    _, results = budgets.results()[-1]
    own, defended, *others = results.victims.values()
    summary = summarise(read_findings(results))
    text = " ".join(summary.sentences)
    clean_error = 100 - 50 * sum(victim.clean_accuracy for victim in others)
    assert "20 images" in text
    assert f"the 2 black-box victims misclassified {100 * results.transfer_mean:.1f}%" in text
    assert f"against {clean_error:.1f}% before the attack" in text
    assert f"White-box success was {100 * own.success:.1f}% on {own.name}." in text
    assert f"whole model, success was {100 * defended.success:.1f}% on {defended.name}." in text
    assert summary.own_models == [own.name, defended.name]


def test_a_study_ranks_attacks_at_one_budget_and_claims_only_a_clear_lead(budgets):
    findings = read_findings(budgets)
    black_boxes = budgets.to_frame(per_image=True).query("in_transfer_mean and swept_eps == '32/255'")
    by_image = black_boxes.pivot_table("success", "image", "series")
    best, second = by_image.mean().sort_values(ascending=False, kind="stable").index
    text = " ".join(summarise(findings).sentences)
    assert "From Own at L∞ 32/255" in text
    assert f"highest transfer mean: {100 * by_image[best].mean():.1f}%" in text
    assert ("clearly ahead" in text) == (stats.ttest_rel(by_image[best], by_image[second]).pvalue < 0.05)
    assert "Of 3 comparisons" in text


def test_a_lead_on_every_image_is_clear(budgets):
    findings = read_findings(budgets)
    for row in findings.rows:
        row.outcomes.fooled[:] = row.cell.series == "MI"
    text = " ".join(summarise(findings).sentences)
    assert "MI (eps=32/255) has the highest transfer mean: 100.0%" in text
    assert "clearly ahead of Noise (eps=32/255)" in text
    assert "clearly better in 3." in text


def test_the_settings_say_what_ran(budgets):
    findings = read_findings(budgets)
    results = findings.rows[0].results
    results.fallbacks = ["Folding disagreed."]
    results.surrogates[0].origins = ["timm/resnet18.a1_in1k"]
    findings.rows[0].score(findings.victims[-1]).random = True
    tables = setup_tables(findings)
    surrogate, *victims = tables["models"].records
    assert surrogate["origins"] == "timm/resnet18.a1_in1k"
    notes = ["White-box for Own.", "Grey-box for Own.", "", "Random, with fresh draws for each image."]
    assert [victim["notes"] for victim in victims] == notes
    assert "Folding disagreed." in tables["tuning"].records[0]["fallbacks"]
