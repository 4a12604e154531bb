#!/bin/sh
# Run one rank on its own CPUs, and report how it ended. Saved scripts call this, so the arguments
# never change:
#   CPUS[:NAME=VALUE...]/CPUS... COMMAND...       an entry for each local rank
#   ask:RANKS[:NAME...] PYTHON MAIN COMMAND...    ask tpython for a part of what SLURM granted
#   - COMMAND...                                  no pinning
# Under --virtual-local-rank, LOCAL_RANK is 0 in every rank. So a rank's place comes from RANK.
pins=$1
shift
case $* in *=@tpython-local-rank@*)
  for word; do
    shift
    case $word in --local?rank=@tpython-local-rank@) word=${word%%=*}=$LOCAL_RANK ;; esac
    set -- "$@" "$word"
  done
  ;;
esac
case $pins in
-) ;;
ask:*)
  words=$(python=$1 main=$2; IFS=:; set -- ${pins#ask:}
    LOCAL_RANK=$((RANK % $1)) "$python" "$main" _step share "$@" 2>/dev/null)
  shift 2
  set -- $words "$@"
  ;;
*)
  words=$(IFS=/; set -- $pins; shift $((RANK % $#)); IFS=:; set -- $1; cpus=$1; shift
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
