# Holds one vLLM rank on another node, for as long as heartbeat lines arrive over ssh.
# Arguments: the memory floor in KiB, a container runtime or "", the rank's program, and then its command.
floor_kib=$1 runtime=$2 program=$3
shift 3
# The address that ssh reached. Without one, vLLM probes a public address to learn its own.
export VLLM_HOST_IP=${VLLM_HOST_IP:-$(echo "$SSH_CONNECTION" | cut -d' ' -f3)}
# Gloo would go by the host's name, which Ubuntu maps to a loopback address.
interface=$(ip -o addr 2>/dev/null | awk -v ours="$VLLM_HOST_IP/" 'index($4, ours) == 1 {print $2; exit}')
[ -z "$interface" ] || export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface}
if [ -n "$runtime" ]; then
    container=orchestrator-rank-$(cat /proc/sys/kernel/random/uuid)
    set -- "$1" "$2" --name "$container" --label llm-orchestrator.rank "${@:3}"
else
    export PATH=${program%/*}:$PATH
fi
shm_before=" $(find /dev/shm -maxdepth 1 -printf '%i ')"
shm_mapped=""
setsid "$@" </dev/null &
rank=$!

note_shared_memory() {
    local maps
    maps=$(pgrep -g "$rank" | sed 's|.*|/proc/&/maps|')
    shm_mapped=$({ echo "$shm_mapped"; awk '/ \/dev\/shm\//{print $5}' /dev/null $maps; } 2>/dev/null | sort -u)
}

remove_container() {
    local id
    for _ in $(seq 600); do
        id=$("$runtime" ps --all --quiet --no-trunc --filter label=llm-orchestrator.rank --filter "name=$container")
        [ -n "$id" ] || return
        "$runtime" kill "$id"
        "$runtime" rm --force --volumes "$id" || sleep 0.2
    done
}

finish() {
    trap '' HUP TERM PIPE
    note_shared_memory
    kill -KILL -- "-$rank" 2>/dev/null
    for _ in $(seq 100); do pgrep -g "$rank" -r D,R,S,T >/dev/null || break; sleep 0.1; done
    [ -z "$runtime" ] || remove_container >/dev/null 2>&1
    for inode in $shm_mapped; do
        [[ $shm_before == *" $inode "* ]] || find /dev/shm -maxdepth 1 -type f -inum "$inode" -delete
    done
}
trap finish EXIT
trap 'exit 1' HUP TERM PIPE

beats=0
while read -r -t 20 _; do
    kill -0 "$rank" 2>/dev/null || { wait "$rank"; echo "the rank ended with exit code $?"; exit 1; }
    if [ "$(awk '/^MemAvailable/{print $2}' /proc/meminfo)" -lt "$floor_kib" ]; then
        echo "the memory guard stopped this rank: available memory fell below its floor"
        exit 1
    fi
    ((beats++ % 20)) || note_shared_memory
done
