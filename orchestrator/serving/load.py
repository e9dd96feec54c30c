"""One load: record it, start it, wait for it, and record what it took."""

import time
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.kinds import KINDS
from orchestrator.errors import Failure
from orchestrator.fit.audit import audit
from orchestrator.host import ports, processes
from orchestrator.progress import Progress
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.headroom import headroom_mib
from orchestrator.serving.job import READY, Job
from orchestrator.serving.launch import Launch
from orchestrator.serving.owner import Owner
from orchestrator.serving.server import Server
from orchestrator.serving.waiting import Timeouts, wait_until_ready
from orchestrator.textfile import write_atomically
from orchestrator.units import format_mib, format_seconds

_PORT_RELEASE_S = 70


def wait_for_port(host: str, port: int, progress: Progress) -> None:
    if ports.is_taken(host, port):  # some builds leave it unusable for the minute of TIME_WAIT
        progress.working(f"waiting for port {port} to be released")
        processes.wait_until(lambda: not ports.is_taken(host, port), _PORT_RELEASE_S, interval_s=0.25)


def load(
    launch: Launch,
    job: Job,
    template: Path | None,
    owner: Owner,
    timeouts: Timeouts,
    progress: Progress,
    *,
    force: bool,
) -> Server:
    """Start the server and return it when it is ready. One that missed its GPU fails, unless it is forced."""
    folder, name = EntryFolder(Path(job.folder)), launch.name
    folder.set_load_aside()
    write_record(folder.launch, launch)
    if template and template.is_file():  # so that this server can be brought back after the file has been edited
        write_atomically(folder.template, template.read_bytes())
    started = time.monotonic()
    progress.working(f"{name}: starting")
    server = owner.spawn(name, job)
    key = job.env.get(KINDS[launch.engine].key_variable)  # a server that is brought back keeps its old one
    wait_until_ready(server, launch, key, timeouts, progress)
    owner.tell(READY)

    observed = launch.read_log(folder.server_log)
    if observed.outcome == "degraded" and not force:
        message = f"{name} is stopped: {observed.summary}."
        raise Failure(
            observed.cause or Cause.CPU_FALLBACK, message, observed.fix, said=observed.said, log=folder.server_log
        )
    load_s = round(time.monotonic() - started, 2)
    audits = audit(launch.sizing, observed, KINDS[launch.engine].pool_of)
    launch = replace(launch, load_s=load_s, observed=observed, audits=audits)
    launch = replace(launch, headroom_mib=headroom_mib(launch))
    write_record(folder.launch, launch)
    sizes = f"KV {format_mib(observed.kv_mib)}, headroom {format_mib(launch.headroom_mib)}"
    progress.note(f"{name}: ready in {format_seconds(load_s)}, {sizes}")
    for found in launch.audits:
        if not found.within_tolerance:
            progress.warn(f"{name}: the fit was off: {found}")
    if observed.outcome == "degraded":
        progress.warn(f"{name}: {observed.summary}. {observed.fix}")
    return server
