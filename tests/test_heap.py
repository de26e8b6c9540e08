from types import SimpleNamespace

from mage_pipeline.models import heap


def test_memory_is_released_only_once_the_process_has_grown(monkeypatch):
    released, process = [], SimpleNamespace(rss=0)
    monkeypatch.setattr(heap, "_needed", None)
    monkeypatch.setattr(heap, "_LIBC", SimpleNamespace(malloc_trim=lambda _: released.append(process.rss)))
    monkeypatch.setattr(heap.psutil.Process, "memory_info", lambda _: process)
    # Slow growth adds up. Updates that truly need more set a new mark after one release.
    for process.rss in (1000, 1040, 1080, 1120, 1010, 900, 1100, 2000, 2001, 2002, 2300):
        heap.release_excess_memory()
    assert released == [1120, 2000, 2300]
