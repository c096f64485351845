import numpy as np
import pytest

from compvqa.configuration.trainer import TrainerSettings
from compvqa.datamodules.plan import AuxiliarySettings, StepPlan
from compvqa.sources.errors import UserError

ROWS = np.arange(5, 108)  # 25 batches of 4


def steps(plan, epochs=2):
    return [plan.step(position) for position in range(epochs * plan.epoch_length)]


def test_an_epoch_uses_each_row_at_most_once_in_a_new_order():
    first, second = np.concatenate([step.rows for step in steps(StepPlan(0, ROWS, 4))]).reshape(2, 100)
    assert len(set(first)) == len(set(second)) == 100
    assert set(first) <= set(ROWS)
    assert first.tolist() != second.tolist()


def test_a_step_depends_only_on_seed_and_position():
    expected = steps(StepPlan(3, ROWS, 4))[37]
    assert StepPlan(3, ROWS, 4).step(37).rows.tolist() == expected.rows.tolist()
    assert StepPlan(3, ROWS, 4).step(37).rng("x").random() == expected.rng("x").random() != expected.rng("y").random()
    assert StepPlan(4, ROWS, 4).step(37).rows.tolist() != expected.rows.tolist()


@pytest.mark.parametrize("update", ["separate", "joint"])
@pytest.mark.parametrize("p_sep", [0.2, 1.0])
def test_auxiliary_steps_leave_the_task_steps_as_they_were(update, p_sep):
    plan = StepPlan(0, ROWS, 4, AuxiliarySettings(p_sep=p_sep, update=update))
    planned = steps(plan)
    tasks = [(step.task_step, step.rows.tolist()) for step in planned if step.task]
    assert tasks == [(step.task_step, step.rows.tolist()) for step in steps(StepPlan(0, ROWS, 4))]
    assert sum(step.auxiliary for step in planned) == 2 * round(25 * p_sep)
    assert all(step.task == (update == "joint") for step in planned if step.auxiliary)
    for done in range(51):
        assert plan.position_after(done) == sum(step.task_step < done for step in planned)


def test_plans_that_would_do_nothing_are_refused():
    with pytest.raises(UserError, match="only 103 questions"):
        StepPlan(0, ROWS, 200)
    with pytest.raises(UserError, match="no auxiliary step"):
        StepPlan(0, ROWS, 50, AuxiliarySettings())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_epochs": 3}, [10, 20, 30]),
        ({"max_epochs": 3, "max_steps": 14}, [10, 14]),
        ({"max_steps": 4}, [4]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [20, 40, 50]),
        ({"max_epochs": 2, "val_check_interval": 0.5}, [5, 10, 15, 20]),
        ({"max_epochs": 2, "val_check_interval": 8}, [8, 16, 20]),
    ],
)
def test_when_a_run_validates(settings, expected):
    assert TrainerSettings(**settings).validations(epoch_steps=10) == expected
