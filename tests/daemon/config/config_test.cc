#include "daemon/tenant/config.h"

#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"
#include "daemon/tenant/accounts.h"

namespace rdmareg {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;

std::string Contents(const char* path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

// As --check-config does.
absl::StatusOr<Config> Check(const std::string& text) {
  ASSIGN_OR_RETURN(Config config, ParseConfig(text, "f"));
  ResolveAccounts(config.policy);
  RETURN_IF_ERROR(CheckResolved(config.policy));
  return config;
}

Config Parse(const std::string& text) {
  const absl::StatusOr<Config> config = Check(text);
  EXPECT_EQ(config.status(), absl::OkStatus());
  return config.value_or(Config());
}

Subnet Net(const char* text) { return Subnet::Parse(text).value_or(Subnet()); }

TEST(UnitsTest, ReadsSizesAsPeopleTypeThem) {
  const std::pair<const char*, uint64_t> cases[] = {
      {"16GiB", 16 * kGiB},
      {" 16 gib ", 16 * kGiB},
      {"16Gi", 16 * kGiB},
      {"16g", 16 * kGiB},
      {"16\u00a0GiB", 16 * kGiB},
      {"16GB", 16'000'000'000},
      {"1.5 TiB", 1536 * kGiB},
      {".5K", 512},
      {"0.1KiB", 102},
      {"0", 0},
      {"010", 10},
      {"1_000 bytes", 1000},
      {"15EiB", uint64_t{15} << 60},
      {"18446744073709551615", kUnlimited},
      {"9007199254740993B", 9007199254740993},
  };
  for (const auto& [text, bytes] : cases) EXPECT_EQ(ParseSize(text).value_or(1), bytes) << text;
}

TEST(UnitsTest, RefusesSizesThatItWouldHaveToGuess) {
  for (const char* text :
       {"", ".", "_", "GiB", "-1", "1,5GiB", "1,500", "1 500", "1.5", "1.2.3G", "1e9", "16 Gbit",
        "16XB", "1G 1M", "50%", "16EiB", "18446744073709551616"}) {
    EXPECT_FALSE(ParseSize(text).ok()) << text;
  }
}

TEST(UnitsTest, TellsRatesInBitsFromRatesInBytes) {
  for (const char* text : {"1GB/s", "1 GB", "1000 MBps", "8Gbit/s", "8 gbit", "8 Gb/s", "8Gbps",
                           "8 gbps", "8000 Mbits/s", "1000000000"}) {
    EXPECT_EQ(ParseRate(text).value_or(0), 1'000'000'000) << text;
  }
  for (const char* text : {"1GiB/s", "1Gi", "8 Gibit/s"}) {
    EXPECT_EQ(ParseRate(text).value_or(0), kGiB) << text;
  }
  for (const char* text : {"", "/s", "25G", "25G/s", "25Gb", "25gb/s", "1GB/h", "-1GB/s"}) {
    EXPECT_FALSE(ParseRate(text).ok()) << text;
  }
}

TEST(ConfigTest, ReadsSharesAndRefusesThoseThatWouldStopATenant) {
  const Config config = Parse(R"(
      daemon = { ring_threads = 2, reader_groups = ["root", 7] }
      defaults = { weight = 2, limits.bandwidth = "8Gbit/s" }
      tenants.a = { users = 1, limits.bandwidth = "unlimited" }
      tenants.b = { users = 2, weight = 5 })");
  EXPECT_EQ(config.ring_threads, 2);
  EXPECT_EQ(config.policy.reader_gids, (std::vector<gid_t>{7, 0}));
  EXPECT_EQ(config.policy.tenants.at(0).policy.weight, 2);
  EXPECT_EQ(config.policy.tenants.at(0).policy.bandwidth, kUnlimited);
  EXPECT_EQ(config.policy.tenants.at(1).policy.weight, 5);
  EXPECT_EQ(config.policy.tenants.at(1).policy.bandwidth, 1'000'000'000);
  for (const char* text :
       {"defaults.weight = 0", "defaults.weight = 1.5", "defaults.limits.bandwidth = 0",
        "host.limits.bandwidth = 1000", "daemon.ring_threads = 0"}) {
    EXPECT_FALSE(ParseConfig(text, "f").ok()) << text;
  }
}

TEST(UnitsTest, ReadsDurations) {
  const std::pair<const char*, int64_t> milliseconds[] = {
      {"10m", 600'000},
      {"10 Minutes", 600'000},
      {"600", 600'000},
      {"1h30m", 5'400'000},
      {"1 h 30 min", 5'400'000},
      {"1.5h", 5'400'000},
      {"250ms", 250},
      {"0.25", 250},
      {"0", 0},
      {"2 days", 172'800'000},
      {"1w", 604'800'000},
  };
  for (const auto& [text, expected] : milliseconds) {
    EXPECT_EQ(ParseDuration(text).value_or(absl::InfiniteDuration()), absl::Milliseconds(expected))
        << text;
  }
  for (const char* text : {"", "m", "-1s", "1h30", "1 2s", "1:30", "1,5h", "1 month", "99999w"}) {
    EXPECT_FALSE(ParseDuration(text).ok()) << text;
  }
}

TEST(UnitsTest, FormatsSizes) {
  EXPECT_EQ(FormatSize(1023), "1023 B");
  EXPECT_EQ(FormatSize(1536), "1.5 KiB");
  EXPECT_EQ(FormatSize(kGiB - 1), "1 GiB");
  EXPECT_EQ(FormatSize(kUnlimited), "16 EiB");
}

TEST(ListenAddressTest, NeverListensBeyondLoopbackUnasked) {
  const std::pair<const char*, const char*> cases[] = {{"9747", "127.0.0.1:9747"},
                                                       {"localhost:1", "127.0.0.1:1"},
                                                       {"0.0.0.0:1", "0.0.0.0:1"},
                                                       {":1", "0.0.0.0:1"}};
  for (const auto& [text, address] : cases) {
    EXPECT_EQ(ListenAddress::Parse(text).value_or(ListenAddress()).ToString(), address);
  }
  for (const char* text : {"", ":", "127.0.0.1", "[::1]:80", "host:80", "65536", "80,81", "80s"}) {
    EXPECT_FALSE(ListenAddress::Parse(text).ok()) << text;
  }
}

TEST(ConfigTest, TheSampleChangesNothingAsItIsInstalled) {
  const Config config = Parse(Contents("deploy/rdmareg.toml"));
  EXPECT_EQ(config.policy.defaults.limits.values, DefaultTenantLimits().values);
  EXPECT_EQ(config.policy.host.values, DefaultHostLimits().values);
  EXPECT_TRUE(config.policy.tenants.empty() && config.devices.empty() && !config.metrics);
}

TEST(ConfigTest, EveryExampleInTheSampleIsRead) {
  const std::string text =
      absl::StrReplaceAll(Contents("deploy/rdmareg.toml"), {{"\n# ", "\n# "}, {"\n#", "\n"}});
  for (const char* resource : kResourceNames) {
    EXPECT_TRUE(absl::StrContains(text, absl::StrCat("\n", resource, " = "))) << resource;
  }
  for (const std::string& saved :
       {text, "\xef\xbb\xbf" + absl::StrReplaceAll(text, {{"\n", "\r\n"}})}) {
    const Config config = Parse(saved);
    EXPECT_EQ(config.devices, (std::vector<std::string>{"mlx5_0", "mlx5_1"}));
    EXPECT_EQ(config.metrics.value_or(ListenAddress()).ToString(), "127.0.0.1:9747");
    EXPECT_EQ(config.policy.host[Resource::kHostBytes], 256 * kGiB);
    ASSERT_EQ(config.policy.tenants.size(), 3);

    const TenantRule& training = config.policy.tenants[0];
    EXPECT_EQ(training.name, "training");
    EXPECT_EQ(training.uids, (std::vector<uid_t>{1000, 1001}));
    EXPECT_EQ(training.gids.size(), 1);
    EXPECT_EQ(training.policy.limits[Resource::kBytes], 640 * kGiB);
    EXPECT_EQ(training.policy.limits[Resource::kHostBytes], 64 * kGiB);
    EXPECT_EQ(training.policy.peers, (std::vector{Net("10.1.0.0/16"), Net("fd00:1::/64")}));
    EXPECT_EQ(training.policy.traffic_class.allowed, (std::vector<uint32_t>{0, 106}));
    EXPECT_EQ(training.policy.pkey.preset, 0xffff);
    EXPECT_TRUE(config.policy.tenants[1].directory);
  }
}

TEST(ConfigTest, TheExampleInTheManualIsRead) {
  const std::vector<std::string> parts = absl::StrSplit(Contents("docs/configuration.md"), "```");
  const Config config = Parse(parts.at(1).substr(strlen("toml")));
  EXPECT_FALSE(config.policy.admit_unlisted);
  EXPECT_EQ(config.policy.tenants.size(), 2);
}

TEST(ConfigTest, ATenantInheritsWhatItLeavesOutWhereverTheDefaultsAre) {
  const Config config = Parse(R"(
    [tenants.red]
    users = "root"
    peers = "any"
    devices = "b"
    traffic_class.default = 8
    limits = { regions = "Unlimited", leases = "12" }
    [defaults]
    peers = ["10.0.0.0/8"]
    devices = ["a"]
    direct = true
    traffic_class.allowed = [4]
    max_name_ttl = 600
    limits.endpoints = 7
  )");
  ASSERT_EQ(config.policy.tenants.size(), 1);
  EXPECT_EQ(config.policy.tenants[0].uids, std::vector<uid_t>{0});
  const TenantPolicy& red = config.policy.tenants[0].policy;
  EXPECT_TRUE(red.peers.empty());
  EXPECT_EQ(red.devices, std::vector<std::string>{"b"});
  EXPECT_TRUE(red.allow_direct);
  EXPECT_EQ(red.traffic_class.preset, 8);
  EXPECT_EQ(red.traffic_class.allowed, std::vector<uint32_t>{4});
  EXPECT_EQ(red.max_name_ttl, absl::Minutes(10));
  EXPECT_EQ(red.limits[Resource::kRegions], kUnlimited);
  EXPECT_EQ(red.limits[Resource::kLeases], 12);
  EXPECT_EQ(red.limits[Resource::kEndpoints], 7);
  EXPECT_EQ(config.policy.defaults.peers.size(), 1);
}

TEST(ConfigTest, TakesWhatPeopleType) {
  const Config config = Parse(R"(
    daemon.devices = ["mlx5_0, mlx5_1", "soft:numa=0,mtu=1024"]
    [defaults]
    devices = "mlx5_0,mlx5_1*"
    peers = "10.0.0.0/8, fd00::/64"
    traffic_class = 106
    pkey = ["0x8001", 2]
    [tenants.jobs]
    cgroups = ["/sys/fs/cgroup/a/b_*/", "0::/c", "d//e"]
    devices = ["all"]
    traffic_class = "any"
  )");
  EXPECT_EQ(config.devices, (std::vector<std::string>{"mlx5_0", "mlx5_1", "soft:numa=0,mtu=1024"}));
  const TenantPolicy& defaults = config.policy.defaults;
  EXPECT_TRUE(defaults.AllowsDevice("mlx5_0") && defaults.AllowsDevice("mlx5_12"));
  EXPECT_FALSE(defaults.AllowsDevice("mlx5_2"));
  EXPECT_EQ(defaults.peers, (std::vector{Net("10.0.0.0/8"), Net("fd00::/64")}));
  EXPECT_EQ(defaults.traffic_class.allowed, std::vector<uint32_t>{106});
  EXPECT_EQ(defaults.pkey.allowed, (std::vector<uint32_t>{0x8001, 2}));
  const TenantRule& jobs = config.policy.tenants.at(0);
  EXPECT_EQ(jobs.cgroups, (std::vector<std::string>{"/a/b_*", "/c", "/d/e"}));
  EXPECT_TRUE(jobs.policy.devices.empty() && jobs.policy.traffic_class.allowed.empty());
}

TEST(ConfigTest, AnErrorGivesLineKeyAndExpectation) {
  const std::pair<const char*, const char*> cases[] = {
      {"[defaults]\n\nlimits.bytes = '1,5G'", "f:3: defaults.limits.bytes: expected a size"},
      {"[defaults]\r\nlimits.bytes = -1\r\n", "f:2: defaults.limits.bytes: expected a size"},
      {"host.limits.regions = 1.5",
       R"(host.limits.regions: expected a whole number or "unlimited", not 1.5)"},
      {"defaults.direct = 'yes'", "defaults.direct: expected true or false, not \"yes\""},
      {"defaults.peers = [\n'10.0.0.0/8',\n'10.0.0.0/33']",
       "f:3: defaults.peers: expected a subnet"},
      {"defaults.devices = []", R"(expected at least one entry, or "any")"},
      {"defaults.devices = ['']", "expected text"},
      {"defaults.service_level.default = 16", "from 0 to 15, not 16"},
      {"defaults.pkey = 65536", "defaults.pkey: expected a whole number from 0 to 65535"},
      {"tenants.a.cgroups = '/a/**'", "a * stays within one level"},
      {"tenants.a.cgroups = '/'", "expected a path such as"},
      {"tenants.a = {cgroups = '/a', directory = true}", "not both"},
      {"tenants.a = {users = 1, keep_names = true}", "needs `cgroups`"},
      {"defaults.max_name_ttl = '1 month'", "expected a duration"},
      {"daemon.log_level = 'loud'", R"(expected "debug", "info")"},
      {"daemon.metrics = true", R"(expected "off", a port)"},
      {"novelty = 1\nversion = 2", "f:2: version: expected 1"},

      {"[tenant.red]", "f:1: tenant: unknown key; did you mean `tenants`?"},
      {"[Defaults]", "did you mean `defaults`?"},
      {"defaults.bytes = 1", "did you mean `limits.bytes`?"},
      {"host.limits.max_regions = 1", "did you mean `regions`?"},
      {"defaults.traffic-class = 1", "did you mean `traffic_class`?"},
      {"host.colour = 1", "unknown key; expected one of admit_unlisted, limits"},

      {"[[tenants]]\nname = 'red'", "as in [tenants.NAME]"},
      {"[tenants.red]\ndirect = true", "f:1: tenants.red: nobody is in it"},
      {"[tenants.'..']\ndirectory = true", "expected a tenant's name"},
      {"[tenants.'a/b']\ndirectory = true", "expected a tenant's name"},
      {"[tenants.'uid:0']\ndirectory = true", "expected a tenant's name"},
      {"tenants.red.users = ['no such user']", "expected a user of this host or a number"},
      {"tenants.red.users = [\"root\\u0000x\"]", "tenants.red.users: expected"},
      {"tenants.red.groups = [4294967296]", "from 0 to 4294967294"},
      {"tenants.b.users = [0]\ntenants.a.users = ['root']",
       "f:2: tenants.a.users: id 0 is in tenant b too"},

      {"[host]\nlimits.bytes = 16GiB", "f:2: `limits.bytes = 16GiB`: "},
      {"[host]\nlimits.bytes = 16GiB", "go in quotes"},
      {"daemon.log_level = \u201cinfo\u201d", "use straight quotes"},
      {"[host]\n[host]", "f:2: `[host]`: "},
      {"\xff\xfev", "not UTF-16"},
  };
  for (const auto& [text, expected] : cases) {
    const absl::Status error = Check(text).status();
    EXPECT_TRUE(absl::StrContains(error.message(), expected)) << text << "\n" << error;
  }
}

}  // namespace
}  // namespace rdmareg
