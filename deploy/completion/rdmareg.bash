# shellcheck shell=bash
# Completion for rdmaregctl and rdmaregd. It reads their --help, so it is never out of date.

_rdmareg_words() {
  "$@" --help 2>/dev/null | awk '
    /^[A-Z].*:$/ { commands = /^Subcommands/ }
    commands && /^  [a-z]/ { print $1 }
    /^  -/ { n = split($1, names, ","); for (i = 1; i <= n; i++) print names[i] }'
}

_rdmareg() {
  local program=$1 current=$2 previous=$3 words word kind path=()
  case $previous in
    --config) kind=-f ;;
    --runtime-dir) kind=-d ;;
    --device) words="soft $(ls /sys/class/infiniband 2>/dev/null)" ;;
    *)
      words=$(_rdmareg_words "$program")
      local global
      global=$(grep '^-' <<<"$words")
      # Only words known to be subcommands are passed on, and --help keeps them from running.
      for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        if [[ $word != -* ]] && grep -qxF -e "$word" <<<"$words"; then
          path+=("$word")
          words=$(_rdmareg_words "$program" "${path[@]}")
        fi
      done
      words+=$'\n'$global
      [[ $current == -* ]] || words=$(grep -v '^-' <<<"$words")
      ;;
  esac
  if [[ $kind ]]; then
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen "$kind" -- "$current")
  else
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current" | sort -u)
  fi
}

complete -F _rdmareg rdmaregctl rdmaregd
