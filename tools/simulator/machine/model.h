// The simulated GPU's sizes, rates and latencies. docs/simulator.md gives their origins.
#pragma once

#include "basics.h"

// The environment variable SIM_ and `name` in capitals, if it is set.
double setting(const char* name, double otherwise);

// Latencies are in clocks, and rates named _tb in terabytes a second.
struct Model {
#define SETTING(name, value) double name = setting(#name, value)
  SETTING(architecture, 90);
  SETTING(multiprocessors, 132);
  // With 0, tensors are neither moved nor computed. That is faster, and only times mean anything.
  SETTING(values, 1);
  // Whether each kernel prints a line.
  SETTING(log, 0);
  SETTING(gigahertz, 1.755);
  SETTING(launch_clocks, 7000);
  SETTING(branch_clocks, 14);
  // How many of the register file's two read ports a running wgmma takes.
  SETTING(tensor_ports, 1);
  // The wgmmas that a warp may have waiting.
  SETTING(product_queue, 3);
  // From a wgmma's last clock on the tensor cores to its result.
  SETTING(product_tail, 70);
  SETTING(shared_latency, 26);
  SETTING(barrier_latency, 24);
  SETTING(l2_latency, 330);
  // What a miss adds to L2's latency.
  SETTING(dram_latency, 330);
  // What TMA adds.
  SETTING(copy_latency, 170);
  // For each clock and direction, between a multiprocessor and L2.
  SETTING(port_bytes, 60);
  // Less than the card's 50, whose two halves hold some lines twice.
  SETTING(l2_mib, 32);
  SETTING(l2_read_tb, 5.5);
  SETTING(l2_write_tb, 3.3);
  SETTING(dram_tb, 2.95);
#undef SETTING

  // Ends the process if a setting makes no sense.
  Model();

  bool is_hopper() const { return architecture == 90; }
  // Of an H100. The cache and the rates shrink with the number of multiprocessors.
  double share() const { return multiprocessors / 132; }
  int shared_limit() const { return (is_hopper() ? 227 : architecture == 80 ? 163 : 99) << 10; }
  double milliseconds(Time clocks) const { return clocks / gigahertz / 1e6; }
  Time clocks_to_move(double bytes, double terabytes_a_second) const {
    return bytes * gigahertz / (1000 * terabytes_a_second * share());
  }
};

inline const Model model;

// The size that the driver reports. A fill of more than this empties the cache.
constexpr u64 H100_L2_BYTES = 50 << 20;
constexpr Time L1_LATENCY = 33;
// The size of a multiprocessor's register file, in registers of a whole warp.
constexpr int WARP_REGISTERS = 2048;
constexpr u32 STACK_BYTES = 4096;
