# Completion for bash. Source this file from ~/.bashrc.
_tpython() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do
        [[ $word ]] && COMPREPLY+=("$(printf %q "$word")")
    done < <(tpython _step complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
    # The first word may be a script as well as a verb.
    if ((COMP_CWORD == 1 && ${#COMPREPLY[@]})); then
        mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -X '!*.py' -- "${COMP_WORDS[1]}")
    fi
    return 0
}
complete -o default -F _tpython tpython tpython_ddp{1..16}
