"""MAE, DINO, DINOv2 and distillation lower for a TPU, with its attention kernel at each of their shapes."""

import pytest

from tests import learners
from tests.learners import with_kernel
from tests.objectives.test_distill import save_teacher
from tests.speed import lowering

SIZE = {"image_size": 96, "model.depth": 2, "execution.dtype": "bfloat16", "mesh.fsdp": 2}
DECODER = {"objective.decoder_width": 16, "objective.decoder_heads": 2, "objective.decoder_depth": 1}


@pytest.mark.parametrize(
    ("name", "keys", "tokens"),
    [
        ("mae", DECODER, {1 + 24**2 // 4, 1 + 24**2}),
        ("dino", {"objective.local_views": 2, "objective.local_size": 48}, {1 + 12**2, 1 + 24**2}),
        ("dinov2", {"objective.local_views": 2, "objective.local_size": 48}, {1 + 12**2, 1 + 24**2}),
        ("distill", {}, {1 + 14**2, 1 + 24**2}),
    ],
)
def test_each_pass_gets_the_kernel(name, keys, tokens, tmp_path, monkeypatch):
    with_kernel("pallas", monkeypatch)
    if name == "distill":
        save_teacher(tmp_path, 56, num_hidden_layers=2, hidden_size=24)
        keys = {"objective.teacher": str(tmp_path)}
    lowered = lowering.lower_for(
        "tpu", learners.learner({"objective.name": name, **SIZE, **keys}, 8), monkeypatch
    )
    calls = lowering.custom_calls(lowered, "tpu_custom_call")
    assert {lowering.shape(call.operands[0])[1] for call in calls} == tokens
