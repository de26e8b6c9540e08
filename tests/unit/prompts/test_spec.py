import json
from dataclasses import replace

import pytest
from support import make_setup

from mage_pipeline.prompts import PastEpisode, Situation
from mage_pipeline.prompts.spec import AgentSpec

SITUATION = Situation(
    1, (PastEpisode(0, "I won.", "They fold."),), "I have the Jack.", ("check", "bet"), recap="I lost."
)
UNUSUAL = {
    "trial": {"memory": "both", "max_memories": 2},
    "bank": {"size": 9, "shown": 1},
    "rollout": {
        "style": "reasoning",
        "thinking": False,
        "max_prompt_tokens": 300,
        "max_note_chars": 50,
        "note_form": True,
    },
}


@pytest.mark.parametrize("sections", [{}, UNUSUAL], ids=["usual", "unusual"])
def test_a_spec_comes_back_from_json_with_its_settings_and_prompts(sections):
    spec = make_setup(env={"name": "kuhn_poker"}, **sections).spec
    restored = AgentSpec.from_record(json.loads(json.dumps(spec.to_record())))
    assert replace(restored, templates=spec.templates) == spec
    for phase in ("play", "reflect"):
        assert restored.templates[phase].render(SITUATION) == spec.templates[phase].render(SITUATION)


def test_a_learners_own_prompt_replaces_only_that_of_its_phase():
    spec = make_setup().spec
    own = spec.with_hyperparameters({"prompts": {"play": "{{ title }} Go!"}})
    assert own.templates["play"].render(SITUATION) == "Rock, paper, scissors. Go!"
    assert own.templates["reflect"] is spec.templates["reflect"]
