"""Kernels that end or stall their process, and so only ever run in a worker."""

import os
import signal
import time

from model_backend import Steps


class Hangs(Steps):
    def run(self, operands):
        while self.spec.k == 0:
            time.sleep(1)
        super().run(operands)


class Crashes(Steps):
    def run(self, operands):
        if self.spec.k == 0:
            os.kill(os.getpid(), signal.SIGSEGV)
        super().run(operands)


class ExitsQuietly(Steps):
    def run(self, operands):
        print("all is well")
        if self.spec.k == 0:
            os._exit(0)
        super().run(operands)
