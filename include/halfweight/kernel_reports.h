// What the benchmarks of single kernels in halfweight/bench.h report.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "halfweight/options.h"

namespace halfweight {

struct LinearReport {
  struct PathTime {
    /// "gemv", "flat" or "expand".
    std::string path;
    double microseconds = 0;
  };
  struct Batch {
    int batch = 0;
    double microseconds = 0;
    double baseline_microseconds = 0;
    /// The packed bytes at the speed of a plain read.
    double floor_microseconds = 0;
    /// Relative L2 distance between our result and the baseline's.
    double error = 0;
    /// On the GPU, the path that the dispatcher took.
    std::string path;
    /// If asked for, every path that can take the batch.
    std::vector<PathTime> paths;
  };
  /// "synthetic", or the matrix's job in its block: "qkv", "attention output", "gate and up", "up" or "down".
  std::string name;
  int rows = 0;
  int columns = 0;
  std::string device_name;
  /// The dense library that was timed beside ours.
  std::string baseline;
  std::string format;
  double bits_per_weight = 0;
  /// The weights that are stored apart, as a share of all positions.
  double residual_share = 0;
  /// The speed of a plain read of the device's memory.
  double bytes_per_second = 0;
  std::vector<Batch> batches;
};

struct AttentionCase {
  int heads = 32;
  int kv_heads = 8;
  int head_dim = 128;
  int batch = 1;
  /// The length of each request, with its new tokens.
  int context = 1024;
};

struct AttentionReport {
  struct Timing {
    AttentionCase size;
    double microseconds = 0;
    /// Decode attention without the unified softmax.
    std::optional<double> synchronized_microseconds;
    /// The keys and values at the speed of a plain read.
    double floor_microseconds = 0;
    /// The multiplications and additions of the two GEMMs, without the masked ones.
    double operations = 0;
  };
  std::string device_name;
  DType dtype = DType::kBFloat16;
  /// The speed of a plain read of the device's memory.
  double bytes_per_second = 0;
  std::vector<Timing> cases;
};

}  // namespace halfweight
