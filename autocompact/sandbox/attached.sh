# shellcheck shell=bash disable=SC2154,SC2317
# The attached shell, which runs the harness's commands in a built-in sandbox. It is process 1, so
# nothing inside can kill or stop it, and all other processes end when it ends.
#
# shell.py sets `token` (it starts each request), `crowd` (the number of threads at which all other
# processes are killed) and `enter` (shell code that runs before each command).
# A request is a line with the token, a marker and the arguments of `run`, then the command, a NUL
# byte, and the command's input. A reply is the output, then a line with the exit code, a flag for a
# timeout, and the marker.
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

# Kills all other processes and starts this script again. bash exits when it cannot fork, which
# happens when the agent has used up the limit on processes.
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

# Kills all other processes if they leave too little room to start a command.
make_room() {
  local threads=(/proc/[0-9]*/task/*)
  [ ${#threads[@]} -lt "$crowd" ] || kill -KILL -1
}

# Kills every process that is not listed in $1 and descends from none that is, orphans included.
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

# Prints the file $2, without its middle if it is longer than twice $1 bytes.
print_ends() {
  local text
  if [ ! -f "$2" ]; then
    return
  elif ! IFS= read -rd '' -n $(($1 < 16384 ? $1 + 1 : 16384)) text <"$2"; then
    printf %s "$text" # The text is short and has no NUL, so bash can print it without a fork.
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

# Waits until process $1 has copied all that its pipe holds. That process then ends, or it sleeps
# if a background job keeps the pipe open.
await_copy() {
  local state tries
  for ((tries = 0; tries < 5000; tries++)); do
    read -r _ _ state _ <"/proc/$1/stat" && [[ $state = [RD] ]] || return
    read -rt 0.0002 _ # The harness sends nothing during a command, so this only sleeps.
  done
}

# Runs one command and prints the reply. Its timeout is `wait` seconds plus `seconds` whole ones.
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
  # Each command writes to a file of its own, so a background job can neither delay the reply nor
  # write into the next one. The subshell sends the exit code through a pipe that only it holds,
  # because `wait` sometimes loses the code of a quick subshell. Two newlines come first, because
  # a read that times out can lose one.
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
