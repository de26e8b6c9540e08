"""The repository's flows/, under a name that a project's own flows/ does not hide."""

from mage_pipeline.config.installation import SHIPPED
from mage_pipeline.process import take_over
from mage_pipeline.runtime.server import start_early

take_over()
start_early()
__path__ = [str(SHIPPED / "flows")]
