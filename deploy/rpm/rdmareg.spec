# build_rpm.py fills the build root, so there is nothing to prepare, build or strip.
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost localhost
# The libraries in /usr/lib/rdmareg are the programs' own, and no other package may count on them.
%global __provides_exclude_from ^/usr/lib/rdmareg/
# Nor does a host need pkg-config because we have a .pc file.
%global __requires_exclude ^lib(civetweb|fmt|prometheus-cpp|tomlplusplus|z[.]so)|pkg-config

%global units rdmaregd.service rdmaregd.socket rdmaregd-admin.socket

Name: rdmareg
Version: @VERSION@
Release: 1
Summary: RDMA memory registration for unprivileged workloads
License: Apache-2.0
Packager: @MAINTAINER@
# rpmbuild adds the libraries by soname, which NVIDIA's OFED packages satisfy as well.
Requires(post): systemd
Requires(preun): systemd
Recommends: rdma-core
@BUNDLED@

%description
One daemon owns the host's RDMA NICs. Processes hand it GPU or host memory and
get back keys and addresses, within their tenant's quota.

This package has the daemon, its command-line tool, the client library and its
C and C++ headers, and the network plugin for NCCL and RCCL.

%post
# The argument is the number of versions that are installed once this step is done.
systemd-sysusers rdmareg.conf
ldconfig
# A first installation enables the service; later ones keep the operator's choice.
[ "$1" -gt 1 ] || systemctl --quiet --no-reload enable rdmaregd.service
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
if systemctl --quiet is-active rdmaregd.service; then
  echo "rdmaregd goes on running its old version, because a restart ends every registration."
  echo "When the workloads can bear that, run: systemctl restart rdmaregd"
elif [ "$1" -eq 1 ] && ! systemctl start rdmaregd.service; then
  echo "rdmaregd did not start. 'rdmaregctl doctor' says what this host lacks."
fi

%preun
# Not on an upgrade: stopping the daemon ends every registration.
[ "$1" -eq 0 ] || exit 0
systemctl --quiet --no-reload disable rdmaregd.service
[ ! -d /run/systemd/system ] || systemctl stop %{units} || true

%postun
# The user stays: its uid must not pass to another account.
[ "$1" -eq 0 ] || exit 0
ldconfig
rm -rf /run/rdmareg
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true

%files
%config(noreplace) /etc/default/rdmareg
%dir /etc/rdmareg
%dir /etc/rdmareg/conf.d
%config(noreplace) /etc/rdmareg/rdmareg.toml
/usr/bin/*
/usr/include/*
/usr/lib/rdmareg
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/lib64/*.so*
/usr/lib64/cmake/rdmareg
/usr/lib64/pkgconfig/*
/usr/share/bash-completion/completions/*
%dir /usr/share/doc/rdmareg
%doc /usr/share/doc/rdmareg/docs
%license /usr/share/doc/rdmareg/licenses
/usr/share/man/man*/*
/usr/share/rdmareg
