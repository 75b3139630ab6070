#include <malloc.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/printable.h"
#include "base/version.h"
#include "daemon/admin/admin_server.h"
#include "daemon/admin/configurator.h"
#include "daemon/admin/declarations.h"
#include "daemon/admin/drains.h"
#include "daemon/admin/inspection.h"
#include "daemon/api/services.h"
#include "daemon/io/capabilities.h"
#include "daemon/io/listener.h"
#include "daemon/io/systemd.h"
#include "daemon/rpc/grpc_support.h"
#include "daemon/rpc/rpc_server.h"
#include "daemon/rpc/socket_directories.h"
#include "daemon/session/host.h"
#include "daemon/session/jobs.h"
#include "daemon/session/stored_names.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "daemon/support/random.h"
#include "daemon/tenant/accounts.h"
#include "proto/frames.h"

namespace rdmareg {
namespace {

struct DaemonOptions {
  ConfigSource config;
  std::string runtime_dir;
  bool wait_for_devices = false;
  std::string tenant_label;
};

constexpr absl::Duration kShutdownLimit = absl::Seconds(20);

// The hard limits are the operator's to set; the soft ones only protect old programs.
void RaiseLimits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
}

void SetUpProcess() {
  // With these ignored, a closed socket or a ring beyond `ulimit -f` is the error of one call.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // By default each worker would fill an arena of its own, up to eight for each core, and freeing
  // one large block would let every arena keep up to 64 MiB that malloc_trim does not reach.
  mallopt(M_ARENA_MAX, 8);
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  mallopt(M_TRIM_THRESHOLD, 2 << 20);
  // Debian builds Abseil with its deadlock detector on, which takes a global lock for every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

// gRPC hangs or aborts if it cannot start its threads, so we first try whether there is room for
// them and for ours. It starts one for each core, within these bounds, and a few more.
absl::Status CheckRoomForThreads() {
  const size_t needed = 22 + std::clamp<int64_t>(sysconf(_SC_NPROCESSORS_CONF), 2, 32);
  absl::Notification done;
  std::vector<std::thread> threads;
  absl::Status result;
  try {
    while (threads.size() < needed) threads.emplace_back([&done] { done.WaitForNotification(); });
  } catch (const std::system_error& error) {
    result = Error(Reason::kExhausted,
                   "the daemon needs %d threads and can start only %d (%s); raise `ulimit -u`, "
                   "TasksMax or the container's limit on pids",
                   needed, threads.size(), error.what());
  }
  done.Notify();
  for (std::thread& thread : threads) thread.join();
  return result;
}

// Threads inherit the mask, so these signals reach the daemon only through the result.
absl::StatusOr<UniqueFd> TakeSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  UniqueFd fd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd) return SystemError(Reason::kInternal, errno, "cannot take signals");
  return fd;
}

void LogDevices(const DeviceSet& devices) {
  for (const auto& device : devices.devices()) {
    Log(Severity::kInfo, "using %s (%s, %s, %s dma-buf)", device->name(), device->caps().provider,
        NameOf(device->health()), device->caps().dmabuf ? "with" : "without");
  }
  for (const SkippedDevice& device : devices.skipped()) {
    Log(Severity::kWarning, "skipping %s: %s", device.name, device.why);
  }
  if (const absl::Status usable = devices.CheckUsable(); !usable.ok()) {
    Log(Severity::kWarning, "waiting for a NIC to appear: %s", usable.message());
  }
}

// Owns the daemon's parts, in the order in which they start.
class Daemon {
 public:
  explicit Daemon(DaemonOptions options) : options_(std::move(options)) {}
  ~Daemon() {
    if (host_) Stop();
  }

  absl::Status Start() {
    Inherited inherited = Inherited::Take();
    RaiseLimits();
    ASSIGN_OR_RETURN(signals_, TakeSignals());
    ASSIGN_OR_RETURN(const Config config, options_.config.Load());  // Defaults follow the limits.
    SetLogLevel(config.log_level);
    RETURN_IF_ERROR(UseAndDropPrivileges(config));

    RETURN_IF_ERROR(CheckRoomForThreads());
    StartBackgroundLog();
    SetUpGrpc();
    Workers::StartReserves();
    // Nobody reads a service's last words, and its failure would cost the stored names.
    ASSIGN_OR_RETURN(devices_,
                     DeviceSet::Open(config.devices, options_.wait_for_devices || HasManager()));
    LogDevices(*devices_);

    const uint64_t epoch = SecureRandom() | 1;  // Never 0, which a peer may take for "unset".
    ASSIGN_OR_RETURN(loop_, EventLoop::Create());
    ASSIGN_OR_RETURN(liveness_, Liveness::Create(epoch));
    // NOLINTNEXTLINE(modernize-make-unique): it cannot make an aggregate in clang 14.
    host_.reset(new Host{epoch, absl::Now(), *loop_, *liveness_, *devices_,
                         Tenants(config.policy, *loop_, name_store_)});
    host_->topology.Override(config.default_devices);
    devices_->Start([this](const DeviceEvent& event) { HandleDeviceEvent(*host_, event); });

    Router router;
    AddRegistryService(*host_, router);
    AddEndpointsService(router);
    AddNamesService(router);
    AddInspection(router);
    ASSIGN_OR_RETURN(rpc_, RpcServer::Start(*host_, std::move(router)));

    jobs_ = std::make_unique<Jobs>(*host_);
    sockets_ = std::make_unique<SocketDirectories>(*host_, *jobs_, *rpc_, options_.runtime_dir);
    RETURN_IF_ERROR(sockets_->OpenCommon(inherited.listeners));
    RETURN_IF_ERROR(sockets_->FollowPolicy());
    declarations_ = std::make_unique<Declarations>(*host_, *sockets_, options_.runtime_dir);
    declarations_->Restore();
    drains_ = std::make_unique<Drains>(*host_, options_.runtime_dir);
    drains_->Restore();

    configurator_ = std::make_unique<Configurator>(*host_, options_.config,
                                                   [this] { return sockets_->FollowPolicy(); });
    RETURN_IF_ERROR(configurator_->Start(config));
    ASSIGN_OR_RETURN(admin_, AdminServer::Start(*host_, *configurator_, *declarations_, *drains_));
    stored_names_ =
        std::make_unique<StoredNames>(*host_, *jobs_, name_store_, std::move(inherited.stored));
    stored_names_->Restore();
    // Last, so that whoever can reach it can reach the other sockets too.
    ASSIGN_OR_RETURN(admin_listener_, Listener::Open(*loop_, options_.runtime_dir + "/admin.sock",
                                                     SOCK_STREAM, 0600, inherited.listeners));
    RETURN_IF_ERROR(admin_listener_->Serve([this](UniqueFd fd) { AdmitOperator(std::move(fd)); }));
    return loop_->Watch(signals_.get(), [this] { OnSignal(); });
  }

  void Run() {
    Log(Severity::kInfo, "rdmaregd %s is ready in %s", RDMAREG_RELEASE, options_.runtime_dir);
    NotifyManager("READY=1");
    FeedWatchdog(*loop_);
    loop_->Run();
    NotifyManager("STOPPING=1");
  }

 private:
  absl::Status UseAndDropPrivileges(const Config& config) {
    ASSIGN_OR_RETURN(lock_, LockRuntimeDirectory(options_.runtime_dir));
    if (!options_.tenant_label.empty()) {
      RETURN_IF_ERROR(
          MakeLabelledDirectory(options_.runtime_dir + "/tenants", 0700, options_.tenant_label));
    }
    const uint16_t port = config.metrics ? config.metrics->port : 0;
    const absl::Status dropped = DropCapabilities({.readable = config.files,
                                                   .writable = options_.runtime_dir,
                                                   .low_port = port > 0 && port < 1024});
    // A unit that grants a capability may also forbid the call that gives one up.
    if (!dropped.ok()) Log(Severity::kWarning, "%s", dropped.message());
    return absl::OkStatus();
  }

  // The socket's mode says the same, but whoever activates the socket chooses that.
  void AdmitOperator(UniqueFd socket) {
    const absl::StatusOr<Peer> peer = ReadPeer(socket.get());
    if (!peer.ok() || (peer->uid != 0 && peer->uid != geteuid())) {
      return CloseRefused(std::move(socket));
    }
    admin_->Serve(std::move(socket));
  }

  void OnSignal() {
    signalfd_siginfo signal{};
    if (read(signals_.get(), &signal, sizeof signal) != sizeof signal) return;
    if (signal.ssi_signo == SIGHUP) return configurator_->ReloadInBackground();
    loop_->Stop();
  }

  void Stop() {
    admin_listener_.reset();
    admin_.reset();
    sockets_.reset();
    devices_->Stop();
    host_->transfers.BeginShutdown();
    for (const auto& client : host_->clients.All()) {
      client->Disconnect(Error(Reason::kUnavailable, "the daemon has shut down; connect again"));
    }
    for (const auto& state : host_->tenants.All()) {
      state->tenant->workers().PostRelease([state] { state->names->Close(); });
    }
    AwaitWorkers();
    // Only now do calls in flight fail, so a failed release still means that the keys are dead.
    loop_->Clear();
    rpc_.reset();
    AwaitWorkers();  // For the clients that the last calls held.
  }

  // A worker that hangs still uses our parts, so they cannot be destroyed. The kernel frees all.
  static void AwaitWorkers() {
    if (Workers::AwaitAllIdle(absl::Now() + kShutdownLimit)) return;
    Log(Severity::kError, "exiting while a call into a driver or file system still hangs");
    StopBackgroundLog();
    std::_Exit(EXIT_FAILURE);
  }

  const DaemonOptions options_;
  UniqueFd signals_;
  UniqueFd lock_;
  std::unique_ptr<DeviceSet> devices_;
  std::unique_ptr<EventLoop> loop_;
  std::unique_ptr<Liveness> liveness_;
  NameStore name_store_;
  std::unique_ptr<Host> host_;
  std::unique_ptr<RpcServer> rpc_;
  std::unique_ptr<Jobs> jobs_;
  std::unique_ptr<SocketDirectories> sockets_;
  std::unique_ptr<Declarations> declarations_;
  std::unique_ptr<Drains> drains_;
  std::unique_ptr<StoredNames> stored_names_;
  std::unique_ptr<Configurator> configurator_;
  std::unique_ptr<AdminServer> admin_;
  std::unique_ptr<Listener> admin_listener_;
};

// Serves until SIGTERM or SIGINT.
absl::Status RunDaemon(const DaemonOptions& options) {
  Daemon daemon(options);
  RETURN_IF_ERROR(daemon.Start());
  daemon.Run();
  return absl::OkStatus();
}

void DeclareOptions(CLI::App& app, DaemonOptions& options) {
  ConfigSource& config = options.config;
  app.add_option("--config", config.file,
                 absl::StrFormat("The configuration file [%s, if it exists]", kDefaultConfigPath))
      ->type_name("FILE");
  app.add_option("--runtime-dir", options.runtime_dir, "Where the sockets go")
      ->type_name("DIR")
      ->capture_default_str();
  const auto set_devices = [&config](const std::vector<std::string>& values) {
    for (const std::string& value : values) {
      const std::vector<std::string> names = SplitDevices(value);
      if (names.empty()) throw CLI::ValidationError("--device", "expected the name of a NIC");
      config.devices.insert(config.devices.end(), names.begin(), names.end());
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--device", set_devices,
         "Use only this NIC, or `soft` for a simulated one; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  app.add_flag("--wait-for-devices", options.wait_for_devices,
               "Start even with no NIC, as under systemd, and wait for one");
  app.add_option("--tenant-label", options.tenant_label,
                 "The SELinux context for the socket directories of containers")
      ->type_name("CONTEXT");

  const auto set_level = [&config](const std::string& text) {
    config.log_level = ParseSeverity(text);
    if (!config.log_level)
      throw CLI::ValidationError("--log-level", "expected debug, info, warning or error");
  };
  app.add_option_function<std::string>("--log-level", set_level, "debug, info, warning or error")
      ->type_name("LEVEL");

  const auto set_metrics = [&config](const std::string& text) {
    config.metrics_off = absl::EqualsIgnoreCase(text, "off");
    if (config.metrics_off) return;
    const absl::StatusOr<ListenAddress> address = ListenAddress::Parse(text);
    if (!address.ok())
      throw CLI::ValidationError("--metrics", Printable(std::string(address.status().message())));
    config.metrics = *address;
  };
  app.add_option_function<std::string>(
         "--metrics", set_metrics,
         "Serve Prometheus metrics here, such as 127.0.0.1:9747, or `off`")
      ->type_name("ADDRESS");
}

int CheckConfig(const std::string& path) {
  absl::StatusOr<Config> config = LoadConfig(path);
  if (config.ok()) ResolveAccounts(config->policy);
  const absl::Status valid = config.ok() ? CheckResolved(config->policy) : config.status();
  if (!valid.ok()) {
    absl::FPrintF(stderr, "%s\n", Printable(std::string(valid.message())));
    return EXIT_FAILURE;
  }
  const size_t tenants = config->policy.tenants.size();
  absl::PrintF("%s is valid, and names %d tenant%s.\n", Printable(path), tenants,
               tenants == 1 ? "" : "s");
  return EXIT_SUCCESS;
}

int Serve(const DaemonOptions& options) {
  SetUpProcess();
  const absl::Status result = RunDaemon(options);
  if (!result.ok()) Log(Severity::kError, "%s", result.message());
  StopBackgroundLog();
  return result.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace rdmareg

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  rdmareg::DaemonOptions options{.runtime_dir = rdmareg::proto::kDefaultRuntimeDirectory};
  CLI::App app("Registers memory with this host's RDMA NICs for unprivileged processes.",
               "rdmaregd");
  app.set_version_flag("--version", "rdmaregd " RDMAREG_RELEASE);
  rdmareg::DeclareOptions(app, options);
  std::string checked;
  const CLI::Option* const check =
      app.add_option("--check-config", checked,
                     "Check this configuration file, or the usual one, and exit")
          ->type_name("[FILE]")
          ->expected(0, 1);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : 2;
  }

  if (check->count() == 0) return rdmareg::Serve(options);
  if (checked.empty()) checked = options.config.file;
  return rdmareg::CheckConfig(checked.empty() ? rdmareg::kDefaultConfigPath : checked);
}
