// rdmaregctl explain: watches a tenant or a process for a moment, and says what slows it down.
//
// A finding's score is a rough guess at the part of the job's speed that it costs.
#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/printable.h"
#include "daemon/ctl/activity.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"

namespace rdmareg::ctl {
namespace {

using absl::StrFormat;

constexpr size_t kMostFindings = 5;
constexpr double kNotable = 0.1;  // Of the time, or of the bytes.

struct Options {
  std::string target;
  absl::Duration interval = absl::Seconds(2);
};

double Ratio(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : std::min(static_cast<double>(part) / static_cast<double>(whole), 1.0);
}

// A tenant, or those of its clients that are one process.
struct Job {
  template <typename Info, typename Counters>
  void Add(const Info& info, const Counters& rates) {
    operations += rates.operations();
    bytes += rates.transferred_bytes();
    staged_bytes += rates.staged_bytes();
    limited = std::max(limited, PartOfTime(rates.limited_microseconds()));
    yielded = std::max(yielded, PartOfTime(rates.yielded_microseconds()));
    queue_depth += info.queue_depth();
    far_bytes += info.far_bytes();
  }
  template <typename Info>
  bool Has(const Info& info) const {
    return info.tenant() == tenant->name() && (pid == 0 || info.pid() == pid);
  }

  const v1::TenantInfo* tenant = nullptr;
  const v1::Activity::TenantRates* tenant_rates = nullptr;
  uint32_t pid = 0;
  uint64_t operations = 0;  // These three are for a second.
  uint64_t bytes = 0;
  uint64_t staged_bytes = 0;
  double limited = 0;
  double yielded = 0;
  uint64_t queue_depth = 0;
  uint64_t far_bytes = 0;
};

// A tenant's name comes first, since it may be all digits.
absl::StatusOr<Job> FindJob(const v1::Activity& activity, const std::string& target) {
  Job job;
  const auto find_tenant = [&](const std::string& name) {
    for (int i = 0; i < activity.tenants_size(); ++i) {
      if (activity.tenants(i).name() != name) continue;
      job.tenant = &activity.tenants(i);
      job.tenant_rates = &activity.tenant_rates(i);
    }
    return job.tenant != nullptr;
  };
  if (find_tenant(target)) {
    job.Add(*job.tenant, job.tenant_rates->per_second());
  } else if (absl::SimpleAtoi(target, &job.pid) && job.pid != 0) {
    for (int i = 0; i < activity.clients_size(); ++i) {
      const v1::ClientInfo& client = activity.clients(i);
      if (client.pid() != job.pid || (job.tenant == nullptr && !find_tenant(client.tenant()))) {
        continue;
      }
      if (job.Has(client)) job.Add(client, activity.client_rates(i).per_second());
    }
  }
  if (job.tenant != nullptr) return job;
  return Error(Reason::kNotFound,
               "%s is no tenant or connected process that you can see; `rdmaregctl clients` lists "
               "them. Without root, a job that is its own tenant can be seen only from within it",
               target);
}

class Examination {
 public:
  Examination(const v1::Figures& before, const v1::Figures& now, const v1::Activity& activity,
              const Job& job)
      : before_(before), now_(now), activity_(activity), job_(job) {}

  std::vector<v1::Explanation::Finding> Findings() && {
    CheckDevices();
    CheckProgress();
    CheckShares();
    CheckMemory();
    CheckProgram();
    for (int i = 0; i < activity_.ports_size(); ++i) {
      if (Uses(activity_.ports(i))) CheckPort(activity_.ports(i), activity_.port_rates(i));
    }
    std::ranges::stable_sort(findings_, std::greater(), &v1::Explanation::Finding::score);
    findings_.resize(std::min(findings_.size(), kMostFindings));
    return std::move(findings_);
  }

 private:
  void Find(const char* id, double score, std::string text, const char* remedy) {
    v1::Explanation::Finding& finding = findings_.emplace_back();
    finding.set_id(id);
    finding.set_score(score);
    finding.set_text(std::move(text));
    finding.set_remedy(remedy);
  }

  bool IsOn(const std::string& device) const {
    return std::ranges::any_of(job_.tenant->devices(),
                               [&](const auto& use) { return use.device() == device; });
  }

  bool Uses(const v1::PortInfo& port) const {
    const auto is_ours = [&](const auto& use) { return use.tenant() == job_.tenant->name(); };
    return std::ranges::any_of(port.tenants(), is_ours) && IsOn(port.device());
  }

  // A tenant that waits for its first registration has nothing on any NIC yet.
  void CheckDevices() {
    for (const v1::Device& device : now_.devices()) {
      if (device.health() == "degraded" &&
          (job_.tenant->devices().empty() || IsOn(device.name()))) {
        Find("hung_driver", 1,
             StrFormat("A call to the driver of %s has not returned.", device.name()),
             "Look in the kernel's log. `rdmaregctl drain device` sends new work to the other "
             "NICs.");
      }
    }
  }

  void CheckProgress() {
    const auto& failed = now_.failed_endpoints();
    const auto is_ours = [&](const auto& info) { return job_.Has(info); };
    if (const auto first = std::ranges::find_if(failed, is_ours); first != failed.end()) {
      Find("failed_endpoint", 0.95,
           StrFormat("It has %s, such as endpoint %d on %s: %s.",
                     Count(std::ranges::count_if(failed, is_ours), "failed endpoint"), first->id(),
                     first->device(), first->failure()),
           "Have the program connect both sides again, or make new endpoints.");
    }
    const auto was_waiting = [&](const auto& info) { return is_ours(info) && info.queue_depth(); };
    if (job_.queue_depth > 0 && job_.operations + job_.bytes == 0 &&
        job_.limited + job_.yielded < kNotable &&
        std::ranges::any_of(before_.clients(), was_waiting)) {
      Find("stalled", 0.9,
           StrFormat("It has %s queued, and none has completed.",
                     Count(job_.queue_depth, "request")),
           "Check that the peer is alive and has posted receives, and that this program takes its "
           "completions. One very long message looks the same; try a longer --interval.");
    }
  }

  void CheckShares() {
    if (job_.limited >= kNotable && job_.tenant->bandwidth_limit() != UINT64_MAX) {
      Find("bandwidth_limit", job_.limited,
           StrFormat("It waited %.0f%% of the time for its tenant's limit of %s/s.",
                     100 * job_.limited, FormatSize(job_.tenant->bandwidth_limit())),
           "Raise `limits.bandwidth` for the tenant, and run `rdmaregctl reload`.");
    }
    if (job_.yielded < kNotable) return;
    std::set<std::string> others;
    for (int i = 0; i < activity_.ports_size(); ++i) {
      for (const v1::PortInfo::Use& use : activity_.port_rates(i).tenants()) {
        if (use.posted_bytes() > 0 && Uses(activity_.ports(i))) others.insert(use.tenant());
      }
    }
    others.erase(job_.tenant->name());
    Find("competition", job_.yielded,
         StrFormat("With a weight of %d, it waited %.0f%% of the time for the turns of %s.",
                   job_.tenant->weight(), 100 * job_.yielded,
                   others.empty() ? "other tenants" : absl::StrJoin(others, ", ")),
         "Raise its `weight`, limit the other tenants, or give them different `devices`.");
  }

  void CheckMemory() {
    if (const double staged = Ratio(job_.staged_bytes, job_.bytes); staged >= kNotable) {
      Find("staging", 0.5 * staged,
           StrFormat("%.0f%% of its bytes went through a staging copy.", 100 * staged),
           "Take host memory from `allocate`. For GPU memory, `rdmaregctl doctor` says why the NIC "
           "cannot reach it.");
    }
    if (job_.far_bytes > 0) {
      Find("far_memory", 0.3,
           StrFormat("%s of its memory is registered only with NICs of another NUMA node.",
                     FormatSize(job_.far_bytes)),
           "Use a nearer NIC, which `rdmaregctl topo` shows, or start the job on the NIC's node "
           "with "
           "numactl.");
    }
  }

  void CheckProgram() {
    const v1::TenantInfo::Counters& tenant = job_.tenant_rates->per_second();
    if (tenant.refusals() > 0) {
      Find(
          "refusals", 0.6,
          StrFormat("The daemon refuses %s a second from its tenant.",
                    Count(tenant.refusals(), "request")),
          "`rdmaregctl tenants --quotas` shows whether a quota is full, and the audit log has each "
          "cause.");
    }
    if (tenant.cache_misses() >= 10) {
      Find("registrations", std::max(0.2, 0.8 * Ratio(tenant.cache_misses(), 1000)),
           StrFormat("Its tenant registers %d new regions a second.", tenant.cache_misses()),
           "Register each buffer once and keep its lease, or reuse a pool of buffers.");
    }
    if (job_.operations >= 100 && job_.bytes / job_.operations < 4096) {
      Find("small_operations", 0.15,
           StrFormat("Its operations move only %s each.", FormatSize(job_.bytes / job_.operations)),
           "If it needs bandwidth, post larger operations, batches or lists of pages.");
    }
  }

  void CheckPort(const v1::PortInfo& port, const v1::Activity::PortRates& rates) {
    const std::string name = StrFormat("Port %d of %s", port.port(), port.device());
    const v1::PortInfo::Counters& rate = rates.per_second();
    const uint64_t packets = rate.sent_packets() + rate.received_packets();
    // Each loss costs a round trip or a timeout, so one in a hundred packets is crippling.
    const auto loss = [&](uint64_t count) { return 0.3 + 0.5 * Ratio(100 * count, packets); };
    if (!port.active()) {
      Find("port_down", 1, name + " is down.",
           "Check the cable and the switch, or use another NIC.");
    }
    if (rate.errors() > 0) {
      Find("link_errors", loss(rate.errors()),
           StrFormat("%s counts %s a second.", name, Count(rate.errors(), "error")),
           "Check the cable, the transceivers and the switch's port.");
    }
    if (rate.retransmissions() > 0) {
      Find(
          "retransmissions", loss(rate.retransmissions()),
          StrFormat("%s shows %s a second.", name, Count(rate.retransmissions(), "retransmission")),
          "Check that the peers are alive. On RoCE, check that the traffic class is one that the "
          "switches keep lossless.");
    }
    if (rate.not_ready() > 0) {
      Find(
          "receiver_not_ready", loss(rate.not_ready()),
          StrFormat("%s has %s a second that find no receive posted.", name,
                    Count(rate.not_ready(), "send")),
          "Have the receiver post receives earlier and more of them, or lower its `rnr_delay_us`.");
    }
    if (rate.congestion() + rate.transmit_wait() > 0) {
      Find("congestion", rate.congestion() > 0 ? 0.4 : 0.2,
           StrFormat("%s is slowed by the fabric, with %s and %s of waiting a second.", name,
                     Count(rate.congestion(), "congestion signal"),
                     Count(rate.transmit_wait(), "tick")),
           "Look for many senders to one receiver, or for a full link between switches.");
    }
    const double used = Ratio(std::max(rate.sent_bytes(), rate.received_bytes()),
                              uint64_t{port.speed_mbps()} * 1'000'000 / 8);
    if (used >= 0.8) {
      Find("port_full", 0.5,
           StrFormat(
               "%s runs at %.0f%% of its speed, and %.0f%% of its traffic is unattributed.", name,
               100 * used,
               100 * Ratio(rates.unattributed_bytes(), rate.sent_bytes() + rate.received_bytes())),
           "Spread the transfers over more NICs. `rdmaregctl top` shows who uses this one.");
    }
  }

  const v1::Figures& before_;
  const v1::Figures& now_;
  const v1::Activity& activity_;
  const Job& job_;
  std::vector<v1::Explanation::Finding> findings_;
};

std::string Render(const v1::Explanation& explanation) {
  std::string text = explanation.pid() == 0
                         ? StrFormat("Tenant %s", Printable(explanation.tenant()))
                         : StrFormat("Process %d of tenant %s", explanation.pid(),
                                     Printable(explanation.tenant()));
  absl::StrAppendFormat(
      &text,
      " moved %s/s in %s a second, receives included. The tenant's peers moved up to %s/s.\n",
      FormatSize(explanation.bytes_per_second()),
      Count(explanation.operations_per_second(), "operation"),
      FormatSize(explanation.peer_bytes_per_second()));
  int rank = 0;
  for (const v1::Explanation::Finding& finding : explanation.findings()) {
    absl::StrAppendFormat(&text, "\n%d. %s\n   %s\n", ++rank, Printable(finding.text()),
                          finding.remedy());
  }
  if (rank > 0) return text;
  return text +
         "\nNothing on this host holds it back. Look at the program, and run this on its peers' "
         "hosts.\nThe daemon does not see the operations of direct mode, or TCP.\n";
}

absl::StatusOr<v1::Explanation> Explain(const Context& context, const Options& options) {
  ASSIGN_OR_RETURN(const auto before, Call<v1::Figures>(context, "GetFigures", v1::Filter()));
  RETURN_IF_ERROR(FindJob(ActivityBetween(before, before), options.target).status());
  absl::SleepFor(options.interval);
  ASSIGN_OR_RETURN(const auto now, Call<v1::Figures>(context, "GetFigures", v1::Filter()));
  const v1::Activity activity = ActivityBetween(before, now);
  ASSIGN_OR_RETURN(const Job job, FindJob(activity, options.target));

  v1::Explanation explanation;
  explanation.set_tenant(job.tenant->name());
  explanation.set_pid(job.pid);
  explanation.set_interval_seconds(activity.interval_seconds());
  explanation.set_bytes_per_second(job.bytes);
  explanation.set_operations_per_second(job.operations);
  explanation.set_peer_bytes_per_second(job.tenant_rates->per_second().peer_bytes());
  for (v1::Explanation::Finding& finding : Examination(before, now, activity, job).Findings()) {
    *explanation.add_findings() = std::move(finding);
  }
  return explanation;
}

}  // namespace

void AddExplain(Command root) {
  const auto options = std::make_shared<Options>();
  root.Add("explain", "Say what slows a tenant or a process down",
           [options](const Context& context) {
             return Show(context, Explain(context, *options), Render);
           })
      .Option("JOB", options->target, "A tenant's name, or a process's PID")
      .Option("--interval", options->interval, "How long to watch it [2s]");
}

}  // namespace rdmareg::ctl
