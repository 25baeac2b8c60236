// out[batch, row, column] = the sum over terms of a[batch, row, term] * b[batch, term, column], in float32.
//
// The batch, the row and the term each stand for any number of axes with any strides, so `a` may be the overlapping
// windows of an image. As in BLIS, a panel of `b` is packed for the cache, and a tile of `out` is summed in registers.

#include <cstdint>
#include <utility>

#ifdef __clang__
#pragma clang fp contract(fast)
#define FUSED
#else
#define FUSED __attribute__((optimize("fp-contract=fast")))
#endif

namespace {

#ifdef __AVX512F__
constexpr int LANES = 16, WIDE_TILE_ROWS = 8;
#else
constexpr int LANES = 8, WIDE_TILE_ROWS = 6;  // half as many registers
#endif
constexpr int NARROW_TILE_ROWS = 10;  // of one vector each; more would leave no register for the loop
constexpr int PANEL = 2 * LANES, BLOCK_ROWS = 600, BLOCK_TERMS = 160;

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Half __attribute__((vector_size(2 * LANES), aligned(4), may_alias));

int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

struct Offsets {
  int64_t a, b, out;
};

struct Axis {
  int64_t size;
  Offsets stride;
};

// Some axes, read from the plan as their number and then each Axis, the fastest first.
struct Axes {
  const Axis* axes;
  int64_t count, size = 1;

  explicit Axes(const int64_t*& plan) : axes(reinterpret_cast<const Axis*>(plan + 1)), count(*plan) {
    plan += 1 + 4 * count;
    for (int i = 0; i < count; i++) size *= axes[i].size;
  }

  Offsets at(int64_t index) const {
    Offsets sum{};
    for (const Axis* axis = axes; index; index /= axis++->size) {
      int64_t i = index % axis->size;
      sum = {sum.a + i * axis->stride.a, sum.b + i * axis->stride.b, sum.out + i * axis->stride.out};
    }
    return sum;
  }

  void list(Offsets* table, int64_t first, int64_t length) const {
    const Offsets step = axes->stride;
    while (length) {
      Offsets next = at(first);
      int64_t run = least(length, axes->size - first % axes->size);
      for (int64_t i = 0; i < run; i++, next = {next.a + step.a, next.b + step.b, next.out + step.out}) *table++ = next;
      first += run, length -= run;
    }
  }
};

template <int FROM, int... I>
Vector interleaved(Vector x, Vector y, std::integer_sequence<int, I...>) {
  return Vector{(I % 2 ? y : x)[FROM + I / 2]...};
}

// A square of LANES rows of `from`, as the columns of `to`.
void transpose(float* to, int width, const float* from, int64_t stride) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  Vector rows[2][LANES];
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) rows[0][i] = *reinterpret_cast<const Vector*>(from + i * stride);
  constexpr int ROUNDS = __builtin_ctz(LANES);
#pragma GCC unroll 4
  for (int round = 0; round < ROUNDS; round++) {
    const Vector* old = rows[round % 2];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      rows[1 - round % 2][2 * i] = interleaved<0>(old[i], old[i + LANES / 2], lanes);
      rows[1 - round % 2][2 * i + 1] = interleaved<LANES / 2>(old[i], old[i + LANES / 2], lanes);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) *reinterpret_cast<Vector*>(to + i * width) = rows[ROUNDS % 2][i];
}

// Up to a vector of columns of `b`, filled up with zeros, into a panel of that `width`.
void pack(float* panel, int width, const float* b, const Offsets* terms, int depth, int columns, int64_t stride) {
  for (int k = 0; k < depth; k++) {
    float* to = panel + k * width;
    const float* from = b + terms[k].b;
    if (columns == LANES && stride == 1) {
      __builtin_prefetch(from + PANEL, 0, 2);  // for the next panel
      *reinterpret_cast<Vector*>(to) = *reinterpret_cast<const Vector*>(from);
      continue;
    }
    int run = 1;
    while (columns == LANES && run < LANES && k + run < depth && terms[k + run].b == terms[k].b + run) run++;
    if (run == LANES) {
      transpose(to, width, from, stride);
      k += LANES - 1;
      continue;
    }
    *reinterpret_cast<Vector*>(to) = Vector{};
    int j = 0;
    if (stride == 1 && columns >= LANES / 2) {
      *reinterpret_cast<Half*>(to) = *reinterpret_cast<const Half*>(from);
      j = LANES / 2;
    }
    for (; j < columns; j++) to[j] = from[j * stride];
  }
}

// The first `columns` of the sums, to `out`.
FUSED void put_part(float* out, const float* sums, int columns, bool adds) {
  int j = 0;
  for (; j + LANES / 2 <= columns; j += LANES / 2) {
    Half &to = *reinterpret_cast<Half*>(out + j), part = *reinterpret_cast<const Half*>(sums + j);
    to = adds ? to + part : part;
  }
  for (; j < columns; j++) out[j] = adds ? out[j] + sums[j] : sums[j];
}

template <int TILE_ROWS, int VECTORS>
FUSED void multiply(float* out, const float* a, const float* panel, const Offsets* rows, int height,
                    const Offsets* terms, int depth, int columns, bool adds) {
  for (; height > 0; height -= TILE_ROWS, rows += TILE_ROWS) {
    const float* starts[TILE_ROWS];
    Vector sums[TILE_ROWS][VECTORS];
#pragma GCC unroll 16
    for (int i = 0; i < TILE_ROWS; i++) {
      starts[i] = a + rows[i].a;
      sums[i][0] = Vector{}, sums[i][VECTORS - 1] = Vector{};
    }
    const Vector* b = reinterpret_cast<const Vector*>(panel);
    for (const Offsets* term = terms; term < terms + depth; term++, b += VECTORS) {
#pragma GCC unroll 16
      for (int i = 0; i < TILE_ROWS; i++) {
#pragma GCC unroll 2
        for (int j = 0; j < VECTORS; j++) sums[i][j] += starts[i][term->a] * b[j];
      }
    }
    if (columns == VECTORS * LANES) {
#pragma GCC unroll 16
      for (int i = 0; i < TILE_ROWS; i++) {
        if (i == height) break;
        Vector* to = reinterpret_cast<Vector*>(out + rows[i].out);
#pragma GCC unroll 2
        for (int j = 0; j < VECTORS; j++) to[j] = adds ? to[j] + sums[i][j] : sums[i][j];
      }
      continue;
    }
    alignas(64) Vector spilled[TILE_ROWS][VECTORS];
#pragma GCC unroll 16
    for (int i = 0; i < TILE_ROWS; i++) spilled[i][0] = sums[i][0], spilled[i][VECTORS - 1] = sums[i][VECTORS - 1];
    for (int i = 0; i < least(height, TILE_ROWS); i++) {
      put_part(out + rows[i].out, reinterpret_cast<float*>(spilled[i]), columns, adds);
    }
  }
}

}  // namespace

// The plan has the Axes of the batch, the rows, the terms and the columns. The columns are one axis, dense in `out`.
extern "C" void fnunsup_contract(float* out, const float* a, const float* b, const int64_t* plan) {
  const Axes batch(plan), all_rows(plan), all_terms(plan), all_columns(plan);
  const int64_t stride = all_columns.axes->stride.b;
  const int64_t blocks = (all_terms.size + BLOCK_TERMS - 1) / BLOCK_TERMS;
  const int64_t block_terms = least(BLOCK_TERMS, ((all_terms.size - 1) / (blocks * LANES) + 1) * LANES);
  Offsets rows[BLOCK_ROWS + NARROW_TILE_ROWS], terms[BLOCK_TERMS];
  alignas(64) float one_panel[BLOCK_TERMS * PANEL];
  // Later blocks of rows use the panels of the first.
  struct alignas(64) Line { float values[LANES]; };
  const int64_t lines = batch.size * all_terms.size * ((all_columns.size + LANES - 1) / LANES);
  Line* kept = all_rows.size > BLOCK_ROWS ? new Line[lines] : nullptr;
  for (int64_t row = 0; row < all_rows.size; row += BLOCK_ROWS) {
    const int height = least(BLOCK_ROWS, all_rows.size - row);
    all_rows.list(rows, row, height);
    for (int i = 0; i < NARROW_TILE_ROWS; i++) rows[height + i] = rows[0];  // the last tile reads whole
    float* panel = kept ? reinterpret_cast<float*>(kept) : one_panel;
    for (int64_t term = 0; term < all_terms.size; term += block_terms) {
      const int depth = least(block_terms, all_terms.size - term);
      all_terms.list(terms, term, depth);
      for (int64_t item = 0; item < batch.size; item++) {
        const Offsets own = batch.at(item);
        for (int64_t column = 0; column < all_columns.size; column += PANEL) {
          const int columns = least(PANEL, all_columns.size - column), width = columns > LANES ? PANEL : LANES;
          for (int j = 0; j < width && !row; j += LANES) {
            pack(panel + j, width, b + own.b + (column + j) * stride, terms, depth, least(LANES, columns - j), stride);
          }
          const auto tiles = width == PANEL ? multiply<WIDE_TILE_ROWS, 2> : multiply<NARROW_TILE_ROWS, 1>;
          tiles(out + own.out + column, a + own.a, panel, rows, height, terms, depth, columns, term > 0);
          if (kept) panel += depth * width;
        }
      }
    }
  }
  delete[] kept;
}
