"""Models from elsewhere, whose configurations leave keys to their architecture."""

import json

import pytest
import transformers

from afm.core.errors import InvalidInput
from afm.core.yarn import yarn_overrides
from afm_trainers.training.pretrained import check_pretrained, link_pretrained_model
from tests.support.models import write_checkpoint


def test_a_registered_model_has_its_architectures_defaults(tmp_path):
    source, linked = tmp_path / "source", tmp_path / "linked"
    linked.mkdir()
    file = write_checkpoint(source) / "config.json"
    left_out = ("rope_parameters", "rope_theta", "max_position_embeddings")
    terse = json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key not in left_out})
    file.write_text(terse)
    link_pretrained_model(linked, str(source))
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048, "rope_theta": 10_000}
    assert yarn_overrides(linked, 8192)["rope_parameters"] == rope
    assert file.read_text() == terse


def test_a_recipes_context_may_be_what_yarn_reaches(tmp_path):
    transformers.LlamaConfig(max_position_embeddings=256).save_pretrained(tmp_path)
    check_pretrained(str(tmp_path), 1024)
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InvalidInput, match=r"contextLength: 2048 is too long.*1,024 positions"):
        check_pretrained(str(tmp_path), 2048)
