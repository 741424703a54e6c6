// Applies the epilogue to sums, and rounds each result once. `gemm.epilogue` defines the formula, which arrives here
// as the expressions GEMM_LINEAR and GEMM_ACTIVATION. `epilogue.py` gives the macros and fills in the arguments.
//
// A gate makes an element from two sums, one in each half of the columns, and may have several outputs. Columns here
// are always counted within a half.
#pragma once
#include "functions.cuh"
#include "strided.cuh"

// The type that the formula is worked out in, and two neighbouring columns of it.
using Real = Either<is_same<GEMM_SUM, fp64>, double, float>;
struct Real2 {
  Real x, y;
};

INLINE Real2 operator+(Real2 a, Real2 b) { return {a.x + b.x, a.y + b.y}; }
INLINE Real2 operator*(Real2 a, Real2 b) { return {a.x * b.x, a.y * b.y}; }
INLINE Real2 multiply_add(Real2 a, Real2 b, Real2 addend) {
  return {multiply_add(a.x, b.x, addend.x), multiply_add(a.y, b.y, addend.y)};
}

// The same as `multiply_add`, for an addend that is to be worked out first.
template <class Value> INLINE Value add_product(Value addend, Value a, Value b) { return multiply_add(a, b, addend); }

constexpr int halves = GEMM_HALVES;    // sums for each element
constexpr int outputs = GEMM_OUTPUTS;  // matrices that are written, each m by n
constexpr bool pairs_columns = halves > 1 || outputs > 1;

struct FormulaArguments {
  Strided d, c, bias, scale_a, scale_b;
  int m, n;
  Real alpha, beta;
};

// An up half has the strides of its gate's half.
struct GateArguments {
  Strided further[2];  // the outputs after the first
  Strided z_in;
  void* c_up;
  void* bias_up;
  void* scale_b_up;
  void* z_in_up;
};

struct GatedFormulaArguments : FormulaArguments {
  GateArguments gate;
};
using EpilogueArguments = Either<pairs_columns, GatedFormulaArguments, FormulaArguments>;

INLINE const Strided& output_of(const FormulaArguments& arguments, int) { return arguments.d; }
INLINE const Strided& output_of(const GatedFormulaArguments& arguments, int output) {
  return output == 0 ? arguments.d : arguments.gate.further[output - 1];
}

// The two sums of one element.
template <class Sum> struct Halves {
  Sum gate, up;
};

// What the epilogue takes for one element: its sum, or for a gate both. `up` is read only for a gate.
template <class Sum> INLINE Either<halves == 2, Halves<Sum>, Sum> sums_of(const Sum& gate, const Sum& up) {
  if constexpr (halves == 2) {
    return {gate, up};
  } else {
    return gate;
  }
}

// The rows and columns at which D ends.
struct Extent {
  int m, n;
};

// How an operand's elements lie along a row of D. Knowing this spares most of the loads.
enum class AlongRow {
  constant,  // the same in every column
  paired,    // contiguous, and each even column starts an aligned pair
  strided,
};

// Reads one operand of the formula, a little to the right of and below one element of D. Beyond the edges of D
// it gives zeros, and touches no memory.
template <class Element, bool varies_by_row, AlongRow along_row> struct Term {
  static constexpr bool present = true;
  const Element* origin;
  i64 row_stride, column_stride;

  INLINE Term(const Strided& operand, const int (&batch)[2], int row, int column) {
    row_stride = varies_by_row ? operand.row_stride : 0;
    column_stride = along_row == AlongRow::strided ? operand.column_stride : along_row == AlongRow::paired;
    origin = operand.matrix<const Element>(batch) + row * row_stride + column * column_stride;
    // Or the compiler works out every element's offset once, before the first tile, and spills them all.
    if constexpr (along_row == AlongRow::strided) hide_from_compiler(column_stride);
  }

  INLINE Real2 load(int down, int right, int rows_left, int columns_left) const {
    const Element* first = origin + down * row_stride + right * column_stride;
    const bool row_inside = !varies_by_row || down < rows_left;
    if constexpr (along_row == AlongRow::constant) {
      const Real value = widen(row_inside ? *first : Element{});
      return {value, value};
    } else if constexpr (along_row == AlongRow::paired) {
      Pair<Element> pair{};
      if (row_inside && right < columns_left) pair = *reinterpret_cast<const Pair<Element>*>(first);
      return {widen(pair.first), widen(pair.second)};
    } else {
      return {widen(row_inside && right < columns_left ? first[0] : Element{}),
              widen(row_inside && right + 1 < columns_left ? first[column_stride] : Element{})};
    }
  }
};

// An operand that the product does not have, and so the formula does not name.
template <bool varies_by_row, AlongRow along_row> struct Term<Absent, varies_by_row, along_row> {
  static constexpr bool present = false;
  INLINE Term(const Strided&, const int (&)[2], int, int) {}
};

template <int output> INLINE Real activate(Real z, Real up = 0, Real upstream = 0) {
  const Real every[] = {GEMM_ACTIVATION};
  return every[output];
}

// What only a gate reads: the up halves of the formula's operands, or for its gradient the two halves of `z_in`.
template <class C, class Bias, class ScaleB, class ZIn> struct GateTerms {
  C c;
  Bias bias;
  ScaleB scale_b;
  ZIn z, up;

  INLINE GateTerms(const GatedFormulaArguments& arguments, const int (&batch)[2], int row, int column)
      : c(moved(arguments.c, arguments.gate.c_up), batch, row, column),
        bias(moved(arguments.bias, arguments.gate.bias_up), batch, row, column),
        scale_b(moved(arguments.scale_b, arguments.gate.scale_b_up), batch, row, column),
        z(arguments.gate.z_in, batch, row, column),
        up(moved(arguments.gate.z_in, arguments.gate.z_in_up), batch, row, column) {}

  INLINE static Strided moved(Strided operand, void* data) {
    operand.data = data;
    return operand;
  }
};

struct NoGateTerms {
  INLINE NoGateTerms(const FormulaArguments&, const int (&)[2], int, int) {}
};

// The formula, for pairs of columns near one element of D. Each pair's first column is even.
//
// It is a template because clang checks a discarded `if constexpr` branch unless that depends on a template's parameter.
template <class OutputType, class C, class Bias, class ScaleA, class ScaleB, class ZIn> class EpilogueOf {
 public:
  using Output = OutputType;

  static constexpr bool has_terms = C::present || Bias::present || ScaleA::present || ScaleB::present || ZIn::present;

  // Whether alpha is all that there is to apply. A caller may then do that itself, and skip it at alpha = 1.
  static constexpr bool is_plain = is_same<GEMM_SUM, fp32> && !has_terms;

  INLINE EpilogueOf(const EpilogueArguments& arguments, const int (&batch)[2], int row, int column)
      : EpilogueOf(arguments, batch, row, column, {arguments.m, arguments.n}) {}

  INLINE EpilogueOf(const EpilogueArguments& arguments, const int (&batch)[2], int row, int column, Extent extent)
      : arguments(arguments),
        origins{origin<0>(batch, row, column), origin<1>(batch, row, column), origin<2>(batch, row, column)},
        c(arguments.c, batch, row, column),
        bias(arguments.bias, batch, row, column),
        scale_a(arguments.scale_a, batch, row, column),
        scale_b(arguments.scale_b, batch, row, column),
        gate(arguments, batch, row, column),
        rows_left(extent.m - row),
        columns_left(extent.n - column) {
    forget_loads();  // loads are not shared between epilogues, which would hold their registers
  }

  // One output of two neighbouring elements. `first` and `second` are as from `sums_of`.
  template <bool with_alpha = true, int output = 0, class Sums>
  INLINE Packed<Output> apply(Sums first, Sums second, int down, int right) const {
    if constexpr (is_same<Output, int32> || is_same<Output, int64>) {
      return integers(half_of<output>(first), half_of<output>(second));
    } else if constexpr (ZIn::present) {
      const Real2 z = load(gate.z, down, right), up = load(gate.up, down, right);
      return gradient<with_alpha, output>(first, second, z, up, down, right);
    } else {
      const Real2 z = linear<with_alpha>(half_of<0>(first), half_of<0>(second), c, bias, scale_b, down, right);
      if constexpr (!is_same<decltype(gate), NoGateTerms>) {
        const Real2 up = linear<with_alpha>(first.up, second.up, gate.c, gate.bias, gate.scale_b, down, right);
        return narrow<Output>(activate<output>(z.x, up.x), activate<output>(z.y, up.y));
      } else {
        return narrow<Output>(activate<output>(z.x), activate<output>(z.y));
      }
    }
  }

  // The same for a gate's gradient, given the two elements of each half of `z_in`.
  template <bool with_alpha, int output, class Sum>
  INLINE Packed<Output> gradient(Sum first, Sum second, Real2 z, Real2 up, int down, int right) const {
    const Real2 upstream = linear<with_alpha>(first, second, c, bias, scale_b, down, right);
    return narrow<Output>(activate<output>(z.x, up.x, upstream.x), activate<output>(z.y, up.y, upstream.y));
  }

  // Applies the formula and writes each output straight from registers, whatever its strides. Nothing lands outside.
  template <int output = 0, class Sums> INLINE void write(Sums first, Sums second, int down, int right) const {
    const Packed<Output> packed = apply<true, output>(first, second, down, right);
    if constexpr (output + 1 < outputs) write<output + 1>(first, second, down, right);
    if (down >= rows_left || right >= columns_left) return;
    const Strided& to = output_of(arguments, output);
    const Pair<Element> pair = unpack(packed);
    Element* line = origins[output] + down * to.row_stride;
    if constexpr (GEMM_OUTPUT_PAIRED) {
      *reinterpret_cast<Pair<Element>*>(line + right) = pair;
    } else {
      line[right * to.column_stride] = pair.first;
      if (right + 1 < columns_left) line[(right + 1) * to.column_stride] = pair.second;
    }
  }

  // The same for one element, of a kernel whose sums do not come in pairs. No term may then be `paired`.
  template <int output = 0, class Sums> INLINE void write_one(Sums sums, int down, int right) const {
    const Element element = unpack(apply<true, output>(sums, sums, down, right)).first;
    if constexpr (output + 1 < outputs) write_one<output + 1>(sums, down, right);
    const Strided& to = output_of(arguments, output);
    if (down < rows_left && right < columns_left) {
      origins[output][down * to.row_stride + right * to.column_stride] = element;
    }
  }

 private:
  using Element = Bits<sizeof(Output)>;

  const EpilogueArguments& arguments;
  Element* origins[3];  // in each output
  C c;
  Bias bias;
  ScaleA scale_a;
  ScaleB scale_b;
  Either<pairs_columns, GateTerms<C, Bias, ScaleB, ZIn>, NoGateTerms> gate;
  int rows_left, columns_left;

  template <int output> INLINE Element* origin(const int (&batch)[2], int row, int column) const {
    if constexpr (output >= outputs) return nullptr;
    const Strided& to = output_of(arguments, output);
    return to.matrix<Element>(batch) + row * to.row_stride + column * to.column_stride;
  }

  template <int index, class Sum> INLINE static Sum half_of(Sum sum) { return sum; }
  template <int index, class Sum> INLINE static Sum half_of(Halves<Sum> sums) { return index ? sums.up : sums.gate; }

  template <class Sum> INLINE static Packed<Output> integers(Sum first, Sum second) {
    if constexpr (is_same<Output, int32>) {
      return {u32(first), u32(second)};
    } else {
      return {u32(first), u32(first >> 32), u32(second), u32(second >> 32)};
    }
  }

  // The formula up to the activation, on one half.
  template <bool with_alpha, class Sum>
  INLINE Real2 linear(Sum first, Sum second, const C& c, const Bias& bias, const ScaleB& scale_b, int down,
                      int right) const {
    const Real factor = with_alpha ? arguments.alpha : 1;
    [[maybe_unused]] const Real2 alpha = {factor, factor}, beta = {arguments.beta, arguments.beta};
    Real2 sum = {widen(first), widen(second)};
    // Beyond D, a sum is made of whatever shared memory held, and no branch may depend on that.
    if constexpr (GEMM_FUNCTIONS_BRANCH) {
      const int inside = down < rows_left ? columns_left - right : 0;
      sum = {inside > 0 ? sum.x : 0, inside > 1 ? sum.y : 0};
    }
    // It loads each operand where it uses it. Loading them all first would hold more registers.
    return GEMM_LINEAR;
  }

  template <class Operand> INLINE Real2 load(const Operand& term, int down, int right) const {
    return term.load(down, right, rows_left, columns_left);
  }

  // At beta = 0, C is given no rows and so is never read: it may hold NaN.
  INLINE Real2 load_c(const C& term, int down, int right) const {
    return term.load(down, right, arguments.beta == 0.0f ? 0 : rows_left, columns_left);
  }
};
using Epilogue = EpilogueOf<GEMM_OUTPUT, GEMM_C, GEMM_BIAS, GEMM_SCALE_A, GEMM_SCALE_B, GEMM_Z_IN>;
