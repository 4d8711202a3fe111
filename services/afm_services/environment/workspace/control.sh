# The first process of a workspace. It runs one command at a time, and ends when its input does, which ends all the
# others. It counts processes with builtins only, so that it can while no process can be started.
#
# A request is two empty lines, "SECONDS KEPT_BYTES INPUT_BYTES TOKEN", the command up to a NUL, and the input.
# A tab that comes while the command runs kills it.
# A reply is "TOKEN EXIT_CODE OUTPUT_BYTES", and the output, or the first and last halves of KEPT_BYTES of it.
# Commands can write to this process's output through /proc, but they are not given the token.
# The exit codes are those of `Ending` in container.py.

[ "$$" = 1 ] || exit 1  # Commands here kill every process that they can see.
most_processes=$1 requests=0 left=0 files=/tmp/.afm
exec 2>/dev/null
trap : HUP INT TERM  # A careless pkill must not end it.
set -m  # Or commands would ignore SIGINT.
[ -d /tmp ] || mkdir /tmp
: >$files.start

# A read that times out can lose its byte, which is why a request starts with two.
hear_within() {
  local processes=(/proc/[0-9]*)
  ((${#processes[@]} <= most_processes)) || exit 101
  read -r -t "$1" -N 1 heard && return
  (($? > 128)) || exit 0
  return 1
}

# Short text needs no program, which is quicker, and holds even where a command has replaced `head`.
reply() {
  local LC_ALL=C text size
  if ! IFS= read -r -d '' -n $((kept < 65536 ? kept : 65536)) text <&5; then
    printf '%s %s %s\n%s' "$token" "$1" ${#text} "$text"
    ((left += ${#text}))
    return
  fi
  size=$(wc -c </dev/fd/4)
  echo "$token $1 $size"
  if ((size > kept)); then
    head -c $((kept / 2)) <&4 && tail -c $((kept / 2)) <&4
  else
    head -c "$size" <&4
  fi
  ((left += size))
}

while :; do
  until hear_within 0.25; do
    ((requests || SECONDS < 300)) || exit 0  # The service ended before it could connect.
  done
  seconds=
  until [ "$seconds" ]; do read -r seconds kept input_bytes token || exit 0; done
  IFS= read -r -d '' command || exit 0
  ((left < 65536)) || { rm -f $files-*; left=0; }  # Only now, so that the service has seen a disk that they fill.
  output=$files-output-$((++requests)) input=/dev/null
  printf %s "$command" >$files-command || exit 103
  if ((input_bytes)); then
    input=$files-input
    head -c "$input_bytes" >$input || exit 103
  fi
  exec 3>"$output" 4<"$output" 5<"$output" || exit 103

  "$BASH" $files-command <$input >&3 2>&3 3>&- 4<&- 5<&- &
  running=$! deadline=$((SECONDS + seconds)) rounds=0 pause=0.001
  while kill -0 $running; do
    ((SECONDS <= deadline)) || exit 102
    ((++rounds < 50)) || pause=0.02
    # A read that times out can leave SIGCHLD blocked in bash 5.2. Waiting for any child then reaps the others too.
    ((rounds % 20)) || (:)
    hear_within $pause && [ "$heard" = $'\t' ] && kill -KILL -- -$running
  done
  wait $running
  reply $?
  exec 3>&- 4<&- 5<&-
  ((left += input_bytes + 4096))
done
