# shellcheck shell=bash disable=SC2154,SC2317
# Process 1 of every sandbox: it cannot be killed or stopped from inside, and its end ends all the
# rest. shell.py sets `token`, `crowd` and `enter`. A request is a line with the token and the
# arguments of `run`, then the command, a NUL byte, and the command's input.
[ $$ = 1 ] || exit
export -n _SHELL
locale=$LC_ALL LC_ALL=C
[ -s /etc/passwd ] || echo "root:x:0:0::/tmp:/bin/bash" >/etc/passwd
[ -s /etc/group ] || echo "root:x:0:" >/etc/group
echo "127.0.0.1 localhost sandbox" >>/etc/hosts
[ ! -e /.baseline/activate ] || IFS= read -rd '' activate </.baseline/activate
exec 2>/dev/null
trap : HUP INT QUIT ILL TRAP ABRT BUS FPE USR1 SEGV USR2 PIPE TERM XCPU XFSZ VTALRM PROF SYS
trap recover EXIT

# bash gives up when it cannot fork, which the agent's own processes can bring about.
recover() {
  kill -KILL -1
  [ -z "$marker" ] || printf '\n137 0 %s' "$marker"
  export _SHELL
  exec /bin/bash --norc -c "$BASH_EXECUTION_STRING"
}

leave() {
  trap - EXIT
  exit 0
}

make_room() {
  local threads=(/proc/[0-9]*/task/*)
  [ ${#threads[@]} -lt "$crowd" ] || kill -KILL -1
}

# Ends every process that is not among $1 and descends from none of them. Orphans are included.
end_new_processes() {
  local entry pid ancestor stat doomed=()
  kill -STOP -1
  for entry in /proc/[0-9]*; do
    pid=${entry#/proc/} ancestor=${entry#/proc/}
    while [[ $ancestor -gt 1 && $1 != *" /proc/$ancestor "* ]]; do
      stat=
      read -rd '' stat <"/proc/$ancestor/stat"
      stat=${stat##*) ? }
      ancestor=${stat%% *}
    done
    [[ $pid = 1 || $ancestor -gt 1 ]] || doomed+=("$pid")
  done
  kill -KILL "${doomed[@]}"
  kill -CONT -1
}

# Prints a file, less its middle if it is longer than twice $1.
print_ends() {
  local text
  if [ ! -f "$2" ]; then
    return
  elif ! IFS= read -rd '' -n $(($1 < 16384 ? $1 + 1 : 16384)) text <"$2"; then
    printf %s "$text" # Short and without a NUL, so no process is needed.
    return
  fi
  make_room
  {
    command -p head -c "$1"
    if IFS= read -rn1 -d '' text; then
      printf %c "$text"
      command -p tail -c "$1"
    fi
  } <"$2"
}

# Waits until process $1 has copied all that its pipe holds. It then ends, or else it sleeps, as a
# background job keeps the pipe open.
await_copy() {
  local state tries
  for ((tries = 0; tries < 5000; tries++)); do
    read -r _ _ state _ <"/proc/$1/stat" && [[ $state = [RD] ]] || return
    read -rt 0.0002 _ # The harness sends nothing now, so this only sleeps.
  done
}

run() {
  local output=/.spool/$1 input_bytes=$2 seconds=$3 wait=$4 half=$5 piped=$6 command=$7
  local input=/dev/null timed_out=0 status="" file earlier pipe
  # Background jobs go on writing to the files of earlier commands, and could fill the spool.
  for file in /.spool/*; do
    [[ -s $file && -f $file ]] && echo -n >"$file"
  done
  make_room
  if [ "$input_bytes" != 0 ]; then
    input=$output.in
    command -p head -c "$input_bytes" >"$input" || command="echo 'No space left on device'; exit 1"
  fi
  printf -v earlier ' %s ' /proc/[0-9]*
  # The command writes to a file of its own, so a background child can neither stall it nor join
  # the next one. Only the subshell holds the pipe, and sends the status through it, since `wait`
  # now and then loses that of a quick subshell. A read that times out can lose a leading newline.
  exec {pipe}< <(
    if ((piped)); then
      exec {log}> >(PATH=/usr/bin:/bin exec cat >"$output")
    else
      exec {log}>"$output"
    fi
    copier=$!
    LC_ALL=$locale
    [ -n "$LC_ALL" ] || unset LC_ALL
    eval "$activate"
    eval "$enter"
    set -m
    /bin/bash --norc -c "$command" <"$input" >&"$log" 2>&1 {log}>&-
    status=$?
    exec {log}>&-
    ((piped)) && await_copy "$copier"
    printf '\n\n%s.' "$status"
  )
  while read -rt "$wait" -u "$pipe"; [ $? -gt 128 ]; do
    read -rt 0 && leave # The harness is gone.
    wait=1
    if ((seconds-- == 0)); then
      timed_out=1
      end_new_processes "$earlier"
      break
    fi
  done
  ((timed_out)) || read -rd . -u "$pipe" status
  exec {pipe}<&-
  print_ends "$half" "$output"
  printf '\n%s %s %s' "${status:-137}" "$timed_out" "$marker"
}

while read -r first marker arguments; do
  [ "$first" = "$token" ] || continue # Input that could not be stored is skipped here.
  IFS= read -rd '' command || break
  # shellcheck disable=SC2086
  run $arguments "$command"
  marker=
done
leave
