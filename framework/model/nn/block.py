"""The base class of the blocks' modules."""

from typing import ClassVar

from framework.model.ops.kernels import RuntimeModule


class Block(RuntimeModule):
    """A block of a layer. It is a tensor-parallel region: each rank computes a part of its output.

    It returns its output, and a bias that the layer adds, or `None`.
    """

    starts_with_matmul: ClassVar[bool] = False
    """Whether only a matmul reads its input, so that the norm before it may write in that matmul's dtype."""

    def __init_subclass__(cls, starts_with_matmul: bool = False) -> None:
        """The flag is not inherited, since a subclass may read its input in other ways."""
        super().__init_subclass__()
        cls.starts_with_matmul = starts_with_matmul
