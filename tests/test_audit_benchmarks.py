import pytest

from benchmarks import audit
from tests.helpers import ROOT, run_python
from tests.test_examples import RUN, needs_fashion


def test_the_page_shows_the_stored_results():
    page = (ROOT / "docs" / "audits.md").read_text("utf-8")
    assert "\n".join(audit.summary(audit.stored(audit.RESULTS))) in page


def test_simulated_observations_raise_few_alarms():
    plan = audit.planned((1,), 1, 1, "uniform")
    assert audit.simulated(plan, 10)["alarms"] <= 6


@pytest.mark.slow
@needs_fashion
def test_lira_finds_the_members_of_the_overfitted_model(tmp_path):
    options = "--members", 1000, "--shadows", 4, "--output", tmp_path
    plain, private = run_python(RUN, "benchmarks.membership", *options).split("private: accuracy")
    areas = [float(line.split()[1]) for line in plain.splitlines() if line.split()[:1] == ["LiRA"]]
    assert sum(areas) / 2 > 0.6
    assert "No attack is shown to exceed a group's limit." in private
    assert "NOT PRIVATE" in (tmp_path / "private.html").read_text("utf-8")
