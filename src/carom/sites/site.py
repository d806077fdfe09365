"""A place inside a network."""

from dataclasses import dataclass

from torch import Tensor, nn

Point = str
"""`output`, `input`, `attention`, the `scores` before its softmax, or a point of an operation, such as `relu.in`."""


@dataclass(frozen=True)
class Site:
    """A layer's output, its input, or the attention weights that it computes, on one of its calls in a pass."""

    name: str
    """As users write it: `layer2`, `layer2:input`, `blocks.3.attn:attention`, or `layer1.0.relu#2` for a second call.

    In an ensemble it starts with the member's number, as in `2/layer2`.
    """
    path: str
    """The layer's name within the whole model, wrappers included."""
    point: Point
    call: int
    member: int
    kind: type[nn.Module]
    shape: tuple[int, ...]
    """Of one image's values."""
    batch_axis: int
    groups: int
    """How many entries of the batch axis belong to one image. Swin has one for each window."""
    depth: float
    """The share of the network's convolutions and linear layers that have run by this point."""
    trunk: bool
    """Whether all that the network computes passes through here, with no skip or branch around it."""

    def by_image(self, values: Tensor) -> Tensor:
        """The layer's values with one row for each image."""
        rows = values.movedim(self.batch_axis, 0)
        return rows if self.groups == 1 else rows.unflatten(0, (-1, self.groups))

    def by_layer(self, rows: Tensor) -> Tensor:
        """The inverse of `by_image`."""
        return (rows if self.groups == 1 else rows.flatten(0, 1)).movedim(0, self.batch_axis)
