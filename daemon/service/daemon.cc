#include "daemon/service/daemon.h"

#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <memory>

#include "absl/time/clock.h"
#include "base/version.h"
#include "daemon/service/admin/admin_server.h"
#include "daemon/service/admin/declarations.h"
#include "daemon/service/device_events.h"
#include "daemon/service/endpoints_service.h"
#include "daemon/service/entrances.h"
#include "daemon/service/grpc_support.h"
#include "daemon/service/host.h"
#include "daemon/service/names/restore.h"
#include "daemon/service/names/service.h"
#include "daemon/service/registry_service.h"
#include "daemon/service/rpc_server.h"
#include "daemon/service/runtime_dir.h"
#include "daemon/service/systemd.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "daemon/support/random.h"

namespace rdmareg {
namespace {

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

// Threads inherit the mask, so these signals reach the daemon only through the result.
absl::StatusOr<UniqueFd> TakeSignals() {
  std::signal(SIGPIPE, SIG_IGN);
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
    SetUpGrpc();
    ASSIGN_OR_RETURN(signals_, TakeSignals());
    ASSIGN_OR_RETURN(const Config config, options_.config.Load());  // Defaults follow the limits.
    SetLogLevel(config.log_level);
    ASSIGN_OR_RETURN(devices_, DeviceSet::Open(config.devices));
    ASSIGN_OR_RETURN(lock_, LockRuntimeDirectory(options_.runtime_dir));
    LogDevices(*devices_);

    const uint64_t epoch = SecureRandom() | 1;  // Never 0, which a peer may take for "unset".
    ASSIGN_OR_RETURN(loop_, EventLoop::Create());
    ASSIGN_OR_RETURN(liveness_, Liveness::Create(epoch));
    keeper_ = std::make_unique<ServiceKeeper>(*loop_);
    // NOLINTNEXTLINE(modernize-make-unique): it cannot make an aggregate in clang 14.
    host_.reset(new Host{epoch, absl::Now(), *loop_, *liveness_, *devices_,
                         Tenants(config.policy, *keeper_)});
    devices_->Start([this](const DeviceEvent& event) { HandleDeviceEvent(*host_, event); });

    Router router;
    AddRegistryService(*host_, router);
    AddEndpointsService(router);
    AddNamesService(router);
    ASSIGN_OR_RETURN(rpc_, RpcServer::Start(*host_, std::move(router)));

    entrances_ = std::make_unique<Entrances>(*host_, *rpc_, options_.runtime_dir);
    RETURN_IF_ERROR(entrances_->OpenCommon(inherited.listeners));
    RETURN_IF_ERROR(entrances_->FollowPolicy());
    declarations_ = std::make_unique<Declarations>(*host_, *entrances_, options_.runtime_dir);
    declarations_->Restore();

    configurator_ = std::make_unique<Configurator>(*host_, options_.config,
                                                   [this] { return entrances_->FollowPolicy(); });
    RETURN_IF_ERROR(configurator_->Start(config));
    ASSIGN_OR_RETURN(admin_, AdminServer::Start(*host_, *configurator_, *declarations_));
    RestoreNames(*host_, *keeper_, std::move(inherited.stored));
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
    entrances_.reset();
    devices_->Stop();
    host_->transfers.BeginShutdown();
    for (const auto& client : host_->clients.All()) {
      client->Disconnect(Error(Reason::kUnavailable, "the daemon has shut down; connect again"));
    }
    CloseNames(*host_);
    AwaitWorkers();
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
  std::unique_ptr<ServiceKeeper> keeper_;
  std::unique_ptr<Host> host_;
  std::unique_ptr<RpcServer> rpc_;
  std::unique_ptr<Entrances> entrances_;
  std::unique_ptr<Declarations> declarations_;
  std::unique_ptr<Configurator> configurator_;
  std::unique_ptr<AdminServer> admin_;
  std::unique_ptr<Listener> admin_listener_;
};

}  // namespace

absl::Status RunDaemon(const DaemonOptions& options) {
  Daemon daemon(options);
  RETURN_IF_ERROR(daemon.Start());
  daemon.Run();
  return absl::OkStatus();
}

}  // namespace rdmareg
