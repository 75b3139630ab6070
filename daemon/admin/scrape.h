#ifndef RDMAREG_DAEMON_ADMIN_SCRAPE_H_
#define RDMAREG_DAEMON_ADMIN_SCRAPE_H_

#include <prometheus/metric_family.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace rdmareg {

// The samples of one scrape. Names are given without their prefix, "rdmareg_". Samples with the
// same name and labels add up.
class Scrape {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;

  void Gauge(const char* name, const char* help, const Labels& labels, uint64_t value);
  void Counter(const char* name, const char* help, const Labels& labels, uint64_t value);
  // A counter that is kept in nanoseconds.
  void Seconds(const char* name, const char* help, const Labels& labels, uint64_t nanoseconds);
  // `counts` are of each bucket alone, and one more than `bounds`. Times are in microseconds.
  void Durations(const char* name, const char* help, const Labels& labels,
                 std::span<const int64_t> bounds, std::span<const uint64_t> counts, uint64_t sum);

  std::vector<prometheus::MetricFamily> Families() &&;

 private:
  struct Family {
    const char* help;
    prometheus::MetricType type;
    std::map<Labels, prometheus::ClientMetric> samples;
  };

  prometheus::ClientMetric& Sample(const char* name, const char* help, prometheus::MetricType type,
                                   const Labels& labels);

  std::map<std::string, Family> families_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_SCRAPE_H_
