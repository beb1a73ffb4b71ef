// When bytes arrive through L2 and DRAM. It holds no data.
#pragma once

#include <array>
#include <vector>

#include "machine/model.h"

enum class Access { Read, Write, Add };

constexpr u64 SECTOR_BYTES = 32, LINE_BYTES = 128;

class Cache {
 public:
  // Every multiprocessor has reached this time. They are simulated one after another, so the queues
  // that they share drain from here.
  Time epoch = 0;
  // Totals since the process began.
  double dram_bytes = 0, l2_bytes = 0;

  Cache();
  // Returns when the last byte has arrived or is written.
  Time touch(u64 address, u64 bytes, Access access, Time now);
  void flush();

 private:
  struct Line {
    // `valid` and `dirty` have a bit for each sector.
    u64 valid : 4, dirty : 4, number : 56;
  };
  static constexpr int WAYS = 8;
  // The most recent comes first.
  using Set = std::array<Line, WAYS>;

  // Makes a line the most recent of its set. It evicts another if it was absent.
  Line& use(u64 number);

  std::vector<Set> sets;
  Time reads_free = 0, writes_free = 0, dram_free = 0;
};

inline Cache l2;
