"""What Temper and Rescue fall back on, for the rows that an attack made for photographs does not suit."""

import torch
from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.losses import Rival
from carom.engine.query import Reading


def _margin(reading: Reading) -> Tensor:
    return Rival(w=1).objective(reading, None)


def directly(context: Context) -> Context:
    """The context that asks for the true gradient of the margin, whatever the attack's loss and `Backward` parts."""
    return context.raising(_margin).with_true_gradient()


def logits_at(x: Tensor, context: Context) -> Tensor:
    """From a forward pass that runs to its end, even where the attack's loss reads only features."""
    return context.read(x, _margin, wrt=None).logits


def where_rows(rows: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """The images of `chosen` where `rows` is true, and otherwise those of `others`."""
    return torch.where(rows.view(-1, 1, 1, 1), chosen, others)
