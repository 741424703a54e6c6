// Compiles a `.mu` source, unchanged, for an NVIDIA GPU or the emulator. GEMM_SOURCE names it.
#define __MUSACC__
#define __MUSA_ARCH__ 220
#include "musa_builtins.h"

#include GEMM_SOURCE
