import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import BACKEND, TOKENIZER, make_policy

from mage_pipeline.config.sections import LoraConfig, ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.models import tiny
from mage_pipeline.models.loading import load_policy, model_folder
from mage_pipeline.models.passes import tree_states
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import pin_model
from mage_pipeline.models.tree import PrefixTree
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource


def logits(model):
    return model(torch.arange(10)[None]).logits


def test_a_saved_adapter_differs_from_the_base_and_opens_in_plain_peft(tmp_path):
    trained, other = make_policy(), make_policy(adapter=False)
    base = logits(other.model)
    trained.save(Checkpoint(tmp_path))
    other.load(Checkpoint(tmp_path))
    assert not torch.allclose(logits(trained.model), base, atol=1e-2)
    assert torch.equal(logits(other.model), logits(trained.model))
    plain = peft.PeftModel.from_pretrained(tiny.build_model("llama", BACKEND), tmp_path)
    assert torch.allclose(logits(plain), logits(trained.model), atol=1e-6)

    with other.as_base():
        assert torch.equal(logits(other.model), base)
    assert other.trainable().keys() == trained.trainable().keys()
    other.load(None)
    assert torch.equal(logits(other.model), base)


def test_misnamed_adapter_weights_are_refused(tmp_path):
    make_policy().save(Checkpoint(tmp_path))
    weights = load_file(Checkpoint(tmp_path).adapter_weights)
    save_file(
        {name.replace("layers", "blocks"): weight.clone() for name, weight in weights.items()},
        Checkpoint(tmp_path).adapter_weights,
    )
    with pytest.raises(InputError, match="do not fit"):
        make_policy(adapter=False).load(Checkpoint(tmp_path))


def test_a_misspelt_lora_module_is_refused():
    with pytest.raises(InputError, match="Did you mean 'v_proj'"):
        make_policy().new_adapter(LoraConfig(modules=["q_proj", "v_prj"]), seed=0)


def test_a_model_folder_is_pinned_by_its_content(tmp_path):
    model = tiny.build_model("qwen3", BACKEND)
    model.save_pretrained(tmp_path)
    BACKEND.save_pretrained(tmp_path)
    source = pin_model(ModelConfig(name=str(tmp_path)))
    assert torch.allclose(logits(load_policy(source, ModelConfig(device="cpu")).model), logits(model))

    tiny.build_model("llama", BACKEND).save_pretrained(tmp_path)
    assert pin_model(ModelConfig(name=str(tmp_path))) != source
    model_folder.cache_clear()
    with pytest.raises(InputError, match="have changed"):
        model_folder(source)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"use_rslora": True, "lora_dropout": 0.5}])
def test_an_adapter_made_by_plain_peft_scores_as_it_does_there(tmp_path, options):
    config = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False, **options)
    theirs = peft.get_peft_model(tiny.build_model("llama", BACKEND), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    policy, tree = make_policy(adapter=False), PrefixTree()
    policy.load(Checkpoint(tmp_path / "theirs"))
    policy.save(Checkpoint(tmp_path / "ours"))
    policy.load(None)
    policy.load(Checkpoint(tmp_path / "ours"))
    tree.add(range(10))
    assert torch.allclose(tree_states(policy, tree, range(10)) @ policy.head.T, logits(theirs)[0], atol=1e-4)


def test_an_adapter_that_needs_another_base_is_refused(tmp_path):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights="pissa")
    peft.get_peft_model(tiny.build_model("llama", BACKEND), config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="made with pissa"):
        make_policy(adapter=False).load(Checkpoint(tmp_path))


def test_a_tied_head_is_saved_once_even_from_separate_copies(tmp_path):
    model = tiny.build_model("llama", BACKEND)
    model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
    policy, checkpoint = Policy(model, TOKENIZER, ModelSource("tiny-llama", "built-in")), Checkpoint(tmp_path)
    policy.train_whole()
    gathered = {name: weight.clone() for name, weight in policy.weights().items()}  # As FSDP hands them over.
    policy.write(checkpoint, gathered, met=())
    assert "lm_head.weight" not in load_file(checkpoint.whole_model / "model.safetensors")
    policy.load(checkpoint)
    assert torch.equal(logits(policy.model), logits(model))


def test_in_bfloat16_an_adapter_keeps_float32_weights_but_gets_no_float32_copy_of_its_input():
    policy = Policy(tiny.build_model("llama", BACKEND).bfloat16(), TOKENIZER, ModelSource("tiny-llama", "built-in"))
    policy.new_adapter(LoraConfig(), seed=0)
    inputs = set()
    for name, layer in policy.model.named_modules():
        if name.endswith("lora_A.default"):
            layer.register_forward_pre_hook(lambda _, given: inputs.add(given[0].dtype))
    with policy.gradient_checkpointing(True):
        with policy.autocast():
            loss = policy.model(torch.arange(10)[None], use_cache=False).logits.sum()
        loss.backward()
    assert inputs == {torch.bfloat16}
    assert {weight.grad.dtype for weight in policy.trainable().values()} == {torch.float32}
