#!/bin/sh
# Stands in for gdb during a dry run. When ggml aborts, it starts gdb and waits for it. This returns once every thread
# of the aborting process is asleep, which means that the thread that writes its log has written all of it.
for _ in $(seq 500); do
    grep -qs '^State:.[RD]' /proc/$PPID/task/*/status || exit 0
    sleep 0.01
done
