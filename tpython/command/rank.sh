#!/bin/sh
# Run one rank on its own CPUs, and report how it ended. Saved scripts call this, so the arguments
# never change:
#   CPUS[:NAME=VALUE...]/CPUS... COMMAND...       an entry for each local rank
#   ask:RANKS[:NAME...] PYTHON MAIN COMMAND...    ask tpython for a part of what SLURM granted
#   - COMMAND...                                  no pinning
pins=$1
shift
case $pins in
-) ;;
ask:*)
  words=$(python=$1 main=$2; IFS=:; "$python" "$main" _step share ${pins#ask:} 2>/dev/null)
  shift 2
  set -- $words "$@"
  ;;
*)
  words=$(IFS=/; set -- $pins; shift "$LOCAL_RANK"; IFS=:; set -- $1; cpus=$1; shift
    echo ${1:+env} "$@" taskset -c "$cpus")
  set -- $words "$@"
  ;;
esac

# This shell stays as the rank's parent. While a job is being stopped the keeper pauses it, so the
# launcher cannot see one rank exit and cut short another's checkpoint. The keeper then sends ALRM,
# on which the launcher is told of no failure: it would answer with a page of traceback.
hushed= stopped=
trap : USR1 USR2
trap stopped=1 HUP INT QUIT TERM
trap hushed=0 ALRM
"$@"
code=$?
if [ "$code" != 0 ]; then
  echo "$code" >>"${TPYTHON_RANK_EXITS:-/dev/null}"
  # The direct launcher, which has no error file, says this itself.
  [ "$stopped$hushed" ] || [ "$TORCHELASTIC_ERROR_FILE" = /dev/null ] ||
    echo "tpython: rank $RANK exited with code $code." >&2
fi
exit "${hushed:-$code}"
