// Loads from global memory into registers.
#pragma once
#include "types.cuh"

// Neighbouring elements, aligned so that they move in one access.
template <class Element, int count> struct alignas(count * sizeof(Element)) Run {
  Element elements[count];
};

namespace ptx {

// For data that no other thread reads. A whole vector takes no room in L1. Smaller loads share their sectors.
template <class Element, int count> INLINE Run<Element, count> load_once(const Element* from) {
  Run<Element, count> run;
  Element* to = run.elements;
  if constexpr (count == 1) {
    to[0] = *from;
  } else if constexpr (is_same<Element, double>) {
    static_assert(count == 2);
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.f64 {%0, %1}, [%2];"
                 : "=d"(to[0]), "=d"(to[1]) : "l"(from) : "memory");
  } else {
    static_assert(count == 4);
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "l"(from) : "memory");
  }
  return run;
}

}  // namespace ptx
