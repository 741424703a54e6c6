// A gate and its gradient in PyTorch's own operators, for the calls that no kernel fuses.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>

#include "layers.h"

namespace gemm {

using Gate = c10::string_view;  // "swiglu", "geglu" or "geglu_tanh"

inline bool is_swiglu(Gate gate) {
  TORCH_CHECK(gate == "swiglu" || gate == "geglu" || gate == "geglu_tanh", "a gated MLP has no gate named ", gate);
  return gate == "swiglu";
}

inline c10::string_view approximation(Gate gate) { return gate == "geglu_tanh" ? "tanh" : "none"; }

inline Tensor activated(Gate gate, const Tensor& z) {
  return is_swiglu(gate) ? at::silu(z) : at::gelu(z, approximation(gate));
}

// One half of the columns: the gate's at 0, and up's at 1.
inline Tensor half_of(const Tensor& both, int index) {
  const c10::SymInt n = both.sym_size(-1) / 2;
  return both.narrow_symint(-1, n * index, n);
}

// The shape of `rows` with another last axis.
inline c10::SymDimVector with_columns(const Tensor& rows, c10::SymInt columns) {
  c10::SymDimVector shape(rows.sym_sizes());
  shape.back() = std::move(columns);
  return shape;
}

// That of both halves of z, given that of the gate's result. `at::silu_backward` would have no gradient itself.
inline Tensor unfused_gradient(Gate gate, const Tensor& of_hidden, const Tensor& both) {
  const Tensor z = half_of(both, 0), of_activated = of_hidden.mul(half_of(both, 1));
  const auto silu_slope = [&](const Tensor& s) { return s.mul(z.sub(z.mul(s)).add(1)); };
  const Tensor of_z = is_swiglu(gate) ? of_activated.mul(silu_slope(z.sigmoid()))
                                      : at::gelu_backward(of_activated, z, approximation(gate));
  return at::cat({of_z, of_hidden.mul(activated(gate, z))}, -1);
}

}  // namespace gemm
