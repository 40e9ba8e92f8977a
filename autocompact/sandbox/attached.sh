# shellcheck shell=bash
# The shell that stays attached to a sandbox. A request is a line of arguments for `run`, the
# command, a NUL byte, and then the command's input.
trap : INT
echo "root:x:0:0::/tmp:/bin/bash" >/etc/passwd
echo "root:x:0:" >/etc/group
echo "127.0.0.1 localhost sandbox" >/etc/hosts
exec 2>/dev/null

# Prints the command's output, less its middle if it is long, then: marker, status, microseconds.
run() {
  local output=/.spool/$1 input_bytes=$2 seconds=$3 half=$4 marker=$5 command=$6
  local input=/dev/null file next
  # Background jobs go on writing to the files of earlier commands, and could fill the spool.
  for file in /.spool/*; do
    [ -s "$file" ] && echo -n >"$file"
  done
  if [ "$input_bytes" != 0 ]; then
    input=$output.in
    # tee reads to the end even if its file cannot be written, so no input is taken for a command.
    head -c "$input_bytes" | tee "$input" >/dev/null || command="echo 'No space left'; exit 1"
  fi
  local began=${EPOCHREALTIME/./}
  # With a file of its own, a background child can neither stall this command nor join the next.
  /usr/bin/timeout -s KILL "$seconds" /bin/bash --norc -c "$command" <"$input" >"$output" 2>&1
  local status=$? took=$((${EPOCHREALTIME/./} - began))
  {
    head -c "$half"
    if LC_ALL=C IFS= read -rn1 -d '' next; then
      printf %c "$next"
      tail -c "$half"
    fi
  } <"$output"
  echo "$marker $status $took"
}

while LC_ALL=C IFS= read -r header && LC_ALL=C IFS= read -rd '' command; do
  # shellcheck disable=SC2086
  run $header "$command"
done
