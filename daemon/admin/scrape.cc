#include "daemon/admin/scrape.h"

#include <limits>
#include <utility>

namespace rdmareg {

using prometheus::MetricType;

void Scrape::Gauge(const char* name, const char* help, const Labels& labels, uint64_t value) {
  Sample(name, help, MetricType::Gauge, labels).gauge.value += static_cast<double>(value);
}

void Scrape::Counter(const char* name, const char* help, const Labels& labels, uint64_t value) {
  Sample(name, help, MetricType::Counter, labels).counter.value += static_cast<double>(value);
}

void Scrape::Seconds(const char* name, const char* help, const Labels& labels,
                     uint64_t nanoseconds) {
  Sample(name, help, MetricType::Counter, labels).counter.value +=
      static_cast<double>(nanoseconds) / 1e9;
}

void Scrape::Durations(const char* name, const char* help, const Labels& labels,
                       std::span<const int64_t> bounds, std::span<const uint64_t> counts,
                       uint64_t sum) {
  constexpr double kPerSecond = 1e6;
  auto& histogram = Sample(name, help, MetricType::Histogram, labels).histogram;
  histogram.bucket.resize(counts.size());
  uint64_t so_far = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    so_far += counts[i];
    histogram.bucket[i].cumulative_count += so_far;
    histogram.bucket[i].upper_bound = i < bounds.size()
                                          ? static_cast<double>(bounds[i]) / kPerSecond
                                          : std::numeric_limits<double>::infinity();
  }
  histogram.sample_count += so_far;
  histogram.sample_sum += static_cast<double>(sum) / kPerSecond;
}

std::vector<prometheus::MetricFamily> Scrape::Families() && {
  std::vector<prometheus::MetricFamily> all;
  for (auto& [name, family] : families_) {
    all.push_back({"rdmareg_" + name, family.help, family.type});
    for (auto& [labels, sample] : family.samples) {
      sample.label = labels;
      all.back().metric.push_back(std::move(sample));
    }
  }
  return all;
}

prometheus::ClientMetric& Scrape::Sample(const char* name, const char* help, MetricType type,
                                         const Labels& labels) {
  return families_.try_emplace(name, Family{help, type}).first->second.samples[labels];
}

}  // namespace rdmareg
