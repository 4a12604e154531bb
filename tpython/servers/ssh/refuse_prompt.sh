#!/bin/sh
# ssh's SSH_ASKPASS. A jump host's ssh does not inherit BatchMode, and where it cannot ask, it tries
# empty passwords, for which the user may be banned. So the ssh that asks for one is ended.
case $SSH_ASKPASS_PROMPT$1 in
    none* | confirm* | "Enter passphrase"* | *"(yes/no"*) ;; # These can go unanswered.
    *)
        printf 'a jump host asks for a password (%s)\n' "$(printf %s "$1" | tail -n 1 | sed 's/: *$//')" >&2
        kill -KILL "$PPID"
        ;;
esac
exit 1
