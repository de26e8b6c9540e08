"""The digests of the package's files, which are kept from one process to the next."""

from mage_pipeline.config import sources
from mage_pipeline.config.installation import cache_file


def test_a_kept_digest_serves_only_the_same_text_and_a_damaged_one_does_no_harm(tmp_path, monkeypatch):
    def traced(text):
        sources._recall.cache_clear()
        file.write_text(text)
        return sources.trace([file], follows=lambda *_: False)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sources, "PACKAGE", tmp_path)
    file = tmp_path / "part.py"
    first = traced("import numpy")
    assert traced("import scipy").digest != first.digest
    cache_file("sources/part.py.json").write_text('{"cut')
    assert traced("import numpy") == first
    monkeypatch.delattr(sources, "_parse")
    assert traced("import numpy") == first
