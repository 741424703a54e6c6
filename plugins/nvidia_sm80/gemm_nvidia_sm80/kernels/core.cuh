// A `Core` is a warp's way of multiplying, and holds its fragments and sums. Each of the three has these members:
//
//   slices               how many a step of K is multiplied in
//   copying_slices       how many of those, from the first, share the copies for a later step
//   load<slice>(stage)   reads the slice's fragments from shared memory
//   multiply<slice>()    adds their product to the sums
//   finish(arguments)    does whatever the sums still need after the last step
//
// It also says where its sums lie, as `output.cuh` asks.
#pragma once

#if GEMM_IN_LIMBS
#include "limb_core.cuh"
#elif GEMM_TENSOR_CORES
#include "tensor_core.cuh"
#else
#include "fma_core.cuh"
#endif
