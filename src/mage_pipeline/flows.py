"""The repository's flows/, under a name that a project's own flows/ does not hide."""

from mage_pipeline.config.installation import SHIPPED
from mage_pipeline.process import take_over

take_over()
__path__ = [str(SHIPPED / "flows")]
