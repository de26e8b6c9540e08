"""The repository's flows/, under a name that a project's own flows/ does not hide."""

from mage_pipeline.shipped import SHIPPED

__path__ = [str(SHIPPED / "flows")]
