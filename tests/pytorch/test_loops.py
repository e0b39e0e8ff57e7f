"""The training loops that people really have."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.small_models import build
from tests.pytorch.ranks import on_two_ranks
from tests.pytorch.training import assert_trains_alike, distilgpt2, peak, planned_midway

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold)")


def test_the_trainer_trains_accumulates_evaluates_saves_resumes_and_generates(tmp_path):
    import transformers

    model, batch = build("GPT-2", width=64, batch=8, tokens=64, layers=4)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (32, 64))]
    plan, eager = planned_midway(model, batch, 0.3)
    resumed = copy.deepcopy(model)

    class Measured(transformers.Trainer):
        highest = 0

        def training_step(self, *args, **kwargs):
            step, losses = partial(super().training_step, *args, **kwargs), []
            self.highest = max(self.highest, peak_of(lambda: losses.append(step()), CPU))
            return losses[0]

    def trainer(model, folder):
        options = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path / folder, report_to=[], **options)
        return Measured(model, arguments, train_dataset=rows, eval_dataset=rows)

    loss = (ours := trainer(model, "ours")).train().training_loss
    assert (theirs := trainer(eager, "theirs")).train().training_loss == pytest.approx(loss)
    assert ours.highest <= plan.limit < 0.8 * theirs.highest
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"])
    trainer(resumed, "resumed").train(str(tmp_path / "ours" / "checkpoint-2"))
    ours.save_model(tmp_path / "saved")
    for other in (eager, resumed, type(model).from_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(other.state_dict(), model.state_dict())
    prompt = {"input_ids": batch["input_ids"][:1, :4], "max_new_tokens": 8}
    assert torch.equal(model.generate(**prompt), eager.generate(**prompt))


@pytest.mark.slow
@pytest.mark.long
def test_the_fine_tuning_notebook():
    distilgpt2()
    command = [sys.executable, "-m", "pytest", "-q", "notebooks/09_fine_tuning.ipynb"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.long
def test_pretrained_distilgpt2_unchanged():
    model = distilgpt2()
    ids = torch.randint(50_000, (2, 256))
    batch = {"input_ids": ids, "labels": ids}
    plan, eager = planned_midway(model, batch)
    assert 0.98 * plan.peak <= peak(model.train(), batch) <= plan.limit
    assert_trains_alike(model, eager.train(), batch)


@pytest.mark.slow
@pytest.mark.long
def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    first, second = on_two_ranks("tests.pytorch.ranks", tmp_path)
    assert [each["plan"] for each in first] == [each["plan"] for each in second]
    for each in first + second:
        assert each["peak"] <= each["limit"], each
        assert len(each["warnings"]) == bool(each["difference"]), each
        assert all(each["difference"] in message for message in each["warnings"]), each
    assert first[2]["predicted"] == pytest.approx(first[2]["peak"], rel=0.1)
