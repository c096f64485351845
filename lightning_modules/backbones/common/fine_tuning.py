"""How ViLT and BEiT-3 are both fine-tuned: an answer head that a checkpoint may lack, and that learns faster."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from compvqa.lightning_modules.backbone import Pretrained
from compvqa.lightning_modules.backbones.common.answer_heads import published_rows, remapped
from compvqa.lightning_modules.backbones.common.published_weights import load_exactly
from compvqa.sources.errors import UserError
from compvqa.sources.progress import notice


def load_with_answer_head(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    pretrained: Pretrained,
    *,
    head: Sequence[str],
    answer_layer: str,
    published_answers: Sequence[str] | None,
    answers: Sequence[str],
    unused: Sequence[str],
) -> list[int]:
    """Load a pre-trained checkpoint, which has none of the head, or a fine-tuned one, which has all of it.

    Args:
        head: glob patterns of the tensors that fine-tuning adds.
        answer_layer: the name of the linear layer with one row per answer.
        published_answers: the answers of the checkpoint's rows, if known.
        unused: glob patterns of published tensors that the model has no place for.

    Returns:
        The places in `answers` of those that the checkpoint has no row for.
    """
    source = pretrained.weights
    per_answer = [f"{answer_layer}.weight", f"{answer_layer}.bias"]
    if published_answers is None and not any(fnmatchcase(name, pattern) for name in tensors for pattern in head):
        load_exactly(model, tensors, source, unused, fresh=head)
        notice(f"{source} has no answer head, so that starts from random weights.")
        return list(range(len(answers)))
    if not all(name in tensors for name in per_answer):
        raise UserError(
            f"{source} lacks the answer layer {answer_layer}. If it was never fine-tuned on answers, "
            "leave backbone.pretrained.answers unset."
        )
    if not pretrained.seen:
        notice(f"{source} was trained on questions. List their splits in backbone.pretrained.seen.")
    if published_answers is None:
        load_exactly(model, {k: v for k, v in tensors.items() if k not in per_answer}, source, unused, fresh=per_answer)
        notice("backbone.pretrained.answers is not set, so the answer layer starts from random weights.")
        return list(range(len(answers)))
    rows = published_rows(source, len(tensors[per_answer[0]]), published_answers, answers)
    weight, bias = (remapped(tensors[name], rows) for name in per_answer)
    # A trained head's logits are mostly negative, so a new answer whose logit is 0 would beat the right one.
    unknown = [index for index, row in enumerate(rows) if row is None]
    bias[unknown] = model.state_dict()[per_answer[1]][unknown].to(bias.dtype)
    load_exactly(model, {**tensors, per_answer[0]: weight, per_answer[1]: bias}, source, unused)
    return unknown


def fine_tuning_groups(
    model: nn.Module, head_prefix: str, head_lr_scale: float, decays: Callable[[str, Tensor], bool]
) -> list[dict[str, Any]]:
    """Optimiser groups for the body and the head, each with and without weight decay."""
    members: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            members.setdefault((name.startswith(head_prefix), decays(name, parameter)), []).append(parameter)
    return [
        {"params": parameters, "lr_scale": head_lr_scale if in_head else 1.0} | ({} if decay else {"weight_decay": 0.0})
        for (in_head, decay), parameters in members.items()
    ]
