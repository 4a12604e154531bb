#!/bin/bash -p
# Stands first on a job's PATH as python, python3 and torchrun. It runs the real one, and puts the
# hook back in case a script has overwritten PYTHONPATH. (dash would drop exported functions.)
tpython_rest=$PATH: tpython_path=
while [[ $tpython_rest ]]; do
  [[ ${tpython_rest%%:*} == */tpython-shims* ]] || tpython_path+=${tpython_rest%%:*}:
  tpython_rest=${tpython_rest#*:}
done
# A wrapper such as pyenv's, which also looks for the next python, must not find this one again.
PATH=${tpython_path%:}
if [[ $TPYTHON_HOOK ]]; then
  if [[ ! -f $TPYTHON_HOOK/sitecustomize.py ]]; then
    echo "tpython: $TPYTHON_HOOK has been removed, so the job's frozen code cannot run." >&2
    exit 125
  fi
  [[ $PYTHONPATH: == "$TPYTHON_HOOK":* ]] || export PYTHONPATH=$TPYTHON_HOOK${PYTHONPATH:+:$PYTHONPATH}
fi
# By its full path, from which Python takes sys.executable.
hash "${0##*/}" 2>/dev/null || { echo "${0##*/}: command not found" >&2; exit 127; }
exec "${BASH_CMDS[${0##*/}]}" "$@"
