"""By how much a wrong class leads the label. A margin above zero is a mistake."""

import math

from torch import Tensor

from carom.attacks.context import Context
from carom.attacks.losses import logit_of, rival_logit
from carom.engine.query import Objective, Reading


def margin(reading: Reading) -> Tensor:
    """The lead of the best wrong class over the label, or of the target over all others."""
    logits = reading.logits
    if reading.targets is None:
        return rival_logit(logits, reading.labels) - logit_of(logits, reading.labels)
    return logit_of(logits, reading.targets) - rival_logit(logits, reading.targets)


def lead_of(rivals: Tensor) -> Objective:
    """z_t − z_y, with one rival t for each row."""

    def lead(reading: Reading) -> Tensor:
        return logit_of(reading.logits, reading.of(rivals)) - logit_of(reading.logits, reading.labels)

    return lead


def random_direction(classes: int, context: Context) -> Objective:
    """A sum of the logits with random weights for each row. They add up to 0, so a shift of all logits is lost."""
    weights = context.draws.uniform("weights", (classes,), -1, 1)
    weights -= weights.mean(1, keepdim=True)

    def weighted_sum(reading: Reading) -> Tensor:
        return (reading.logits * reading.of(weights)).sum(1)

    return weighted_sum


def leads(reading: Reading) -> Tensor:
    """Every class's lead over the label. The label's own is −∞."""
    labels = reading.labels[:, None]
    differences = reading.logits - reading.logits.gather(1, labels)
    return differences.nan_to_num(-math.inf).scatter(1, labels, -math.inf)


def likeliest_rivals(reading: Reading, count: int) -> Tensor:
    """(rows, count): the wrong classes with the highest logits, or all of them if there are fewer."""
    order = leads(reading).argsort(dim=1, descending=True, stable=True)
    wrong = order[order != reading.labels[:, None]].view(len(order), -1)
    return wrong[:, :count]


def value_of(objective: Objective, x: Tensor, context: Context) -> Tensor:
    """The objective at x, from a forward pass alone."""
    return context.read(x, objective, wrt=None).value


def confirmed(x: Tensor, margins: Tensor, context: Context) -> Tensor:
    """Which rows fool the user's module. It is asked only about those whose margin suggests so."""
    return context.among(~(margins < 0)).fools(x)
