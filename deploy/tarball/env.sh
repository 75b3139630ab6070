# shellcheck shell=bash
# Source this in bash or zsh, to use the programs, the library and the Python package beside it.

_rdmareg=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE:-$0}")" >/dev/null && pwd)
if [ -x "$_rdmareg/bin/rdmaregd" ]; then
  export PATH="$_rdmareg/bin:$PATH"
  export PYTHONPATH="$_rdmareg/python${PYTHONPATH:+:$PYTHONPATH}"
  export PKG_CONFIG_PATH="$_rdmareg/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}"
  export LD_LIBRARY_PATH="$_rdmareg/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  # The spare libibverbs drives no real NIC, so it must not hide one that the host has.
  if rdmaregd --version 2>&1 | grep -q 'libibverbs\.so'; then
    echo "rdmareg: this host has no usable libibverbs, so only --device soft will work" >&2
    LD_LIBRARY_PATH="$_rdmareg/lib/spare:$LD_LIBRARY_PATH"
  fi
  unset _rdmareg
else
  echo "rdmareg: source env.sh from bash or zsh, in the folder where it was unpacked" >&2
  unset _rdmareg
  false
fi
