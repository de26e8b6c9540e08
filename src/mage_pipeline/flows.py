"""The repository's flows/, under a name that a project's own flows/ does not hide."""

from mage_pipeline.process import take_over
from mage_pipeline.shipped import SHIPPED

take_over()
__path__ = [str(SHIPPED / "flows")]
