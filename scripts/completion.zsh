#compdef tpython -P tpython_ddp<->
# Completion for zsh. Source this file after compinit, or put it on fpath as _tpython.
_tpython() {
    local -a found
    found=(${(f)"$(tpython _step complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    compadd -a found
    # The first word may be a script as well as a verb.
    if ((CURRENT == 2 || ! $#found)); then _files; fi
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _tpython "$@"
else
    compdef _tpython tpython tpython_ddp{1..16}
fi
