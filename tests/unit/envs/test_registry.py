import pytest
from support import make_setup

from mage_pipeline.envs import registry
from mage_pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_without_textarena_the_advice_fits_a_project_with_no_makefile(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"write gymnasium:FrozenLake-v1\. If it is TextArena's, .*pip install"):
        make_setup(env={"name": "FrozenLake-v1"})
