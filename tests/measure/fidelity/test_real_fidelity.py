"""Real servers against real baselines."""

import subprocess
import sys

import pytest

from tests.fit.test_real_gpu import ONE, on_devices
from tests.support.first_passages import against_llama_cpp_on_a_cpu
from tests.support.project import BASELINE, ROOT


@pytest.mark.slow
def test_a_q8_0_cache_passes_and_a_q4_0_cache_fails(tiny):
    changes = [f"--change={name}" for name in ("q8_0-cache", "q4_0-cache")]
    argv = [sys.executable, "-m", "scripts.calibrate_fidelity", *changes, "--sound=0", f"--baseline={BASELINE}"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert "2 of 2 verdicts are right" in done.stdout, done.stdout + done.stderr


@pytest.mark.gpu
def test_vulkan_agrees_with_a_baseline_from_a_cpu(real):
    on_devices(real, ONE, ctx_size=1024, n_gpu_layers=99, extra_args="--no-warmup")
    found = against_llama_cpp_on_a_cpu(real.json("serve", "tiny-nothink")["base_url"], "tiny-nothink")
    assert real.json("log", "tiny-nothink")["layers_offloaded"] == 31
    assert found.mean_kl > 0
    assert found.status == "pass"
