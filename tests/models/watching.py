"""Listing the operators that a call runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    __module__ = TorchDispatchMode.__module__  # under any mode but PyTorch's own, a layer hands its call over

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names += [] if operator.is_view else [operator.overloadpacket.__name__]
        return operator(*arguments, **keywords or {})
