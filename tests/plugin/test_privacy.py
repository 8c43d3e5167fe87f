import os
import subprocess
import sys
from pathlib import Path

MODEL = Path(__file__).parents[2] / "examples" / "V.onnx"


def test_reading_a_model_starts_no_telemetry(tmp_path):
    """With telemetry on, onnxruntime keeps a device identifier and a queue in the user's cache."""
    environment = {
        name: value for name, value in os.environ.items() if name[:4] not in ("ORT_", "XDG_", "CI")
    }
    code = "import sys; from lyapcert.inputs import load_network; load_network(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", code, MODEL], env=environment | {"HOME": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.iterdir())
