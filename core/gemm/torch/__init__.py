"""gemm under a PyTorch model. `gemm.matmul` itself has gradients, and follows autocast and compilers."""

from gemm.torch.layers import Linear, convert, linear, warm

__all__ = ["Linear", "convert", "linear", "warm"]
