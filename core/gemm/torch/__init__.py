"""gemm under a PyTorch program. `gemm.matmul` itself has gradients, and follows autocast and compilers."""

from gemm.torch.conversion import convert, warm
from gemm.torch.layers import Linear, linear
from gemm.torch.model_loading import load_model
from gemm.torch.switch import disable, enable, report

__all__ = ["Linear", "convert", "disable", "enable", "linear", "load_model", "report", "warm"]
