"""The snippets in the README and the docs."""

import pytest
from helpers import ROOT, assert_snippets_print_what_is_shown, run_python, snippets

pytestmark = pytest.mark.slow

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if snippets(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_snippets_print_what_is_shown(page, tmp_path):
    assert_snippets_print_what_is_shown(page, tmp_path)


def test_check_finds_in_the_guides_env_what_the_guide_says(tmp_path):
    (tmp_path / "race.py").write_text(snippets(ROOT / "docs/custom_env.md")[0][0])
    report = run_python("-m", "marlenv", "check", "race.py:Race", cwd=tmp_path).stdout
    assert "no faults" in report
    assert "NOTE" not in report
