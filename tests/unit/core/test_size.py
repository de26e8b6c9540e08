"""The core stays small, and the features stay out of it. `lint-imports` sees to its imports."""

import re

from mage_pipeline.config.installation import PACKAGE

CORE = "".join(file.read_text() for file in (PACKAGE / "core").glob("*.py"))


def test_it_has_at_most_2500_lines():
    assert 0 < CORE.count("\n") <= 2500


def test_it_names_no_extension():
    assert re.findall(r"(?i)\b(?:learners|snapshot|bank|a-?mem|note_form|tool|demonstration)", CORE) == []
