"""The time of `import gemm` in a new process, against that of NumPy and ml_dtypes."""

import statistics
import subprocess
import sys

STATEMENTS = ("import numpy, ml_dtypes", "import gemm", "from gemm import matmul")
ROUNDS = 21


def seconds(statement: str) -> float:
    script = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


if __name__ == "__main__":
    rounds = [[seconds(statement) for statement in STATEMENTS] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for statement, median in zip(STATEMENTS, medians, strict=True):
        print(f"{statement:26}{median * 1e3:6.1f} ms {median / medians[0]:5.2f}×")
