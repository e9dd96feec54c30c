"""Start, wait for, watch and stop a server.

    command --pipe--> supervisor --> engine --> its workers
                          +--pipe--> keeper, if the engine is a container's client
                          +--------> ssh --heartbeat--> a rank on another node

The kernel closes the pipe however the command dies. The supervisor then stops the engine and its workers, unless
`serve` has released it. The supervisor adopts orphaned workers, and the engine is bound to die with the supervisor. If
the supervisor itself is killed, the next `stop` or launch ends any workers that its record lists. A container is not
its client's child, so it is removed by its id.

A process is known by its pid and its start time. A supervisor has its server's name, port and folder as its argument,
so any command can find it. One lock for each user lets one model load at a time.
"""
