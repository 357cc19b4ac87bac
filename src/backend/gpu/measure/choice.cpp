#include "backend/gpu/measure/choice.h"

#include <algorithm>
#include <map>

namespace halfweight::gpu {

TuneReport::Choice choose(int built_in, std::span<const int> candidates, int cases,
                          const std::function<double(int, int)>& time) {
  struct Record {
    double time = 0;
    double total_loss = 0;
    double worst_loss = 0;
  };
  std::map<int, Record> records{{built_in, {}}};
  for (const int value : candidates) records.try_emplace(value);
  const auto least = [&](double Record::* field) {
    return std::ranges::min_element(records, {}, [=](const auto& entry) { return entry.second.*field; });
  };

  for (int i = 0; i < cases; ++i) {
    for (auto& [value, record] : records) record.time = time(value, i);
    const double best = least(&Record::time)->second.time;
    for (auto& [value, record] : records) {
      const double loss = (record.time / best) - 1;
      record.total_loss += loss;
      record.worst_loss = std::max(record.worst_loss, loss);
    }
  }
  const auto& [value, winner] = *least(&Record::total_loss);
  const Record& usual = records[built_in];
  const bool better = usual.total_loss - winner.total_loss > kNoise && winner.worst_loss <= usual.worst_loss;
  const int tuned = better ? value : built_in;
  return {
      .built_in = built_in, .tuned = tuned, .built_in_loss = usual.worst_loss, .tuned_loss = records[tuned].worst_loss};
}

}  // namespace halfweight::gpu
