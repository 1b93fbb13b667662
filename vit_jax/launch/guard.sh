#!/usr/bin/env bash
# Deletes this slice once its time is up, or once nothing runs here and no supervisor is looking after it.
# Every worker has a guard, since the one that crashes may be any. guard.py says what the terms are.
set -u
cd "$(dirname "$0")" || exit 1
export PATH="$PATH:/snap/bin" # Where Ubuntu has gcloud.
bundle=${PWD##*/}
terms=${PWD%/*}/vit-jax-terms # Outside the bundle, so that a later bundle's guard takes over from this one.

# renew TICK GRACE LEASE DEADLINE NAME LOOK... -- DELETE...: the supervisor calls this in every round.
renew() {
  echo "$bundle $(date +%s) $1 $2 $3 $4" >"$terms.$$" && mv "$terms.$$" "$terms"
  shift 4
  if flock --nonblock guard.lock true; then bash worker.sh detach Restart=no guard.sh watch "$@"; fi
  if [ -s guard.trouble ]; then echo "@guard $(tr '\n' ' ' <guard.trouble | head -c 500)"; fi
}

# copy FILE TARGET, to a bucket or a mounted disk. It needs no Python, since set-up may be what failed.
copy() {
  if [[ $2 == gs://* ]]; then
    timeout 600 gcloud storage cp "$1" "$2" --quiet
  else
    mkdir -p "$(dirname "$2")" && cp "$1" "$2"
  fi
}

# leave_notes NAME: how the run ended, for a supervisor that comes back. The report marks them complete.
leave_notes() {
  local stem
  stem=$(cat notes-folder)/$1/worker-$(cat index)
  bash worker.sh report >last-report
  copy log "$stem.log"
  if [ -s output ]; then copy output "$stem.out"; fi
  copy last-report "$stem.report"
}

# watch NAME LOOK... -- DELETE...
watch() {
  local name=$1 look=() owner heard tick grace lease deadline now task status trouble
  local signalled='' signalled_at=0 idle_since=''
  exec 8>guard.lock >>guard.log 2>&1
  flock --timeout 5 8 || return
  shift
  while [ "$1" != -- ]; do look+=("$1") && shift; done
  shift
  # Whoever may not even see the slice may not delete it, and the user should hear of that now.
  if trouble=$(timeout 120 gcloud "${look[@]}" 2>&1 >/dev/null); then trouble=''; fi
  printf %s "$trouble" >guard.trouble

  while sleep "${tick:-0}" && read -r owner heard tick grace lease deadline <"$terms"; do
    if [ "$owner" != "$bundle" ]; then return; fi
    now=$(date +%s)
    local late=$((deadline && now >= deadline)) alone=$((lease && now >= heard + lease))
    if ((!late)); then signalled=''; fi
    if ((!late && !alone)); then idle_since='' && continue; fi
    read -r _ _ task _ status _ < <(bash worker.sh report)
    if [ "$status" = running ]; then
      idle_since=''
      if ((late)) && [ "$signalled" != "$task" ]; then
        signalled=$task signalled_at=$now
        bash worker.sh signal TERM
      elif ((late && now >= signalled_at + grace)); then
        bash worker.sh signal KILL
      fi
    elif [ -z "$idle_since" ]; then
      idle_since=$now # The other workers now have `grace` seconds to end, and to leave their notes.
      leave_notes "$name" || leave_notes "$name"
    elif ((now >= idle_since + grace)); then
      idle_since=$now # A refusal is tried again, after as long.
      gcloud "$@"
    fi
  done
}

case "${1:-}" in
  renew | watch) "$@" ;;
  *) echo "Usage: guard.sh renew TERMS..." >&2 && exit 2 ;;
esac
