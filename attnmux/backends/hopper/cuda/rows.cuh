// Copying rows without TMA, 16 at a time. Neighbouring lanes take neighbouring chunks of 16 bytes.
#pragma once
#include "wgmma.cuh"

// Calls `visit(address, row, chunk)` for this lane's chunks, where `locate(row)` gives a row's address.
template <int ROW_BYTES, typename Locate, typename Visit>
DEVICE void for_my_chunks(Locate locate, Visit visit) {
  constexpr int CHUNKS = ROW_BYTES / 16;
  constexpr int LANES_PER_ROW = CHUNKS < 8 ? CHUNKS : 8;
  constexpr int ROWS_AT_ONCE = 32 / LANES_PER_ROW;
  const int my_row = lane_index() / LANES_PER_ROW;
  const int my_chunk = lane_index() % LANES_PER_ROW;
  // All addresses come first, so that their latencies overlap.
  decltype(locate(0)) addresses[16 / ROWS_AT_ONCE];
#pragma unroll
  for (int row = 0; row < 16; row += ROWS_AT_ONCE) addresses[row / ROWS_AT_ONCE] = locate(row + my_row);
#pragma unroll
  for (int row = 0; row < 16; row += ROWS_AT_ONCE) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += LANES_PER_ROW) {
      visit(addresses[row / ROWS_AT_ONCE], row + my_row, chunk + my_chunk);
    }
  }
}

template <int ROW_BYTES, bool SWIZZLED>
DEVICE int chunk_offset(int row, int chunk) {
  return SWIZZLED ? swizzled_offset<ROW_BYTES>(row, chunk) : row * ROW_BYTES + chunk * 16;
}

// Copies the 16 rows whose addresses the lanes from `first_lane` on hold. A null address gives zeros.
template <int ROW_BYTES, bool SWIZZLED>
DEVICE void copy_rows_or_zeros(const char *target, const char *my_row, int first_lane) {
  for_my_chunks<ROW_BYTES>([&](int row) { return pointer_of_lane(my_row, first_lane + row); },
                           [&](const char *source, int row, int chunk) {
                             const u32 place = shared_address(target) + chunk_offset<ROW_BYTES, SWIZZLED>(row, chunk);
                             copy_chunk(place, source + chunk * 16, source != nullptr);
                           });
}

// Up to 128 rows, each a number of units from a base. That takes far fewer instructions than an address for each.
struct ScatteredRows {
  u32 units[4];  // Lane l holds those of rows l, l + 32 and so on.

  template <typename Find>
  DEVICE explicit ScatteredRows(Find units_of_row) {
#pragma unroll
    for (int i = 0; i < 4; i++) units[i] = units_of_row(32 * i + lane_index());
  }

  // Copies the first `count` rows, rounded up to 16.
  template <int ROW_BYTES, bool SWIZZLED>
  DEVICE void copy(const char *target, const char *base, u32 unit_bytes, int count) const {
#pragma unroll
    for (int first = 0; first < 128 && first < count; first += 16) {
      auto locate = [&](int row) {
        return base + u64(__shfl_sync(WHOLE_WARP, units[first / 32], first % 32 + row)) * unit_bytes;
      };
      for_my_chunks<ROW_BYTES>(locate, [&](const char *source, int row, int chunk) {
        const u32 place = shared_address(target) + first * ROW_BYTES + chunk_offset<ROW_BYTES, SWIZZLED>(row, chunk);
        copy_chunk(place, source + chunk * 16, true);
      });
    }
  }
};
